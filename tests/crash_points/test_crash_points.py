import pytest

from tests.harness import ROOT, python


def tried(*words):
    return python("-m", "tests.crash_points", *words, cwd=ROOT, timeout=3600).json


def test_a_crash_as_a_rotation_begins_or_an_export_ends_changes_nothing(tiny_model):
    points = r"^rename .*\.run-step1\.ckpt\* 2$|^rmdir models"
    assert tried("training", "crash", "--only", points, "--model", tiny_model) == {"points": 2, "problems": []}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["crash", "full disk"])
@pytest.mark.parametrize("scenario", ["training", "export"])
def test_no_file_operation_loses_or_changes_anything_when_it_goes_wrong(scenario, fault):
    outcome = tried(scenario, fault)
    print(scenario, fault, outcome["points"], "points")
    assert outcome["problems"] == []
    assert outcome["points"] > 100
