"""What the manual's upload command sends of an output folder, and what the folder still does locally."""

import hashlib
import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub.utils import filter_repo_objects

from squad_job import Config, Predictor, Trainer, read_examples
from squad_job.config.given import make_config
from squad_job.config.paths import write_settings
from squad_job.config.roles import saved_settings
from squad_job.model.files import record as record_module
from squad_job.model.files.record import RECORD, read_record, write_record
from squad_job.runs.outputs import publishing_results
from squad_job.runtime.files import names_under, read_json
from squad_job.tracking.base import output_files
from tests import tiny
from tests.harness import ROOT, Job

SECRET = "acme merger"  # in the name of every folder
UPLOAD = shlex.split(re.search(r"^hf upload .*", (ROOT / "docs/shipping.md").read_text(), re.MULTILINE)[0])
SMALL = {"eager": True, "total_steps": 1, "max_train_samples": 4, "max_eval_samples": 4, "report_to": "none"}


def sent_from(folder):
    return list(filter_repo_objects(names_under(folder), ignore_patterns=UPLOAD[UPLOAD.index("--exclude") + 1 :]))


def download(folder, target):
    for name in sent_from(folder):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / name, target / name)
    return target


def assert_nothing_private_is_sent(folder, *secrets):
    contexts = {" ".join(example.context.casefold().split()) for example in read_examples(tiny.TRAIN)}
    secrets = [*secrets, *SECRET.split(), "pytest-", *(hashlib.sha256(c.encode()).hexdigest()[:12] for c in contexts)]
    contents = {name: (folder / name).read_bytes() for name in sent_from(folder)}
    assert {"config.json", RECORD} <= contents.keys()
    assert [(name, each) for name in contents for each in secrets if each.encode() in contents[name]] == []


def data_hashes(folder):
    record = read_record(folder / RECORD)
    digests = [record["course"]["training data"]["sha256"][:8], record["judging"]["validation data"]["sha256"][:8]]
    return [*digests, *re.findall("-([0-9a-f]{8})", record["run_name"])]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model):
    (home := tmp_path_factory.mktemp("home") / SECRET).mkdir()
    base = shutil.copytree(tiny_model, home / "base")
    # Published models have such keys, from the machine that they were made on.
    paths = {"name_or_path": str(base), "tokenizer_file": str(base / "tokenizer.json"), "merges_file": str(home / "m")}
    for name, added in (
        ("tokenizer_config.json", paths),
        ("config.json", {"_name_or_path": str(base), "data_dir": str(home)}),
    ):
        (base / name).write_text(json.dumps(read_json(base / name) | added))
    files = {
        f"{flag}_file": shutil.copy(path, home) for flag, path in (("train", tiny.TRAIN), ("validation", tiny.DEV))
    }
    job = Job(
        home,
        model=base,
        tokenizer_name=base,
        teacher=base,
        lora_rank=2,
        run_name=None,
        **files,
        **SMALL | {"max_eval_samples": 30},
    )
    job.flags["output_dir"] = job.output = home / "model"
    job.run().succeeded()
    shutil.copytree(home, home.with_name("as trained"))
    return job


@pytest.fixture
def job(trained):
    shutil.rmtree(trained.prefix)
    shutil.copytree(trained.prefix.with_name("as trained"), trained.prefix)
    return trained


def test_a_runs_upload_has_no_path_and_no_hash_of_its_data(job):
    name_hash = read_record(job.output / RECORD)["run_name"].removeprefix("base-train-")
    assert_nothing_private_is_sent(job.output, *data_hashes(job.output), name_hash)
    assert job.result("run_config.json")["train_file"] == ["train.json"]
    assert job.result("adapter/adapter_config.json")["base_model_name_or_path"] == "base"


def test_a_runs_saved_settings_still_recall_it(job):
    again = Job(job.prefix)
    again.flags = {"config": job.output / "run_config.json"}
    outcome = again.run()
    assert outcome.json == job.result("eval_results.json")
    assert "This run has finished" in outcome.stderr


def test_evaluating_into_the_folder_adds_nothing_private(job):
    other = shutil.copy(tiny.TRAIN, job.prefix / "other set.json")
    guest = {"model": job.flags["model"], "overwrite_output_dir": True, "validation_file": other}
    evaluating = Job(job.prefix, output_dir=job.output, **SMALL | guest)
    evaluating.run("evaluate").succeeded()
    assert "These scores are of base, not of the model in this folder" in (job.output / "README.md").read_text()
    assert job.result(RECORD)["judging"]["validation data"]["name"] == "other set.json, 4 questions"
    assert_nothing_private_is_sent(job.output, *data_hashes(job.output))


def test_an_export_and_a_saved_model_send_nothing_private_and_the_export_still_knows_its_training_text(job):
    exporting = Job(job.prefix, model=job.output, output_dir=job.prefix / "onnx", **SMALL)
    exporting.flags["validation_file"] = job.flags["validation_file"]
    exporting.run("export").succeeded()
    Trainer(Config(model_name_or_path=job.output, train_file=[job.flags["train_file"]])).save_model(
        job.prefix / "saved"
    )
    for folder in ("onnx", "saved"):
        assert_nothing_private_is_sent(job.prefix / folder)
    flags = {"model": job.prefix / "onnx", "output_dir": "scores", "validation_file": tiny.TRAIN}
    assert "4 of 4 have a context that is also in" in exporting.run("evaluate", **flags).succeeded().stderr


def test_a_calibration_that_an_export_refits_names_no_folder(job):
    exporting = Job(job.prefix, model=job.output, output_dir=job.prefix / "onnx", **SMALL | {"max_eval_samples": 31})
    exporting.run("export", validation_file=job.flags["validation_file"]).succeeded()
    fitted_on = read_json(job.prefix / "onnx/calibration.json")["fitted_on"]
    assert fitted_on == {"model": "model", "data": "dev.json, up to its first 31 questions", "questions": 31}
    assert_nothing_private_is_sent(job.prefix / "onnx")


def test_a_download_answers_as_the_model_does(job, tmp_path):
    example = read_examples(tiny.DEV)[0]
    answer = Predictor(download(job.output, tmp_path), eager=True)(example.question, example.context)
    assert answer["answer"] == job.result("eval_predictions.json")[example.id]


def test_without_its_private_files_a_run_is_written_again_from_its_checkpoint_and_never_guessed_at(job):
    results, record = job.result("eval_results.json"), read_record(job.output / RECORD)
    weights = (job.output / "model.safetensors").read_bytes()
    for path in job.output.glob("eval_*"):
        path.unlink()
    job.run(learning_rate=0.5).refused("holds a trained model", "eval_private_squad_job.json")
    checkpoints = job.checkpoints.rename(job.prefix / "away")
    job.run().refused("holds a trained model", "--restart")
    checkpoints.rename(job.checkpoints)

    assert job.run().json == results
    assert (job.output / "model.safetensors").read_bytes() == weights
    assert read_record(job.output / RECORD)["trained_contexts"] == record["trained_contexts"]
    assert not list(job.output.glob("*.changed-*"))


def test_s3_urls_and_named_sets_are_cut_to_their_files_and_an_edit_to_the_settings_holds(tmp_path):
    given = {"train_file": ["s3://acme/a b/train.csv"], "validation_file": ["news=s3://acme/dev.csv", "/acme/x.csv"]}
    given |= {"cache_dir": "s3://acme/cache", "output_dir": "/acme/out", "teacher": ["team/teacher", "/acme/big"]}
    write_settings(path := tmp_path / "run_config.json", saved_settings(Config(**given)))
    public = read_json(path)
    assert {name: public[name] for name in given} == {
        "train_file": ["train.csv"],
        "validation_file": ["news=dev.csv", "x.csv"],
        "cache_dir": None,
        "output_dir": None,
        "teacher": ["team/teacher", "big"],
    }
    assert make_config({"config": path}) == Config(**given)
    path.write_text(json.dumps(public | {"train_file": ["new.csv"]}))
    assert make_config({"config": path}) == Config(**given | {"train_file": ["new.csv"]})


def record_with(digest, f1):
    scored = {"flag": "validation_file", "name": "/acme/dev.csv, 4 questions", "sha256": digest}
    return {"judging": {"validation data": scored}, "results": {"f1": f1}, "trained_contexts": digest}


def test_a_kill_between_a_records_two_files_leaves_the_earlier_record_whole(tmp_path, monkeypatch):
    write_record(tmp_path, record_with("first", 1))
    write_json = record_module.write_json

    def write_unless_public(path, value):
        if path.name == RECORD:
            raise KeyboardInterrupt
        write_json(path, value)

    monkeypatch.setattr(record_module, "write_json", write_unless_public)
    for digest in ("second", "third"):
        with pytest.raises(KeyboardInterrupt):
            write_record(tmp_path, record_with(digest, 2))
        assert read_record(tmp_path / RECORD).items() >= record_with("first", 1).items()


def test_a_record_that_is_downloaded_over_another_does_not_take_its_private_part(tmp_path):
    write_record(tmp_path / "ours", record_with("first", 1))
    write_record(tmp_path / "theirs", record_with("second", 2))
    assert "trained_contexts" not in read_record(Path(shutil.copy(tmp_path / "theirs" / RECORD, tmp_path / "ours")))


def test_a_folder_from_release_1_1_is_cleaned_as_the_manual_says(tmp_path):
    job = Job(shutil.copytree(ROOT / "tests/stored/release-1.1.0", tmp_path / "moved"))
    job.flags, folder = {"config": "checkpoints/full-step3.ckpt/run_config.json"}, job.prefix / "exports/full"
    old = read_json(folder / RECORD)
    (folder / "run_config.json").unlink()
    job.run().succeeded()
    assert_nothing_private_is_sent(folder, old["output_dir"], old["trained_contexts"][:12], *data_hashes(folder))


def test_checkpoints_logs_and_a_cache_inside_the_folder_are_not_sent(tiny_model, tmp_path):
    job = Job(tmp_path, model=tiny_model, output_dir=tmp_path / "out", **SMALL | {"report_to": "tensorboard"})
    job.run(fsx_prefix=tmp_path / "out").succeeded()
    assert_nothing_private_is_sent(tmp_path / "out")
    assert not [name for name in sent_from(tmp_path / "out") if name.startswith("cache")]


def test_save_model_sets_aside_the_weights_of_another_model(tiny_model, others, tmp_path):
    theirs = shutil.copytree(others[0], tmp_path / "theirs")
    for _ in range(2):
        Trainer(Config(model_name_or_path=tiny_model)).save_model(theirs)
    (kept,) = theirs.glob("eval_earlier/*/model.safetensors")
    assert kept.read_bytes() == (others[0] / "model.safetensors").read_bytes()


def test_results_that_are_still_being_written_are_not_sent(tmp_path):
    with publishing_results(tmp_path) as staging:
        (staging / "eval_predictions.json").write_text("{}")
        assert (len(names_under(tmp_path)), sent_from(tmp_path)) == (1, [])
    assert [path.name for path in tmp_path.iterdir()] == ["eval_predictions.json"]


def test_the_trackers_get_the_model_without_its_private_files(job):
    names = output_files(SimpleNamespace(output_dir=job.output)).keys()
    assert names == {name for name in names_under(job.output) if "private" not in name} - {"eval_review.csv"}


def test_a_records_names_and_warnings_lose_their_folders_and_other_text_stays(tmp_path):
    files, template = ["s3://acme/a merger/train.csv", "acme/more data.csv"], "{context} /no_think a/b {question}"
    record = {
        "run_name": "base-examples-0a1b2c3d-4e5f6a7b",
        "settings": {"train_file": files, "prompt_template": template},
        "course": {"training data": {"flag": "train_file", "name": f"{' '.join(files)}, 9 questions", "sha256": "0"}},
        "training_warnings": ["EM and/or F1 are of /acme/a merger/one and s3://acme/two, not of this model."],
    }
    write_record(tmp_path, record)
    assert (
        read_json(tmp_path / RECORD).items()
        >= {
            "run_name": "base-examples",
            "settings": {"train_file": ["train.csv", "more data.csv"], "prompt_template": template},
            "course": {"training data": {"flag": "train_file", "name": "train.csv more data.csv, 9 questions"}},
            "training_warnings": ["EM and/or F1 are of one and two, not of this model."],
        }.items()
    )
    assert read_record(tmp_path / RECORD).items() >= record.items()


def test_a_warning_that_quotes_answers_is_sent_without_them(tmp_path):
    answers = ", ".join(map(repr, ["Zoë (of Acme)", "Ann's", "a\\b"]))
    record = {"score_warnings": {"": [f"12 answers cannot be written ({answers} and 9 more). Choose another (mT5)."]}}
    write_record(tmp_path, record)
    assert read_json(tmp_path / RECORD)["score_warnings"] == {
        "": ["12 answers cannot be written. Choose another (mT5)."]
    }
    assert read_record(tmp_path / RECORD)["score_warnings"] == record["score_warnings"]
