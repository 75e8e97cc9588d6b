import json
import logging
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from squad_job import cli
from squad_job.data.examples import Example, Span
from squad_job.data.reading import reader
from squad_job.data.reading.reader import read_examples
from squad_job.errors import InputError
from squad_job.evaluation.score_files import score_files
from squad_job.evaluation.scoring import Rules, score_answer
from tests import tiny


def test_published_predictions_get_their_official_scores(real_data, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("squad_job"), "propagate", True)
    monkeypatch.setattr(reader, "read_file", cache(reader.read_file))  # Eight files of predictions share two of data.
    official = json.loads((real_data / "predictions" / "scores.json").read_text())
    assert len(official) == 8
    for name, expected in official.items():
        scores = cli.dispatch(["score", str(real_data / expected.pop("data")), str(real_data / "predictions" / name)])
        assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-6)
        assert "do not look like" not in caplog.text
        assert "never answering" not in caplog.text


@pytest.mark.parametrize(
    ("truths", "prediction", "version_2", "expected"),
    [
        (["The Broncos"], "broncos!", False, (1, 1)),
        (["red red fox", "fox"], "a red fox", False, (0, 0.8)),
        (["fox"], None, False, (0, 0)),
        (["."], "", False, (1, 0)),
        (["."], "", True, (1, 1)),
        ([".", "fox"], "", True, (0, 0)),
        ([], "", True, (1, 1)),
        ([], "fox", True, (0, 0)),
    ],
)
def test_the_rules_of_both_scorers(truths, prediction, version_2, expected):
    example = Example("q", "?", "", tuple(Span(truth, None) for truth in truths))
    assert score_answer(example, prediction, Rules(version_2)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("language", "truth", "prediction", "expected"),
    [
        ("zh", "北京大学2008年", "“北京”2008", (0, 2 * 3 / (3 + 6))),
        ("squad", "北京大学2008年", "北京大学", (0, 0)),
        ("de", "„Der Hafen“", "ein Hafen", (1, 1)),
        ("es", "¿La casa roja?", "una casa", (0, 2 / 3)),
        ("vi", "những con mèo", "con mèo", (1, 1)),
        ("ar", "الكتاب،", "كتاب", (1, 1)),
        ("hi", "the दिल्ली।", "दिल्ली", (0, 2 / 3)),
        ("en", "the 1990–95 term", "199095 term", (1, 1)),
        ("squad", "the 1990–95 term", "199095 term", (0, 0.5)),
    ],
)
def test_mlqas_rules(language, truth, prediction, expected):
    example = Example("q", "?", "", (Span(truth, None),))
    assert score_answer(example, prediction, Rules(False, language)) == pytest.approx(expected)


def test_best_thresholds_are_those_of_transformers_copy_of_the_official_scorer(tmp_path):
    from transformers.data.metrics import squad_metrics

    examples, chance = read_examples(tiny.DEV), np.random.RandomState(0)
    predictions = {e.id: e.answers[0].text + " x" * chance.randint(2) if e.answers else "x" for e in examples}
    odds = {e.id: chance.normal(-1 if e.answers else 1) for e in examples}
    for name, values in (("predictions", predictions), ("odds", odds)):
        (tmp_path / name).write_text(json.dumps(values))
    theirs = [
        type("Example", (), {"qas_id": e.id, "answers": [{"text": answer.text} for answer in e.answers]})
        for e in examples
    ]
    expected = squad_metrics.squad_evaluate(theirs, predictions, odds, no_answer_probability_threshold=np.inf)
    assert score_files(examples, tmp_path / "predictions", tmp_path / "odds") == pytest.approx(dict(expected))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[]", "one JSON object"),
        ('{"other": "x"}', "none of the data's ids"),
        ('{"demo-dev-001": [1]}', "demo-dev-001"),
    ],
)
def test_a_wrong_predictions_file_is_explained(tmp_path, content, message):
    (tmp_path / "p.json").write_text(content)
    with pytest.raises(InputError, match=message):
        score_files(read_examples(tiny.DEV), tmp_path / "p.json", None)


def test_another_idless_files_predictions_are_scored_with_a_warning(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("question,context,answer\nWho?,Members pay.,Members\nWhen?,Go at six.,six\n")
    (tmp_path / "b.json").write_text('{"1": "the north pier", "2": "on Monday"}')
    assert cli.dispatch(["score", str(tmp_path / "a.csv"), str(tmp_path / "b.json")])["f1"] == 0
    warnings = "".join(record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert f"The predictions in {tmp_path / 'b.json'} do not look like this file's: 2 of 2" in warnings


@pytest.fixture
def warnings_for(tmp_path, caplog):
    """Scores texts against examples, both numbered by their places."""

    def scored(examples, texts):
        (tmp_path / "p.json").write_text(json.dumps(dict(enumerate(texts, 1))))
        score_files([replace(e, id=str(n)) for n, e in enumerate(examples, 1)], tmp_path / "p.json", None)
        return caplog.text

    return scored


@pytest.mark.parametrize(
    ("predict", "sign"),
    [
        (lambda examples, truths: truths, None),
        (lambda examples, truths: truths[:10], None),
        (lambda examples, truths: [f"{truth} indeed" for truth in truths], None),
        (lambda examples, truths: [e.context[:40].upper().replace(" ", " , ") for e in examples], None),
        (
            lambda examples, truths: [
                next(o.target.text for o in examples if o.context == e.context) for e in examples
            ],
            None,
        ),
        (lambda examples, truths: truths[::-1], "neither in their context"),
        (lambda examples, truths: truths[1:], "right for another of its questions"),
        (lambda examples, truths: [""] * (len(truths) + 3), "3 further ids"),
    ],
    ids=["right", "a part", "written", "wrong spans", "one a context", "sorted", "a row removed", "a longer file"],
)
def test_only_predictions_for_other_questions_are_doubted(warnings_for, predict, sign):
    examples = [example for example in read_examples(tiny.DEV) if example.answers]
    said = warnings_for(examples, predict(examples, [example.target.text for example in examples]))
    assert sign in said if sign else "do not look like" not in said


@pytest.mark.parametrize(
    ("unanswerable", "texts", "warning"),
    [
        (3, ["", "", "", ""], "F1 is 75.0, which is no better than never answering (75.0)"),
        (3, ["Members", "pay", "pay", ""], "F1 is 50.0, which is no better than never answering (75.0)"),
        (3, ["Members", "", "", ""], None),
        (0, [""], None),
    ],
)
def test_a_score_that_never_answering_would_reach_is_warned_of(warnings_for, unanswerable, texts, warning):
    examples = [Example("", "Who?", "Members pay.", (Span("Members", 0),))]
    said = warnings_for(examples + [Example("", "Why?", "Members pay.")] * unanswerable, texts)
    assert warning in said if warning else said == ""
