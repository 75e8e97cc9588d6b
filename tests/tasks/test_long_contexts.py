"""A generative model reads the whole context, and learns only from windows that hold the answer."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from squad_job import Config, InputError, Predictor, Trainer
from tests import tiny
from tests.tasks.test_generative import TEMPLATE, InPyTorch, generated

EAGER = True
FILLER = "The ferry leaves the north pier at seven, and the pool is closed on market days. "
QUICK = {"prompt_template": TEMPLATE, "max_new_tokens": 4, "eager": True, "precision": "fp32"}


def row(sentences, id_="long", answer="Members"):
    return {"id": id_, "question": "Who pays?", "context": FILLER * sentences + "Members pay.", "answer": answer}


def length_of(model, example):
    return len(AutoTokenizer.from_pretrained(model)(TEMPLATE.format(**example)).input_ids)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    options = {"mistral": {"sliding_window": 460}, "gpt2": {}, "t5": {}}
    return {kind: tiny.save_generator(tmp_path_factory.mktemp(kind), kind, **own) for kind, own in options.items()}


@pytest.fixture
def config(models, tmp_path):
    places = {"fsx_prefix": tmp_path, "output_dir": tmp_path / "out", "checkpoint_dir": tmp_path, "report_to": "none"}
    return Config(model_name_or_path=models["mistral"], total_steps=1, per_gpu_batch_size=1, **QUICK | places)


def first_loss(config):
    (path,) = Path(config.fsx_prefix).rglob("metrics.jsonl")
    return next(each["train_loss"] for each in map(json.loads, path.read_text().splitlines()) if "train_loss" in each)


@pytest.mark.parametrize(
    ("kind", "flags", "limit"),
    [
        ("mistral", {}, 1020),
        ("mistral", {"batching": "packed", "max_seq_length": 64}, 1020),
        ("gpt2", {}, 1020),
        ("t5", {}, 2048),
        pytest.param("t5", {"max_seq_length": 2100}, 2100, marks=pytest.mark.slow),
        pytest.param("mistral", {"batching": "packed", "eager": False}, 1020, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_it_reads_the_whole_context_up_to_the_models_limit(models, kind, flags, limit):
    predictor, theirs = Predictor(models[kind], **QUICK | flags), InPyTorch(models[kind])
    rows = [row(0), row(25), row(1)]
    assert 512 < length_of(models[kind], rows[1]) < 1020
    for example, answer in zip(rows, predictor(rows), strict=True):
        assert answer["answer"] == theirs.answer(TEMPLATE.format(**example), max_new_tokens=4)
        assert answer["score"] == pytest.approx(theirs.probability(TEMPLATE.format(**example), 4), rel=1e-3, abs=0)
    too_long = f"Question 1 .* {length_of(models[kind], row(120))} tokens, past the limit of {limit}.*Shorten or split"
    with pytest.raises(InputError, match=too_long):
        predictor([row(0), row(120)])


def test_a_held_out_context_past_the_limit_is_refused_before_the_first_step(new_job, models, tmp_path):
    for name, rows in (("train", [row(0)]), ("dev", [row(0, "short"), row(120, "report-7")])):
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    files = {"train_file": tmp_path / "train.json", "validation_file": tmp_path / "dev.json"}
    job = new_job(model=models["mistral"], doc_stride=None, checkpoint_frequency=1, **files)
    job.run().refused("Question report-7", "past the limit of 992")
    assert not list(job.prefix.rglob("*.ckpt"))


def test_unless_the_window_is_given_training_reads_the_whole_context(config, models):
    Trainer(config, train_examples=[row(25)], eval_examples=[row(0, "short")]).train()
    loss, tokens = InPyTorch(models["mistral"]).loss_sum_and_tokens(TEMPLATE.format(**row(25)), "Members")
    assert first_loss(config) == pytest.approx(loss.item() / tokens, rel=1e-4)


def test_a_run_whose_window_followed_its_data_is_found_from_its_saved_settings(new_job, models, tmp_path):
    (data := tmp_path / "data.json").write_text(json.dumps([row(25)]))
    flags = {"train_file": data, "validation_file": data, "total_steps": 1, "output_dir": tmp_path / "out"}
    job = new_job(model=models["mistral"], run_name=None, doc_stride=None, max_seq_length=None, **QUICK | flags)
    job.run("prepare").succeeded()
    stderr = job.run().succeeded().stderr
    assert "--max_seq_length 384, so it is raised" in stderr
    assert "Tokenizing" not in stderr
    assert "This run has finished" in job.run(config=tmp_path / "out/run_config.json").succeeded().stderr


def test_a_given_window_keeps_the_answer_and_cuts_no_held_out_context(config, caplog):
    config = replace(config, max_seq_length=64, batching="packed")
    rows = [row(25, "own-words", "all who have joined"), row(120)]
    Trainer(config, train_examples=rows, eval_examples=[row(25)]).train()
    assert "1 of 2 are left out (ids 'own-words')" in caplog.text
    assert "1 of 2 had their context cut" in caplog.text
    assert generated(Path(config.output_dir))[0]["prompt"] == TEMPLATE.format(**row(25))
    with pytest.raises(InputError, match="No training question fits"):
        Trainer(replace(config, output_dir=None), train_examples=rows[:1], eval_examples=[row(0)]).train()
