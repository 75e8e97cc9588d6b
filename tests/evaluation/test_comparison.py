import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from squad_job import InputError, cli, read_examples
from squad_job.evaluation.score_sheet import Origin, ScoreSheet, bootstrap
from squad_job.evaluation.scoring import Rules, SpanCounts, score_answer
from tests import tiny
from tests.harness import ROOT, python

EXAMPLES = read_examples(tiny.TRAIN)


def scored(folder, is_right, examples=EXAMPLES, prefix="eval", language="squad", seen=(), **settings):
    truths = [each.answers[0].text if each.answers else "" for each in examples]
    texts = {each.id: truths[n] if is_right(n) else "zzz" for n, each in enumerate(examples)}
    scores = [score_answer(example, texts[example.id], Rules(True, language)) for example in examples]
    counts = [SpanCounts.of(example, [texts[example.id]], language) for example in examples]
    sheet = ScoreSheet.of(Origin("model", "data.json", settings), examples, scores, counts, language, seen=seen)
    sheet.write(folder / f"{prefix}_marks.json")
    (folder / f"{prefix}_results.json").write_text("{}")
    return str(folder)


def compare(*words):
    return cli.dispatch(["compare", *map(str, words)])


def test_a_run_equals_itself_whatever_the_ids_and_the_order(tmp_path):
    last = len(EXAMPLES) - 1
    renumbered = [replace(each, id=f"x{n}") for n, each in enumerate(reversed(EXAMPLES))]
    a, b = scored(tmp_path / "a", lambda n: n % 2), scored(tmp_path / "b", lambda n: (last - n) % 2, renumbered)
    found = python("-m", "squad_job", "compare", a, b).json
    assert found["f1"] == found["exact"] == {"a": 50, "b": 50, "difference": 0, "low": 0, "high": 0}
    assert (found["settings"], found["verdict"]) == ({}, "A and B score the same on every question.")


def test_the_verdict_tells_a_real_gain_from_noise_and_the_settings_that_differ_are_listed(tmp_path):
    a = scored(tmp_path / "a", lambda n: n % 2, learning_rate=1e-4, seed=1)
    better = compare(a, scored(tmp_path / "b", lambda n: n % 6, learning_rate=2e-4, seed=1))
    assert better["f1"]["difference"] == pytest.approx(100 / 3)
    assert better["verdict"].count("above A's") == better["verdict"].count("more than noise") == 2
    assert better["settings"] == {"learning_rate": {"a": 1e-4, "b": 2e-4}}
    assert compare(tmp_path / "b", a)["f1"]["high"] == pytest.approx(-better["f1"]["low"])
    assert "could be noise" in compare(a, scored(tmp_path / "c", lambda n: n % 2 or n == 0))["verdict"]
    for count in (3, 12):
        few = [scored(tmp_path / f"few{right}", lambda n, right=right: right, EXAMPLES[:count]) for right in (0, 1)]
        assert "it takes 10 contexts" in compare(*few)["verdict"]


def test_it_lists_what_changed_and_can_fail_a_pipeline(tmp_path):
    good, bad = scored(tmp_path / "good", lambda n: n > 0), scored(tmp_path / "bad", lambda n: n % 2 == 0)
    outcome = python("-m", "squad_job", "compare", good, bad, "--fail_if_worse")
    found = json.loads(outcome.stdout)
    assert outcome.codes == [3] and "B is worse than A" in outcome.stderr
    assert (set(found["worse"]), found["better"]) == ({each.id for each in EXAMPLES[1::2]}, [EXAMPLES[0].id])
    assert compare(good, bad) == found
    assert set(compare(bad, good, "--fail_if_worse")["better"]) == set(found["worse"])
    assert compare(good, scored(tmp_path / "near", lambda n: n > 1), "--fail_if_worse")["worse"] == [EXAMPLES[1].id]

    trained_on_all = scored(tmp_path / "seen", bool, seen={each.id for each in EXAMPLES})
    with pytest.raises(InputError, match="10 contexts that neither model was trained on"):
        compare(trained_on_all, bad, "--fail_if_worse")
    with pytest.raises(InputError, match="Give --validation_file too"):
        compare(good, bad, "--max_answer_length", 5)


def test_the_verdict_names_an_answer_setting_that_differs(tmp_path):
    a = scored(tmp_path / "a", lambda n: n % 2, max_answer_length=30, seed=1)
    verdict = compare(a, scored(tmp_path / "b", lambda n: n % 6, max_answer_length=100, seed=2))["verdict"]
    assert "--max_answer_length is 30 in A and 100 in B" in verdict
    assert "--seed" not in verdict


def test_a_run_that_was_trained_on_every_question_is_not_called_better(tmp_path):
    leaked = scored(tmp_path / "b", lambda n: True, seen={each.id for each in EXAMPLES})
    verdict = compare(scored(tmp_path / "a", lambda n: n % 2), leaked)["verdict"]
    assert "B was trained on 102 of the 102" in verdict
    assert "more than noise" not in verdict


@pytest.mark.parametrize("contexts", [12, 100])
def test_the_interval_covers_a_known_difference_95_times_in_100(contexts):
    """B is right 10 points more often than A, and how much more varies by context."""
    random, covered = np.random.RandomState(contexts), []
    for _ in range(1000):
        groups = np.repeat(np.arange(contexts), random.randint(1, 10, contexts))
        base, gain = random.uniform(0.3, 0.6, contexts), random.uniform(-0.2, 0.4, contexts)
        a, b = (random.rand(len(groups)) < chance[groups] for chance in (base, base + gain))
        ((low, high),) = bootstrap(100 * (1.0 * b - a)[:, None], groups, resamples=1000)
        covered.append(low <= 10 <= high)
    assert 0.93 <= np.mean(covered) <= 0.97


def test_with_many_contexts_the_interval_is_scipys():
    values = np.random.RandomState(0).exponential(1, 500)
    expected = stats.bootstrap([values], np.mean, method="percentile", random_state=1).confidence_interval
    # A context's questions count as one draw, however many say the same.
    assert bootstrap(values.repeat(4)[:, None], np.arange(500).repeat(4)) == [pytest.approx(expected, abs=0.006)]


@pytest.mark.parametrize(
    ("other", "phrases"),
    [
        ({"examples": EXAMPLES[1:]}, ["different questions", EXAMPLES[0].id]),
        ({"examples": [replace(EXAMPLES[0], question="Why?"), *EXAMPLES[1:]]}, ["different questions"]),
        ({"examples": [replace(EXAMPLES[0], answers=()), *EXAMPLES[1:]]}, ["different questions"]),
        ({"language": "de"}, ["--language"]),
    ],
)
def test_runs_that_were_scored_otherwise_do_not_compare(tmp_path, other, phrases):
    folders = scored(tmp_path / "a", bool), scored(tmp_path / "b", bool, **other)
    with pytest.raises(InputError) as refusal:
        compare(*folders)
    assert refusal.value.exit_code == 2
    assert all(phrase in str(refusal.value) for phrase in phrases)


def test_one_of_several_sets_must_be_chosen(tmp_path):
    for name, count in (("news", 6), ("wiki", 9)):
        scored(tmp_path, bool, EXAMPLES[:count], f"eval_{name}")
    assert compare(tmp_path, tmp_path, "--set", "wiki")["questions"] == 9
    with pytest.raises(InputError, match="--set: news, wiki"):
        compare(tmp_path, tmp_path)
    with pytest.raises(InputError, match=r"nowhere has no eval_results\.json"):
        compare(tmp_path, tmp_path / "nowhere")


def test_a_run_of_the_first_release_is_scored_again_from_its_data(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/release-1.0.0", tmp_path / "copy"))
    saved = json.loads((tmp_path / "copy/exports/adapter/eval_results.json").read_text())
    assert compare("exports/adapter", "exports/adapter")["f1"]["a"] == pytest.approx(saved["f1"])
    (tmp_path / "copy/questions.csv").unlink()
    with pytest.raises(InputError, match=r"questions\.csv.*squad-job evaluate"):
        compare("exports/adapter", "exports/adapter")
