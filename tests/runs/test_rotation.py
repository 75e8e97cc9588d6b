import os

import pytest

from squad_job.runs.checkpoints.folder import CheckpointFolder


def make(folder, *names):
    for age, name in enumerate(names):
        (folder / name).mkdir()
        os.utime(folder / name, (1e9 - age, 1e9 - age))  # The later the step, the older it looks.


@pytest.mark.parametrize(
    ("limit", "best", "kept"),
    [(3, None, [10, 20, 100]), (3, 2, [2, 20, 100]), (1, 9, [9, 100]), (1, 100, [100]), (0, 2, [2, 9, 10, 20, 100])],
)
def test_rotation_goes_by_step_and_spares_the_best_and_the_newest(tmp_path, limit, best, kept):
    make(tmp_path, *(f"run-step{step}.ckpt" for step in (2, 9, 10, 20, 100)))
    folder = CheckpointFolder(tmp_path, "run")
    folder.rotate(limit, newest=100, best=best)
    assert folder.steps() == kept


def test_no_other_runs_files_are_touched(tmp_path):
    others = ["r.n-step2-step1.ckpt", "run-step1.ckpt", "my-r.n-step1.ckpt", "r.n-step1.ckpt.bak"]
    others += [".r.n-step2-step3.ckpt.0123abcd.partial"]
    make(tmp_path, *others, "r.n-step1.ckpt", "r.n-step2.ckpt", ".r.n-step3.ckpt.0123abcd.partial")
    folder = CheckpointFolder(tmp_path, "r.n")
    folder.rotate(1, newest=2, best=None)
    folder.remove_leftovers()
    folder.discard_all()
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(others)


def test_a_folder_that_has_vanished_is_no_error(tmp_path, monkeypatch):
    make(tmp_path, "run-step2.ckpt", "run-step3.ckpt")
    folder = CheckpointFolder(tmp_path, "run")
    monkeypatch.setattr(folder, "steps", lambda: [1, 2, 3])  # as listed a moment ago
    folder.rotate(1, newest=3, best=None)
    assert [path.name for path in tmp_path.iterdir()] == ["run-step3.ckpt"]
