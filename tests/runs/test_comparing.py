"""The decision about an existing run, from two records alone."""

import pytest

from squad_job.runs.identity import ResumeRules, compare_runs


def record(rate=1e-3, data="a", beams=1, best=False, heads=4, **others):
    return {
        "course": {"learning_rate": rate, "training data": {"flag": "train_file", "name": "q.csv", "sha256": data}},
        "judging": {"num_beams": beams, "load_best_model_at_end": best},
        "settings": {"early_stopping_patience": None, "load_best_model_at_end": best},
        "architecture": {"num_attention_heads": heads},
        "asked_batch_size": 6,
        "data_rules": 3,
    } | others


def outcome(found):
    return "refuse" if found.conflicts else "score again" if found.new_scoring else "same"


@pytest.mark.parametrize(
    ("earlier", "now", "rules", "expected", "forgets_best"),
    [
        ({}, {}, {}, "same", False),
        ({"finished": True}, {}, {}, "same", False),
        ({"finished": True}, {"beams": 2}, {}, "score again", True),
        ({"finished": True}, {"rate": 1}, {}, "refuse", False),
        ({}, {"data": "b"}, {}, "refuse", False),
        ({}, {"heads": 2}, {}, "refuse", False),
        ({}, {"rate": 1}, {"may_change": frozenset(["learning_rate"])}, "same", False),
        ({}, {"best": True}, {}, "score again", False),
        ({"best": True}, {"best": True, "beams": 2}, {}, "refuse", True),
        ({}, {"asked_batch_size": 8}, {}, "same", False),
        ({}, {"asked_batch_size": 8}, {"exact_match_only": True}, "refuse", False),
        ({}, {"data": "b"}, {"accepts_other_data": True}, "refuse", False),
        ({"data_rules": 2}, {}, {}, "same", False),
        ({"data_rules": 2}, {"data": "b"}, {}, "refuse", False),
        ({"data_rules": 2}, {"data": "b"}, {"accepts_other_data": True}, "same", False),
        ({"data_rules": 1, "finished": True}, {"data": "b"}, {"accepts_other_data": True}, "same", False),
        ({"data_rules": 1}, {"data": "b", "rate": 1}, {"accepts_other_data": True}, "refuse", False),
    ],
    ids=str,
)
def test_what_a_command_means_for_an_earlier_run(earlier, now, rules, expected, forgets_best):
    found = compare_runs(record(**earlier), record(**now), ResumeRules(**rules))
    assert (outcome(found), found.forgets_best) == (expected, forgets_best)


@pytest.mark.parametrize(("data_rules", "expected"), [(1, "same"), (2, "score again")])
def test_only_a_run_from_1_0_may_have_ignored_its_starting_models_language(data_rules, expected):
    earlier, now = record(data_rules=data_rules, finished=True), record()
    now["judging"]["language"] = "de"
    assert outcome(compare_runs(earlier, now, ResumeRules(inherited=frozenset(["language"])))) == expected
