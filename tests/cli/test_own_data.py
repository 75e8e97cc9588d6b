"""From a user's table to a model, a report and new answers."""

import csv
import json
import os

import pytest

from squad_job import cli
from squad_job.data.reading.reader import read_examples
from tests import tiny
from tests.harness import ROOT, python

EAGER = True

CONTEXT = "The ferry leaves the north pier at seven. Members pay less."


def write_table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["Question", "Context", "Answer"], *rows])
    return path


@pytest.fixture(scope="module")
def trained(new_job, tmp_path_factory):
    rows = [["When?", CONTEXT, "seven"], ["Who pays less?", CONTEXT, "Members"], ["Why?", CONTEXT, ""]] * 2
    table = write_table(tmp_path_factory.mktemp("table") / "my.csv", [*rows, ["How?", CONTEXT, "not in the context"]])
    job = new_job(train_file=table, validation_file=table, total_steps=60, learning_rate=1e-2, dropout=0)
    job.stderr = job.run().succeeded().stderr
    return job


def ask(job, trained, question, **flags):
    flags = {"model": trained.output, "max_seq_length": None, "doc_stride": None, "context": CONTEXT} | flags
    return job.run("predict", question=question, **flags)


def test_an_answer_that_is_not_in_its_context_is_scored_but_not_trained_on(trained):
    assert "6 questions make 6 windows" in trained.stderr
    scores = trained.result("eval_results.json")
    assert (scores["HasAns_total"], scores["HasAns_exact"], scores["NoAns_exact"]) == (5, 80, 100)
    assert trained.series("val_exact") == {60: 1}
    assert "not in the context" in (trained.output / "eval_report.html").read_text()


def test_one_question_gets_an_answer_with_offsets_and_nothing_is_written(job, trained, tmp_path):
    (tmp_path / "context.txt").write_text(CONTEXT, "utf-16")
    answer = ask(job, trained, "When?", context=None, context_file=tmp_path / "context.txt").json
    assert answer.pop("confidence") is None  # It was scored on its training data.
    assert (answer.pop("document"), answer.pop("page")) == (str(tmp_path / "context.txt"), None)
    assert answer == {"answer": "seven", "score": pytest.approx(1, abs=0.1), "start": 35, "end": 40}
    assert [path.name for path in job.prefix.iterdir()] == ["stderr"]


def test_offsets_count_the_line_ends_of_a_cell(job, trained):
    table = ROOT / "tests/data/faults/crlf-predict.csv"
    (row,) = csv.DictReader(table.open(newline=""))
    assert row["context"][69:88] == read_examples(table)[0].context[69:88] == "under the green pot"
    job.run("predict", model=trained.output, input=table, version_2_with_negative=False).succeeded()
    answer = json.loads((job.output / "predict_answers.jsonl").read_text())
    assert row["context"][answer["start"] : answer["end"]] == answer["answer"] != ""


def test_no_answer_is_allowed_as_the_export_records(job, trained):
    assert ask(job, trained, "Why?").json == {
        "answer": "",
        "score": pytest.approx(1, abs=0.1),
        "start": None,
        "end": None,
        "confidence": None,
    }
    assert ask(job, trained, "Why?", model=trained.checkpoint(60), version_2_with_negative=False).json["answer"]


def test_the_best_threshold_is_saved_with_the_model_unless_it_is_from_training_data(job, new_job, trained):
    flags, fitted = {"null_score_diff_threshold": "best"}, new_job(total_steps=1)
    results = fitted.run().json
    assert job.run("evaluate", model=fitted.output, **flags).json["f1"] <= results["best_f1"]
    assert f"in use, {results['best_f1_thresh']:.2f}" in (job.output / "eval_report.html").read_text()
    job.run("evaluate", **flags).refused("no saved threshold")
    job.run("evaluate", model=trained.output, **flags).refused("not trained on")


def test_a_file_gets_the_same_answers_in_the_same_order_on_any_number_of_ranks(new_job, tmp_path):
    examples = read_examples(tiny.DEV)
    table = write_table(tmp_path / "new.csv", [[e.question, e.context * 2, "ignored"] for e in examples])
    jobs = [new_job(input=table, per_device_eval_batch_size=7) for _ in range(2)]
    for job, ranks in zip(jobs, (1, 3), strict=True):
        assert job.run("predict", ranks=ranks).json == {"questions": 48, "output_dir": str(job.output)}
    one, three = ([json.loads(line) for line in (job.output / "predict_answers.jsonl").open()] for job in jobs)

    assert three == [row | {"score": pytest.approx(row["score"], abs=1e-5)} for row in one]
    assert list(jobs[1].result("predict_predictions.json").items()) == [(row["id"], row["answer"]) for row in one]
    for example, row in zip(examples, one, strict=True):
        assert (row["question"], row["answer"]) == (example.question, (example.context * 2)[row["start"] : row["end"]])
        assert 0 < row["score"] < 1


@pytest.mark.parametrize("words", [[], ["--question", "q"], ["--input", "f", "--context", "c"]])
def test_predict_says_what_it_needs(words):
    python("-m", "squad_job", "predict", *words).refused("--input", "--question")


def test_inspect_counts_windows_and_long_answers_without_tensorflow(tiny_model, tmp_path):
    letters = " ".join("bcdefghijk")
    table = write_table(tmp_path / "t.csv", [["a", letters, "c d e f g"], ["a", letters, "c"], ["a", "b", ""]])
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('imported')")
    flags = ["--model", tiny_model, "--max_seq_length", 8, "--doc_stride", 2, "--max_answer_length", 3]
    outcome = python("-m", "squad_job", "inspect", table, *flags, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert outcome.json == {
        **{"format": "csv", "questions": 3, "contexts": 2, "unanswerable": 1, "unlabelled": 0},
        **{"repaired": 2, "dropped": 0, "windows": 9, "tokens": 8 * 8 + 5, "most_windows_of_a_question": 4},
        **{"answers_in_no_window": 1, "answers_in_no_window_ids": ["1"]},
    }
    assert "50.0% of the answers" in outcome.stderr
    assert "Use --max_answer_length 5" in outcome.stderr


def test_inspect_takes_free_answers_for_a_generative_model_and_caches_no_document(tmp_path):
    (tmp_path / "note.md").write_text(CONTEXT)
    (tmp_path / "t.csv").write_text("document,question,answer\nnote.md,Is there a ferry?,certainly\n")
    model = tiny.save_generator(tmp_path / "model", "gpt2")
    before = set(tmp_path.rglob("*"))
    assert python("-m", "squad_job", "inspect", "t.csv", "--model", model, cwd=tmp_path).json["questions"] == 1
    assert set(tmp_path.rglob("*")) == before


def test_a_model_of_one_answer_is_compared_with_one_of_several_on_a_row_for_each_answer(job, tiny_model, tmp_path):
    table = write_table(tmp_path / "t.csv", [["What?", CONTEXT, "ferry"], ["What?", CONTEXT, "pier"]])
    job.run(multi_span=True, total_steps=1, train_file=table, validation_file=table).succeeded()
    words = [tiny_model, job.output, "--validation_file", table, "--fsx_prefix", tmp_path, "--eager"]
    words += ["--max_seq_length", 96, "--doc_stride", 32]
    assert cli.dispatch(["compare", *map(str, words)])["questions"] == 1


def test_a_table_is_not_made_from_an_earlier_table_or_the_questions(job, trained, tmp_path):
    (tmp_path / "docs/out").mkdir(parents=True)
    for name, text in {"ferry.txt": CONTEXT, "questions.txt": "When?", "out/predict_table.csv": CONTEXT}.items():
        (tmp_path / "docs" / name).write_text(text)
    files = {"context_file": tmp_path / "docs", "question_file": tmp_path / "docs/questions.txt"}
    assert ask(job, trained, None, context=None, output_dir=tmp_path / "docs/out", **files).json["documents"] == 1
