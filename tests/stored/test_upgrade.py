"""A run that release 1.0.0 began on a file that now reads, or is labelled, otherwise is not lost.

Release 1.0.0 made the folder `begun-by-1.0.0` from the base model that it stored. Each run's `run_config.json` has its
flags. The checkpoints are from step 3 of 6.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.harness import Job

HERE = Path(__file__).parent


@pytest.fixture
def job(tmp_path):
    job = Job(shutil.copytree(HERE / "begun-by-1.0.0", tmp_path / "moved"))
    shutil.copytree(HERE / "release-1.0.0" / "base", job.prefix / "base")
    job.flags = {}
    return job


def settings_of(run):
    return f"checkpoints/{run}-step3.ckpt/run_config.json"


@pytest.mark.parametrize(
    ("run", "phrases"),
    [
        ("case", ["read its input otherwise", "case.csv: ", "case"]),
        ("marker", ["read its input otherwise", "marker.json: ", "no answer"]),
        ("several", ["goes on with other labels", "1 windows that hold a further answer"]),
    ],
)
def test_it_resumes_with_a_warning_that_says_what_changed(job, run, phrases):
    shutil.rmtree(job.prefix / "exports")
    stderr = job.run(config=settings_of(run)).succeeded().stderr
    assert "Resuming from step 3" in stderr
    warning = stderr.split("Release 1.0.0 began this run")[1].split("Resuming")[0]
    assert all(phrase in warning for phrase in phrases), warning
    assert json.loads((job.prefix / "exports" / run / "train_results.json").read_text())["steps"] == 6
    assert "Release 1.0.0" not in job.run(config=settings_of(run)).succeeded().stderr


def test_a_finished_run_is_recalled_with_the_warning(job):
    outcome = job.run(config=settings_of("case"))
    assert outcome.json == json.loads((HERE / "begun-by-1.0.0/exports/case/eval_results.json").read_text())
    assert "These are its results from then" in outcome.stderr


def test_a_search_goes_on_with_the_warning(job):
    flags = json.loads((job.prefix / "study/best_config.json").read_text())
    del flags["weight_decay"]
    outcome = job.run("search", space="space.yaml", n_trials=2, output_dir="study", language="squad", **flags)
    assert len(outcome.succeeded().stdout.splitlines()) == 3
    assert "Release 1.0.0 began this search" in outcome.stderr
    assert "'CANNOTANSWER' now means no answer" in outcome.stderr


def test_any_other_change_is_still_refused(job):
    job.run(config=settings_of("case"), learning_rate=0.5).refused("--learning_rate was 0.01")
    (job.prefix / "other.csv").write_text("question,context,answer\nwho pays,members pay,members\n")
    job.run(config=settings_of("several"), train_file="other.csv").refused("the training data")
