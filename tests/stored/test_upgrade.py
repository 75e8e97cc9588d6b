"""A run is not lost because a later release reads its file, labels its windows or describes its code otherwise.

Release 1.0.0 made the folder `begun-by-1.0.0` from the base model that it stored. Each run's `run_config.json` has its
flags. Release 1.1.0 made `begun-on-tensorflow-2.15` with the program there. The checkpoints are from step 3 of 6.
"""

import json
import os
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.harness import Job, forking, python

HERE = Path(__file__).parent


@pytest.fixture
def job(tmp_path):
    job = Job(shutil.copytree(HERE / "begun-by-1.0.0", tmp_path / "moved"))
    shutil.copytree(HERE / "release-1.0.0" / "base", job.prefix / "base")
    job.flags = {}
    return job


def settings_of(run):
    return f"checkpoints/{run}-step3.ckpt/run_config.json"


def steps_of(job, run):
    return json.loads((job.prefix / "exports" / run / "train_results.json").read_text())["steps"]


def as_advised(refusal):
    """Returns the flag with which the refusal says to go on."""
    refusal.refused("Release 1.0.0 began it, and may have read the same files differently")
    return {"resume_from_checkpoint": re.search(r"add --resume_from_checkpoint (\S+)", refusal.stderr)[1]}


def test_a_run_whose_data_reads_the_same_resumes_unasked(job):
    assert "Resuming from step 3" in job.run(config=settings_of("several")).succeeded().stderr
    assert steps_of(job, "several") == 6


@pytest.mark.parametrize("run", ["case", "marker"])
def test_a_run_whose_data_reads_differently_resumes_as_its_refusal_advises(job, run):
    shutil.rmtree(job.prefix / "exports")
    stderr = job.run(config=settings_of(run), **as_advised(job.run(config=settings_of(run)))).succeeded().stderr
    assert "Resuming from step 3" in stderr
    assert "its input now reads differently" in stderr
    assert steps_of(job, run) == 6
    assert "reads differently" not in job.run(config=settings_of(run)).succeeded().stderr


def test_a_finished_run_is_recalled_as_advised_even_with_no_checkpoint(job):
    shutil.rmtree(job.prefix / "checkpoints")
    settings = "exports/case/run_config.json"
    outcome = job.run(config=settings, **as_advised(job.run(config=settings)))
    assert outcome.json == json.loads((HERE / "begun-by-1.0.0/exports/case/eval_results.json").read_text())
    assert "These are its results from then" in outcome.stderr


def test_a_search_goes_on_as_advised(job):
    job.environment = forking()
    flags = json.loads((job.prefix / "study/best_config.json").read_text())
    del flags["weight_decay"]
    search = partial(job.run, "search", space="space.yaml", n_trials=2, output_dir="study", language="squad", **flags)
    advised = as_advised(search())
    search(resume_from_checkpoint="checkpoints").refused("only from its own folder")
    search(**advised, seed=7).refused("--seed was")
    outcome = search(**advised)
    assert len(outcome.succeeded().stdout.splitlines()) == 3
    assert "An earlier release began this search" in outcome.stderr
    search().succeeded()


def test_any_other_change_is_still_refused(job):
    for flags in ({}, {"resume_from_checkpoint": "checkpoints/case-step3.ckpt"}):
        outcome = job.run(config=settings_of("case"), learning_rate=0.5, **flags)
        outcome.refused("--learning_rate was 0.01")
        assert "began it" not in outcome.stderr
    (job.prefix / "other.csv").write_text("question,context,answer\nwho pays,members pay,members\n")
    job.run(config=settings_of("several"), train_file="other.csv").refused("the training data")


@pytest.fixture
def program(tmp_path):
    folder = shutil.copytree(HERE / "begun-on-tensorflow-2.15", tmp_path / "moved")
    shutil.copytree(HERE / "release-1.1.0" / "base", folder / "base")
    shutil.copy(HERE / "release-1.1.0" / "questions.csv", folder)
    with (folder / "program.py").open("a") as file:
        file.write("trainer().train()\n")
    return folder


def test_a_run_from_tensorflow_2_15_resumes_with_its_keras_optimizer_and_a_schedule_that_reads_numpy(program):
    outcome = python("program.py", cwd=program, env=os.environ | forking()).succeeded()
    assert "Resuming from step 3" in outcome.stderr
    now, then = load_file(program / "export/model.safetensors"), load_file(program / "final.safetensors")
    assert max(np.abs(now[name] - then[name]).max() for name in then) < 1e-4
