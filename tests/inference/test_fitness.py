"""A model that would answer badly, through a slip in how it is named or set up, is refused or warned of."""

import json
import logging
import shutil
from functools import partial

import pytest
from safetensors.numpy import load_file, save_file

from squad_job import Config, Trainer
from tests import faults, tiny

EAGER = True

FERRY = {"question": "When?", "context": "The ferry leaves at seven."}


@pytest.fixture(scope="module")
def new_job(new_job):
    """A few questions will do, and the report on all of them takes half of a command's time."""
    return partial(new_job, max_eval_samples=12)


@pytest.fixture(scope="module")
def headless(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("headless") / "model")
    tensors = {name: value for name, value in load_file(folder / "model.safetensors").items() if "qa_" not in name}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def trained(new_job):
    """With "no answer" allowed, and a threshold at which it is always given."""
    job = new_job(total_steps=2, language="de", null_score_diff_threshold=-1000, max_answer_length=3)
    job.run().succeeded()
    return job


@pytest.fixture
def answerable(tmp_path):
    return tiny.write_squad(tmp_path / "answerable.json", ("Die Fähre geht um sieben.", ("Was geht?", "Die Fähre")))


@pytest.mark.parametrize(("command", "flags"), [("evaluate", {}), ("predict", FERRY), ("predict", {"input": tiny.DEV})])
def test_a_model_with_no_head_is_refused(job, headless, command, flags):
    job.run(command, model=headless, output_dir="out", **flags).refused(headless, "no trained question-answering head")
    assert not list(job.prefix.glob("out/*"))


def test_an_ensemble_member_with_no_head_is_refused(job, headless, tiny_model):
    job.run("evaluate", model=None, ensemble=[tiny_model, headless]).refused(headless, "no trained question-answering")


@pytest.mark.parametrize(("command", "flags"), [("evaluate", {}), ("predict", FERRY)])
def test_the_model_to_answer_with_must_be_named(job, trained, command, flags):
    job.run(command, model=None, **flags).refused("No model is named", "--model")
    saved = trained.output / "run_config.json"
    job.run(command, model=None, config=saved, **flags).refused(saved, "the model that the run began from")


def test_a_runs_settings_serve_with_its_export_and_ones_own_file_may_name_the_model(job, trained, tmp_path):
    job.flags = {"fsx_prefix": job.prefix, "output_dir": "out"}
    scores = job.run("evaluate", config=trained.output / "run_config.json", model=trained.output).json
    assert scores == trained.result("eval_results.json")
    (tmp_path / "own.yaml").write_text(f"model: {trained.output}\n")
    assert job.run("predict", config=tmp_path / "own.yaml", **FERRY).json["answer"] == ""


def test_a_trainer_only_warns_of_a_random_head_which_saving_does_not_hide(job, headless, tmp_path, caplog):
    settings = {"fsx_prefix": job.prefix, "max_seq_length": 96, "doc_stride": 32, "eager": True}
    trainer = Trainer(Config(model_name_or_path=headless, **settings))
    logging.getLogger("squad_job").addHandler(caplog.handler)
    try:
        assert trainer.evaluate([FERRY | {"answer": "seven"}])["total"] == 1
    finally:
        logging.getLogger("squad_job").removeHandler(caplog.handler)
    assert "no trained question-answering head" in caplog.text
    trainer.save_model(tmp_path / "saved")
    job.run("evaluate", model=tmp_path / "saved").refused("no trained question-answering head")


def test_an_exports_answer_settings_hold_in_evaluate_unless_a_flag_overrides_them(job, trained, answerable):
    def evaluate(**flags):
        outcome = job.run("evaluate", model=trained.output, validation_file=answerable, output_dir="out", **flags)
        return outcome.json, json.loads((job.prefix / "out/eval_predictions.json").read_text())["q0-0"]

    assert evaluate()[1] == ""
    assert evaluate(version_2_with_negative=False)[1] != ""


def test_an_exports_language_holds_in_evaluate(job, trained, tmp_path):
    # Whatever span of this context is chosen, it is a German article, which only German rules remove.
    articles = tiny.write_squad(tmp_path / "articles.json", ("der", ("Was?", "der")), ("die", ("Wer?", "die")))
    flags = {"model": trained.output, "validation_file": articles, "output_dir": "out"}
    assert job.run("evaluate", **flags).json["exact"] == 100
    assert job.run("evaluate", **flags, language="squad").json["exact"] == 0


def test_an_export_that_always_answers_says_so_on_a_file_with_unanswerable_questions(new_job, answerable):
    job = new_job(train_file=answerable, validation_file=answerable, total_steps=1)
    job.run().succeeded()
    outcome = job.run("evaluate", model=job.output, validation_file=tiny.DEV, output_dir="out")
    assert "" not in json.loads((job.prefix / "out/eval_predictions.json").read_text()).values()
    assert "pass --version_2_with_negative" in outcome.succeeded().stderr


def test_a_model_from_elsewhere_always_answers_and_one_line_names_the_flag(job, trained):
    outcome = job.run("predict", **FERRY)
    assert outcome.json["answer"]
    assert outcome.stderr.count("--version_2_with_negative") == 1
    assert "--version_2_with_negative" not in job.run("predict", model=trained.output, **FERRY).succeeded().stderr


@pytest.fixture(scope="module")
def shuffled_tokenizer(tiny_model, tmp_path_factory):
    """As large as the model's own, so that no id is out of range."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("tokenizer") / "model")
    (folder / "vocab.txt").unlink()
    content = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(content["model"]["vocab"], key=content["model"]["vocab"].get)
    content["model"]["vocab"] = {token: number for number, token in enumerate(tokens[:5] + tokens[:4:-1])}
    (folder / "tokenizer.json").write_text(json.dumps(content))
    return folder


def test_another_models_tokenizer_is_refused_and_its_own_is_not(job, trained, tiny_model, shuffled_tokenizer):
    for model in (trained.output, tiny_model):
        job.run("evaluate", model=model, tokenizer_name=shuffled_tokenizer).refused("not the one", "--tokenizer_name")
    scores = job.run("evaluate", model=trained.output, tokenizer_name=tiny_model).json
    assert scores == trained.result("eval_results.json")


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def test_an_edit_of_the_models_config_is_named_on_a_resume_and_on_a_finished_run(job, tiny_model, tmp_path):
    job.flags |= {"model": shutil.copytree(tiny_model, tmp_path / "model"), "total_steps": 3, "checkpoint_frequency": 1}
    job.run(prepare=[faults.at_update(2, faults.die)])
    edit_config(tmp_path / "model", hidden_act="relu", num_attention_heads=2)
    both = ['hidden_act in the model\'s config.json was "gelu", and is now "relu"', "was 4, and is now 2"]
    job.run().refused(*both)

    edit_config(tmp_path / "model", hidden_act="gelu", num_attention_heads=4, transformers_version="4.0.0")
    assert "Resuming from step 2" in job.run().succeeded().stderr
    edit_config(tmp_path / "model", hidden_act="relu", num_attention_heads=2)
    job.run().refused(*both)
    assert job.result("config.json")["hidden_act"] == "gelu"


def test_an_export_that_was_edited_answers_with_a_warning(job, trained, tmp_path):
    edit_config(edited := shutil.copytree(trained.output, tmp_path / "model"), num_attention_heads=2)
    assert "was 4, and is now 2" in job.run("predict", model=edited, **FERRY).succeeded().stderr
