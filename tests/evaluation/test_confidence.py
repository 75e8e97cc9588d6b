import json

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from squad_job import Config, InputError
from squad_job.config.paths import base_name
from squad_job.data.examples import Example, Span
from squad_job.data.selection import describe_set
from squad_job.evaluation.confidence import (
    FEATURES,
    Calibration,
    Evidence,
    Fitting,
    Point,
    Reliability,
    evidence_for,
    fit_weights,
)
from squad_job.evaluation.scoring import Rules
from squad_job.tasks.extractive.decoding import Limits, rank


def overconfident(count, seed, truth=lambda margin: 1 / (1 + np.exp(1 - margin / 3))):
    """A model that prefers "red" to "blue" by a margin, and is right with the chance `truth(margin)`."""
    random, examples, predictions = np.random.RandomState(seed), [], []
    for number, margin in enumerate(random.uniform(0.1, 9, count)):
        context, right = f"red blue {seed} {number // 2}", random.rand() < truth(margin)
        examples.append(Example(str(number), "Which?", context, (Span("red" if right else "blue", None),)))
        predictions.append(rank(context, np.array([[0, 3, margin, 0], [4, 8, 0, 0]]), [-9, -9], Limits(20, 30, False)))
    return Fitting("extractive", examples, predictions, Rules(False), 0)


def test_with_enough_answers_the_fit_is_scikit_learns():
    random = np.random.RandomState(0)
    x = random.normal(2, [1, 5, 3, 0.5, 1], (5000, len(FEATURES)))
    right = random.rand(5000) < 1 / (1 + np.exp(-(x @ [1, -0.2, 0.3, 0, 0.5] - 3)))
    cases = [Evidence("best", tuple(row)) for row in x]
    calibration = Calibration("extractive", fit_weights(zip(cases, right, strict=True)))
    expected = LogisticRegression(C=1e6, max_iter=1000).fit(x, right).predict_proba(x)[:, 1]
    assert list(map(calibration.confidence, cases)) == pytest.approx(expected, abs=0.01)
    assert calibration.confidence(Evidence("none", cases[0].features)) is None


def test_a_saved_calibration_corrects_overconfidence_on_other_questions(tmp_path):
    overconfident(2000, 0).calibration("m", "d").write(tmp_path / "c.json")
    other = overconfident(2000, 1)
    found = other.reliability(Calibration.read(tmp_path / "c.json", "extractive"))
    raw = np.array([each.n_best[0].probability for each in other.predictions])
    assert not found.cross_validated
    assert found.expected_error < 0.04 < 0.3 < Reliability(raw, found.right, found.has_text, False).expected_error


def test_no_figure_comes_from_a_question_that_was_fitted_on():
    """Where nothing foretells who is right, a fit looks better than chance on its own questions, but not on others."""
    gaps = []
    for seed in range(60):
        fitting = overconfident(30, seed, truth=lambda margin: 0.5)
        found = fitting.reliability(fitting.calibration("m", "d"))
        assert found.cross_validated
        gaps.append(np.mean((found.confidences - found.confidences.mean()) * (found.right - found.right.mean())))
    assert np.mean(gaps) < 0


@pytest.mark.parametrize(("count", "is_fitted"), [(3, False), (8, False), (29, False), (30, True)])
def test_a_handful_of_questions_gives_no_calibration(count, is_fitted):
    fitting = overconfident(count, 0)
    assert bool(fitting.calibration("m", "d")) == bool(fitting.reliability(None)) == is_fitted


@pytest.mark.parametrize("chance", [0, 1])
def test_a_few_answers_that_all_agree_give_no_certainty(chance):
    fitting = overconfident(30, 0, truth=lambda margin: chance)
    evidence = evidence_for(fitting.predictions[0].best_span, fitting.predictions[0])
    assert 0.005 < fitting.calibration("m", "d").confidence(evidence) < 0.995


def test_the_file_that_is_uploaded_has_no_folder_and_no_hash(tmp_path):
    files = ("/home/a name/x and y/one.csv", "s3://bucket/two.csv", "acme.com and co/3.csv")
    data = describe_set(Config(train_file=files), "", shown=base_name)
    fitted = overconfident(30, 0).calibration("model", data)
    fitted.write(path := tmp_path / "calibration.json")
    public = json.loads(path.read_text())
    assert (public["contexts"], public["fitted_on"]["model"]) == ("", "model")
    assert public["fitted_on"]["data"] == "the held-out part of one.csv and two.csv and 3.csv"
    old = {"contexts": fitted.contexts, "fitted_on": {"model": "/home/a name/model/", "data": " and ".join(files)}}
    (copy := tmp_path / "as release 1.1.0 wrote it.json").write_text(json.dumps(public | old))
    Calibration.read(copy, "extractive").write(copy)
    assert json.loads(copy.read_text()) == public | {"fitted_on": {"model": "model", "data": "3.csv"}}
    assert Calibration.read(path, "extractive").contexts == fitted.contexts != ""


def test_the_error_and_the_thresholds_by_hand():
    confidences = np.repeat([0.95, 0.75, 0.25, 0.99], 20)
    right = np.concatenate([np.arange(20) < hits for hits in (19, 14, 2, 20)])
    found = Reliability(confidences, right, np.arange(80) < 60, False)  # The last twenty are "no answer".
    assert found.expected_error == pytest.approx((abs(19 + 19.8 - 39) + 1 + 3) / 80)
    assert found.thresholds == {80: Point(0.75, 50, 82.5, 40), 90: Point(0.95, 25, 95, 20), 95: Point(0.95, 25, 95, 20)}
    assert set(Reliability(confidences[:19], right[:19], right[:19], False).thresholds.values()) == {None}
    assert Reliability(confidences, right, np.ones(80, bool), False, unrated=80).curve[-1].answered == 50
    assert Reliability(confidences, right, np.zeros(80, bool), False).curve == []


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"task": "generative"}, "for the generative task"),
        ({"weights": {"best": {"strength": 1}}}, "is not a calibration"),
        ({"weights": {"best": {"intercept": float("nan")}}}, "is not a calibration"),
    ],
)
def test_an_unusable_calibration_is_named(tmp_path, change, phrase):
    overconfident(30, 0).calibration("m", "d").write(path := tmp_path / "c.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=phrase):
        Calibration.read(path, "extractive")
