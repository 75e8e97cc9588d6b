import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement

from squad_job import cli
from tests import tiny
from tests.harness import ROOT, forking, horovodrun, python

EAGER = True


def without(tmp_path, module, body):
    """An environment in which importing `module` runs `body` instead."""
    (tmp_path / module).mkdir()
    (tmp_path / module / "__init__.py").write_text(body)
    return os.environ | {"PYTHONPATH": str(tmp_path)}


def test_help_and_score_need_no_tensorflow(tmp_path):
    environment = without(tmp_path, "tensorflow", "raise SystemExit('imported')")
    assert "--per_gpu_batch_size" in python("-m", "squad_job", "--help", env=environment).succeeded().stdout
    (tmp_path / "p.json").write_text('{"demo-dev-001": "x"}')
    assert python("-m", "squad_job", "score", tiny.DEV, tmp_path / "p.json", env=environment).json["total"] == 48


def test_the_first_screen_of_help_has_an_example_and_every_command():
    screen = python("-m", "squad_job", "--help").succeeded().stdout.splitlines()[:24]
    assert max(map(len, screen)) <= 80
    assert any("--train_file my.csv" in line for line in screen)
    assert {line.split()[0] for line in screen if line} >= set(cli._COMMANDS)


def test_help_is_quick_because_it_imports_no_large_library():
    imported = python("-X", "importtime", "-m", "squad_job", "--help").succeeded().stderr.split()
    assert "squad_job.cli" in imported
    assert not {"numpy", "tensorflow", "transformers", "huggingface_hub"} & set(imported)


def test_help_for_scoring_leaves_out_the_flags_for_training():
    listed = python("-m", "squad_job", "evaluate", "--help").succeeded().stdout
    assert "--per_device_eval_batch_size" in listed
    assert "--learning_rate" not in listed


def test_do_eval_alone_does_not_start_a_training_run():
    python("-m", "squad_job", "--do_eval").refused("evaluate command", "--do_train")


@pytest.mark.parametrize("record", ['{"format_version": "1"}', '{"format_version": 1, "settings": null}', "[]"])
def test_a_foreign_record_beside_a_model_is_named(job, tiny_model, tmp_path, record):
    (shutil.copytree(tiny_model, tmp_path / "model") / "squad_job.json").write_text(record)
    job.run("evaluate", model=tmp_path / "model").refused("squad_job.json", "Move it away")


def test_an_unknown_command_suggests_the_nearest():
    python("-m", "squad_job", "evalute").refused("Did you mean evaluate")


def test_ranks_without_horovod_refuse_to_train_alone(tmp_path):
    environment = without(tmp_path, "horovod", "raise ImportError('gone')") | {"SLURM_STEP_NUM_TASKS": "4"}
    python("-m", "squad_job", env=environment, cwd=tmp_path).refused(
        "4 ranks would each train alone", "install_horovod.sh"
    )


def test_ranks_that_horovod_cannot_see_refuse_to_train_alone(job):
    job.run(environment={"SLURM_STEP_NUM_TASKS": "4"}).refused("started 4 ranks, but Horovod sees 1")


def test_doctor_passes_a_sound_install():
    as_users_have_it = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    outcome = python("-m", "squad_job", "doctor", env=as_users_have_it).succeeded()
    assert "an allreduce over 1 rank on the CPU is right" in outcome.stdout
    assert outcome.stderr == ""


def test_doctor_explains_a_broken_install(tmp_path):
    outcome = python("-m", "squad_job", "doctor", env=without(tmp_path, "tensorflow", "raise ImportError('no numpy')"))
    outcome.refused("tensorflow", code=1)
    assert "does not import (no numpy)" in outcome.stdout
    assert "pip install --force-reinstall 'tensorflow==2." in outcome.stdout
    [allowed] = {Requirement(each).specifier for each in re.findall("'(numpy.*?)'", outcome.stdout)}
    assert version("numpy") in allowed
    assert "2.6.0" not in allowed


def test_horovod_is_not_built_against_a_tensorflow_that_does_not_import(tmp_path):
    broken = without(tmp_path, "tensorflow", "raise ImportError('no numpy')") | {"SQUAD_JOB_WHEELS": str(tmp_path)}
    command = ["bash", ROOT / "squad_job/install_horovod.sh", sys.executable]
    outcome = subprocess.run(command, env=broken, capture_output=True, text=True)
    assert outcome.returncode == 1
    [line] = outcome.stderr.splitlines()
    assert "does not import (ImportError: no numpy)" in line
    assert line.endswith("-m squad_job doctor")


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ({"learning_rat": 1}, ["Did you mean --learning_rate"]),
        ({"train_file": "missing.json"}, ["missing.json", "Check the path"]),
        ({"model": "./no/such/model"}, ["Cannot find the model './no/such/model'"]),
        ({"max_seq_length": 512}, ["512", f"{tiny.POSITIONS} or less"]),
        ({"doc_stride": 90}, ["--doc_stride 90", "leaves no room"]),
        ({"warmup_steps": 9}, ["--warmup_steps is 9", "only 8 steps"]),
        ({"output_dir": tiny.DEV / "out"}, ["Cannot write to", "--output_dir"]),
        ({"cache_dir": "/proc/cache"}, ["Cannot write to /proc/cache", "--cache_dir"]),
    ],
)
def test_bad_input_gets_one_message_and_exit_2_on_all_ranks(job, flags, phrases):
    job.run(ranks=2, **flags).refused(*phrases)
    assert job.saved_steps() == []
    assert not job.logs.exists()


def test_a_truncated_file_is_named(job, tmp_path):
    (tmp_path / "cut.json").write_bytes(tiny.TRAIN.read_bytes()[:5000])
    job.run(train_file=tmp_path / "cut.json").refused("cut.json", "cut short")


def test_an_unsupported_model_is_named(job, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    job.run(model=tmp_path).refused('"mamba"', "Choose an encoder")


@pytest.mark.slow
def test_a_pickled_model_gets_a_command_that_converts_it(job, tmp_path):
    pickled = tiny.save_model(tmp_path / "my model", "bert", layers=1, safe_serialization=False)
    command = shlex.split(job.run(model=pickled).refused("pytorch_model.bin").splitlines()[1])
    python(*command[1:], cwd=tmp_path, env=os.environ | {"USE_TF": "0", "USE_TORCH": "1"}).succeeded()
    assert job.run("evaluate", model=tmp_path / "converted-model").json["total"] == 48


def test_horovodrun_trains_with_a_bar_and_no_library_noise(job):
    as_users_have_it = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    words = job.words(disable_tqdm=None, eager=None, total_steps=2)
    # Only horovodrun is a fork. With -s in front, each rank is a new Python, whose imports could be noisy.
    outcome = horovodrun(2, "-s", "-m", "squad_job", *words, env=as_users_have_it | forking())
    assert all(re.fullmatch(r"\[0\]<stderr>:\S.*", line) for line in outcome.stderr.splitlines()), outcome.stderr
    assert outcome.json == job.result("eval_results.json")
    assert job.result("train_results.json")["ranks"] == 2
    assert all(f"{label}=" in outcome.stderr for label in ("Loss", "Acc", "EM", "F1"))
    assert "[1]<std" not in outcome.stderr + outcome.stdout
    said = [line.lower() for line in outcome.stderr.splitlines() if "never answering" not in line]
    assert [line for line in said if any(noise in line for noise in ("tensorflow", "keras", "warning"))] == []


def test_the_script_is_installed():
    assert "commands" in python(f"{sys.prefix}/bin/squad-job", "--help").succeeded().stdout


def test_the_demo_sample_holds_passages_out_and_says_who_labelled_it():
    train, dev = (json.loads(path.read_text()) for path in (tiny.TRAIN, tiny.DEV))
    contexts = [{p["context"] for article in file["data"] for p in article["paragraphs"]} for file in (train, dev)]
    assert not contexts[0] & contexts[1]
    assert all("model-labelled" in file["description"] for file in (train, dev))
