"""Nothing is fitted on, held out from or judged by questions that the model was trained on."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from squad_job import Config, Predictor, Trainer, load_model, read_examples
from squad_job.data.examples import Example, Span, dump_lines
from squad_job.data.overlap import context_hashes
from squad_job.data.selection import select_examples
from squad_job.evaluation.confidence import Calibration
from squad_job.evaluation.predictions import Answer, Prediction
from squad_job.tasks.extractive.decoding import Limits, SpanResults, rank
from squad_job.tasks.multi_span.results import SpanSetResults
from tests import tiny
from tests.evaluation.test_comparison import compare
from tests.test_trainer import config_of

EAGER = True
TRAIN, DEV = read_examples(tiny.TRAIN), read_examples(tiny.DEV)


def written(path, examples):
    path.write_text("\n".join(dump_lines(replace(each, id=str(n)) for n, each in enumerate(examples))))
    return path


@pytest.fixture(scope="module")
def model(new_job):
    """It was trained on all of TRAIN, and calibrated on DEV."""
    job = new_job(total_steps=2, report_to="none")
    job.run().succeeded()
    return job


def test_a_leaked_set_fits_nothing_and_a_mixed_one_only_its_unseen_questions(model, tmp_path):
    own = shutil.copytree(model.output, tmp_path / "own")
    before = (own / "calibration.json").read_text()
    best = model.result("eval_results.json")["best_f1_thresh"]
    for examples in (TRAIN, DEV[:8]):
        model.run(
            "evaluate", model=own, output_dir=own, validation_file=written(tmp_path / "q.jsonl", examples)
        ).succeeded()
        assert (own / "calibration.json").read_text() == before
        assert (
            Predictor(own, null_score_diff_threshold="best")._model.task_with(()).settings.null_score_diff_threshold
            == best
        )

    mixed = written(tmp_path / "mixed.jsonl", [*TRAIN[:30], *DEV[:36]])
    scores = model.run("evaluate", model=own, output_dir=own, validation_file=mixed).json
    published, kept = (json.loads((own / name).read_text()) for name in ("calibration.json", "eval_marks.json"))
    assert published["fitted_on"] == {"model": "own", "data": "mixed.jsonl", "questions": 36}
    assert (kept["model"], kept["data"], scores["unseen_total"]) == (str(own), str(mixed), 36)
    alone = json.loads((model.output / "eval_marks.json").read_text())["questions"][:36]
    assert scores["unseen_f1"] == pytest.approx(100 * np.mean([each["f1"] for each in alone]))


@pytest.mark.parametrize("flags", [{"validation_file": None, "validation_split": 0}, {"max_eval_samples": 3}], ids=str)
def test_a_run_with_too_few_unseen_questions_gives_no_confidence(job, flags):
    job.run(total_steps=1, report_to="none", **flags).succeeded()
    assert not (job.output / "calibration.json").exists()
    assert "held-out" not in job.result("eval_marks.json")["data"]
    assert Predictor(job.output, eager=True)("Who pays?", "Members pay.")["confidence"] is None


@pytest.mark.parametrize("multi_span", [None, True])
def test_scoring_the_same_weights_on_a_handful_keeps_their_calibration(new_job, multi_span):
    job = new_job(total_steps=2, report_to="none", multi_span=multi_span)
    job.run().succeeded()
    before, scores = job.result("calibration.json"), job.run(max_eval_samples=3).json
    assert (scores["total"], scores.get("span_threshold")) == (3, before["span_threshold"])
    assert job.result("calibration.json") == before


def test_labels_that_are_given_to_predict_change_no_answer(new_job):
    job = new_job(total_steps=2, report_to="none", multi_span=True)
    job.run().succeeded()
    trainer = Trainer(Config(model_name_or_path=job.output, eager=True))
    assert trainer.predict(DEV) == trainer.predict(tiny.DEV)


def test_a_model_remembers_its_questions_under_other_contexts(model, tmp_path):
    recut = [replace(each, context=f"{each.context} That is all.") for each in TRAIN]
    flags = {"validation_file": written(tmp_path / "recut.jsonl", recut), "output_dir": tmp_path / "out"}
    assert "with the same answer" in model.run("evaluate", model=model.output, **flags).succeeded().stderr
    assert json.loads((tmp_path / "out/calibration.json").read_text()) == model.result("calibration.json")


def test_an_ensemble_is_not_fitted_on_its_members_training_data(model, others, tmp_path):
    flags = {"model": None, "ensemble": [model.output, others[0]], "fit_ensemble": tiny.TRAIN, "eager": True}
    assert "stay equal" in model.run("evaluate", output_dir=tmp_path / "mix", **flags).succeeded().stderr
    assert json.loads((tmp_path / "mix/ensemble.json").read_text())["weights"] == [1, 1]


@pytest.mark.slow
def test_an_export_with_a_leaked_file_keeps_its_models_calibration(model, tmp_path):
    printed = model.run("export", model=model.output, output_dir=tmp_path / "onnx", validation_file=tiny.TRAIN).json
    assert printed["trained_on_questions"] == len(TRAIN)
    assert json.loads((tmp_path / "onnx/calibration.json").read_text()) == model.result("calibration.json")


def test_compare_names_a_leak_and_judges_the_other_questions(model, tmp_path):
    def scored(name, of, examples):
        file = written(tmp_path / f"{name}.jsonl", examples)
        model.run("evaluate", model=of, validation_file=file, output_dir=tmp_path / name).succeeded()
        return tmp_path / name

    mixed = [*TRAIN[:30], *DEV]
    a, b = scored("a", model.flags["model"], mixed), scored("b", model.output, mixed)
    found = compare(a, b)
    assert found["verdict"].startswith("B was trained on 30 of the 78 scored questions. On the other 48: ")
    assert found["unseen"]["f1"]["b"] == pytest.approx(model.result("eval_results.json")["f1"])

    marks = json.loads((b / "eval_marks.json").read_text())  # as 1.1.0 wrote them
    marks["questions"] = [{key: value for key, value in each.items() if key != "seen"} for each in marks["questions"]]
    (b / "eval_marks.json").write_text(json.dumps(marks))
    assert compare(a, b) == found


def test_old_data_plus_new_holds_out_only_contexts_that_the_model_has_not_seen():
    def held_out(trained_on, *files, training=True):
        config = Config(train_file=files, validation_split=0.25)
        chosen = select_examples(config, training=training, trained_on=context_hashes(trained_on))
        return chosen, {example.context for example in chosen.held_out[""]}

    assert held_out([], tiny.TRAIN, tiny.DEV)[1] & {example.context for example in TRAIN}
    chosen, held = held_out(TRAIN, tiny.TRAIN, tiny.DEV)
    assert set() < held < {example.context for example in DEV}
    assert len(chosen.train) + len(chosen.held_out[""]) == len(TRAIN) + len(DEV)
    assert held_out(chosen.train, tiny.TRAIN, tiny.DEV, training=False)[1] == held
    assert len(held_out(TRAIN, tiny.TRAIN)[0].train) == len(TRAIN)


@pytest.mark.parametrize("start", ["folder", "checkpoint", "loaded", "saved"])
def test_a_continued_model_remembers_what_it_was_trained_on(model, job, start):
    name = {"checkpoint": model.checkpoint(2), "saved": job.prefix / "saved"}.get(start, model.output)
    if start == "saved":
        Trainer(Config(model_name_or_path=model.output)).save_model(name)
    given = dict(zip(("model", "tokenizer"), load_model(name), strict=True)) if start == "loaded" else {}
    data = {"train_file": [tiny.TRAIN, tiny.DEV], "validation_file": (), "validation_split": 0.25}
    Trainer(config_of(job, model_name_or_path=name, total_steps=1, **data), **given).train()
    assert {each["context"] for each in job.result("eval_marks.json")["questions"]} <= context_hashes(DEV)


def noise_as_spans(seed, count=40):
    """Each question has one right span and one wrong one, whose probabilities say nothing."""
    random, examples, predictions = np.random.RandomState(seed), [], []
    for number in range(count):
        examples.append(Example(str(number), "Which?", f"red blue {number}", (Span("red", 0),) * (number % 3 == 0)))
        spans = [Answer("red", 0, 3, 0, 0, random.rand()), Answer("blue", 4, 8, 0, 0, random.rand())]
        predictions.append(Prediction(sorted(spans, key=lambda answer: -answer.probability), 0))
    return SpanSetResults(examples=examples, predictions=predictions, allow_null=True)


def test_no_question_is_scored_at_a_span_threshold_that_its_own_label_moved():
    results = noise_as_spans(0)
    assert len(set(results.thresholds)) > 1
    for number in range(0, 40, 3):
        relabelled = [
            replace(each, answers=(Span("blue", 4),)) if n == number else each
            for n, each in enumerate(results.examples)
        ]
        assert replace(results, examples=relabelled).thresholds[number] == results.thresholds[number]


def test_a_saved_span_threshold_scores_other_questions_but_not_its_own(tmp_path):
    results = noise_as_spans(0)
    results.fitting.calibration("model", "data").write(tmp_path / "calibration.json")
    saved = Calibration.read(tmp_path / "calibration.json", "multi-span")
    assert replace(results, calibration=saved).scores == results.scores
    others = [replace(each, context=f"{each.context} more") for each in results.examples]
    assert set(replace(results, calibration=saved, examples=others).thresholds) == {saved.span_threshold}


def test_a_handful_of_questions_fits_no_span_threshold():
    results = noise_as_spans(0, count=8)
    calibration = results.fitting.calibration("model", "data")
    assert (set(results.thresholds), calibration.span_threshold, calibration.weights) == ({0.5}, 0.5, {})


def test_the_best_null_threshold_gains_nothing_from_noise_on_its_own_questions():
    gains = []
    for seed in range(150):
        random = np.random.RandomState(seed)
        examples = [Example(str(n), "Which?", f"red {n}", (Span("red", 0),) * (n % 2)) for n in range(40)]
        predictions = [
            rank(each.context, np.array([[0, 3, 0, 0]]), [random.randn(), 0], Limits(20, 30, True)) for each in examples
        ]
        results = SpanResults(examples=examples, predictions=predictions, allow_null=True)
        best = replace(results, threshold=results.scores["best_f1_thresh"])
        gains.append([best.scores["f1"], replace(best, threshold_contexts=context_hashes(examples)).scores["f1"]])
    optimistic, fair = np.mean(gains, 0)
    assert fair < 52 < 55 < optimistic  # Any threshold scores 50 on new questions.
