"""A limit on answers that nobody gave follows the data, and is saved with the model."""

import logging
from types import SimpleNamespace

import pytest

from squad_job import Config, Trainer, cli, load_model, read_examples
from squad_job.data.examples import Example, Span
from squad_job.data.tokens import TextEncoder
from squad_job.resolving import needed_limits
from squad_job.runs.lineage import LIMITS
from tests import tiny

EAGER = True
LONG = " ".join(["b"] * 44)  # as many tokens


def source_of(tokenizer, model_type="bert"):
    config, encoder = SimpleNamespace(model_type=model_type), TextEncoder(tokenizer)
    return SimpleNamespace(config=config, encoder=encoder, is_multi_span=False, longest_window=None, trained_with={})


@pytest.fixture(autouse=True)
def _whole_log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("squad_job"), "propagate", True)
    caplog.set_level(logging.INFO, "squad_job")


@pytest.fixture
def long_answers(tmp_path):
    return tiny.write_squad(tmp_path / "long.json", (f"c {LONG} d", ("a", LONG), ("a a", "c")))


def train(job, **flags):
    settings = job.flags | flags | {"total_steps": 1, "max_eval_samples": 1, "report_to": "none"}
    Trainer(Config(model_name_or_path=settings.pop("model"), **settings)).train()


def limit_in_evaluate(job, **flags):
    cli.dispatch(["evaluate", *job.words(model=job.output, output_dir=job.prefix / "scored", **flags)])
    return job.result(job.prefix / "scored/eval_marks.json")["settings"]["max_answer_length"]


def test_training_raises_the_limit_and_the_model_keeps_it(job, long_answers, caplog):
    train(job, train_file=long_answers)
    assert "so it is raised to 50" in caplog.text
    assert "can never be predicted" not in caplog.text
    assert job.result("run_config.json")["max_answer_length"] == 50
    assert limit_in_evaluate(job) == 50
    model, tokenizer = load_model(job.output)
    assert Trainer(model=model, tokenizer=tokenizer).config.max_answer_length == 50


@pytest.mark.parametrize(("in_training", "now", "limit"), [(None, None, 50), (None, 30, 30), (30, None, 30)])
def test_scoring_raises_the_limit_unless_it_was_given_even_at_its_default(job, long_answers, in_training, now, limit):
    train(job, **{"max_answer_length": in_training} if in_training else {})
    assert limit_in_evaluate(job, validation_file=long_answers, max_answer_length=now) == limit


@pytest.mark.parametrize(
    ("model_type", "settings", "needed"),
    [
        ("bert", {}, {}),  # The short answer gets full marks.
        ("bert", {"multi_span": True, "n_best_size": 1}, {"max_answer_length": 50, "n_best_size": 10}),
    ],
)
def test_only_the_answers_that_are_wanted_count(model_type, settings, needed):
    examples = [Example("1", "a", f"c {LONG}", (Span("c", 0), Span(LONG, 2)))]
    assert needed_limits(Config(**settings), source_of(tiny.tokenizer(), model_type), LIMITS, [examples]) == needed


def test_a_generative_model_gets_room_for_long_answers():
    examples = [Example("1", "a", LONG, (Span(LONG, 0),))]
    assert needed_limits(Config(), source_of(tiny.tokenizer(), "llama"), LIMITS, [examples]) == {"max_new_tokens": 50}


@pytest.mark.slow
@pytest.mark.parametrize("model", ["albert/albert-base-v2", "google-bert/bert-base-cased", "FacebookAI/roberta-base"])
def test_squad_keeps_30_and_covid_qa_does_not(real_data, model):
    from transformers import AutoTokenizer

    source = source_of(AutoTokenizer.from_pretrained(model))
    squad = [
        read_examples(real_data / "squad" / name)
        for name in ("train-v1.1.rebuilt.json", "dev-v1.1.json", "dev-v2.0.json")
    ]
    assert needed_limits(Config(), source, LIMITS, squad) == {}
    covid = [read_examples(path) for path in (real_data / "covidqa").glob("*.json")]
    assert needed_limits(Config(), source, LIMITS, covid)["max_answer_length"] > 80
