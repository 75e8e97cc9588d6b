"""The decision about an existing run, from two records alone."""

import pytest

from squad_job.runs.identity import Action, ResumeRules, compare_runs


def record(rate=1e-3, data="a", beams=1, best=False, heads=4, **others):
    return {
        "course": {"learning_rate": rate, "training data": {"flag": "train_file", "name": "q.csv", "sha256": data}},
        "judging": {"num_beams": beams, "load_best_model_at_end": best},
        "settings": {"early_stopping_patience": None, "load_best_model_at_end": best},
        "architecture": {"num_attention_heads": heads},
        "asked_batch_size": 6,
        "data_rules": 3,
    } | others


@pytest.mark.parametrize(
    ("earlier", "now", "rules", "action", "forgets_best"),
    [
        ({}, {}, {}, Action.RESUME, False),
        ({"finished": True}, {}, {}, Action.RECALL, False),
        ({"finished": True}, {"beams": 2}, {}, Action.RESUME, True),
        ({"finished": True}, {"rate": 1}, {}, Action.REFUSE, False),
        ({}, {"data": "b"}, {}, Action.REFUSE, False),
        ({}, {"heads": 2}, {}, Action.REFUSE, False),
        ({}, {"rate": 1}, {"may_change": frozenset(["learning_rate"])}, Action.RESUME, False),
        ({}, {"best": True}, {}, Action.RESUME, False),
        ({"best": True}, {"best": True, "beams": 2}, {}, Action.REFUSE, True),
        ({}, {"asked_batch_size": 8}, {}, Action.RESUME, False),
        ({}, {"asked_batch_size": 8}, {"exact_match_only": True}, Action.REFUSE, False),
        ({}, {"data": "b"}, {"accepts_other_data": True}, Action.REFUSE, False),
        ({"data_rules": 2}, {}, {}, Action.RESUME, False),
        ({"data_rules": 2}, {"data": "b"}, {}, Action.REFUSE, False),
        ({"data_rules": 2}, {"data": "b"}, {"accepts_other_data": True}, Action.RESUME, False),
        ({"data_rules": 1, "finished": True}, {"data": "b"}, {"accepts_other_data": True}, Action.RECALL, False),
        ({"data_rules": 1}, {"data": "b", "rate": 1}, {"accepts_other_data": True}, Action.REFUSE, False),
    ],
    ids=str,
)
def test_what_a_command_means_for_an_earlier_run(earlier, now, rules, action, forgets_best):
    found = compare_runs(record(**earlier), record(**now), ResumeRules(**rules))
    assert (found.action, found.forgets_best) == (action, forgets_best)


@pytest.mark.parametrize(("data_rules", "action"), [(1, Action.RECALL), (2, Action.RESUME)])
def test_only_a_run_from_1_0_may_have_ignored_its_starting_models_language(data_rules, action):
    earlier, now = record(data_rules=data_rules, finished=True), record()
    now["judging"]["language"] = "de"
    assert compare_runs(earlier, now, ResumeRules(inherited=frozenset(["language"]))).action is action
