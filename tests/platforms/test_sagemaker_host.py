"""The image's entry point, as SageMaker starts it."""

import json
import os
import re
import shutil
import signal
import time

import psutil
import pytest

from squad_job.config.groups import GENERATION_TAGS, SPAN_SET_TAGS
from squad_job.model.files.manifest import damage_in
from squad_job.platforms.sagemaker import METRIC_DEFINITIONS
from squad_job.platforms.sagemaker_host import hyperparameter_args
from tests import tiny
from tests.harness import python, wait_until
from tests.model import hub
from tests.platforms.network import NAMES
from tests.platforms.sync_agent import SyncAgent

RUN = {"train_file": "train.json", "validation_file": "dev.json", "max_seq_length": 96, "doc_stride": 32}
AWKWARD = "a 'b' \"c\" $HOME $(id)\n-d"


def configure(ml, name, names, **hyperparameters):
    (ml / "input/config").mkdir(parents=True, exist_ok=True)
    resources = {"current_host": name, "hosts": names, "network_interface_name": "eth0"}
    (ml / "input/config/resourceconfig.json").write_text(json.dumps(resources))
    encoded = {name: json.dumps(value) for name, value in hyperparameters.items()}
    (ml / "input/config/hyperparameters.json").write_text(json.dumps(encoded))


def fill_channel(folder):
    folder.mkdir(parents=True)
    for path in (tiny.TRAIN, tiny.DEV):
        shutil.copy(path, folder)
    return folder


def test_hyperparameters_are_read_in_every_form_that_sagemaker_gives():
    given = {"dataset": '"squadv2"', "run_name": "1e3", "eager": "True", "train_file": '["a", "-b"]', "seed": "null"}
    given |= {"dropout": "", "sagemaker_region": '"x"', "model_dir": "s3://x", "_tuning_objective_metric": "eval_f1"}
    words = ["--dataset=squadv2", "--run_name=1e3", "--eager=True", "--train_file=a", "--train_file=-b"]
    assert hyperparameter_args(given) == words


@pytest.mark.parametrize(
    ("hyperparameters", "phrase"),
    [
        ({"learning_rat": 1}, "Did you mean --learning_rate"),
        ({"restart": True}, "--restart"),
        ({"do_eval": True}, "use the evaluate command"),
    ],
)
def test_a_bad_hyperparameter_is_the_failure_reason(tmp_path, hyperparameters, phrase):
    configure(tmp_path, "algo-2", NAMES, **hyperparameters)
    environment = os.environ | {"SAGEMAKER_BASE_DIR": str(tmp_path), "TMPDIR": str(tmp_path)}
    python("-m", "squad_job.platforms", "train", env=environment).refused(phrase)
    assert phrase in (tmp_path / "output/failure").read_text()


def test_one_host_puts_everything_in_sagemakers_folders(tmp_path, tiny_model, monkeypatch):
    fill_channel(tmp_path / "input/data/training")
    configure(tmp_path, "algo-1", ["algo-1"], **RUN, model=hub.NAME, total_steps=2, eager=True, run_name=AWKWARD)
    home, scratch = tmp_path / "home", tmp_path / "tmp"
    scratch.mkdir()
    variables = {name: value for name, value in os.environ.items() if not re.match("HF_(HOME|HUB_CACHE)|XDG_", name)}
    variables |= {"SAGEMAKER_BASE_DIR": str(tmp_path), "HOME": str(home), "TMPDIR": str(scratch)}
    agent = SyncAgent(tmp_path / "checkpoints", tmp_path / "bucket", deletes=True)
    with hub.serving(tiny_model, tmp_path / "unused", monkeypatch) as server, agent.uploading(0.2):
        outcome = python("-m", "squad_job.platforms", "train", env=variables | {"HF_ENDPOINT": server.url})
    agent.lose_the_instance()

    assert list(scratch.rglob("model.safetensors"))
    assert not (home / ".cache").exists()
    assert outcome.json == json.loads((tmp_path / "output/data/eval_results.json").read_text())
    assert (tmp_path / "model/model.safetensors").exists()
    assert not damage_in(tmp_path / f"bucket/{AWKWARD}-step2.ckpt")
    assert not (tmp_path / "output/failure").exists()
    assert "Training:" not in outcome.stderr
    logged = json.loads((tmp_path / "output/tensorboard/metrics.jsonl").read_text())
    defined = [each for each in METRIC_DEFINITIONS if each["Name"] not in GENERATION_TAGS + SPAN_SET_TAGS]
    scraped = {each["Name"]: float(re.search(each["Regex"], outcome.stderr)[1]) for each in defined}
    assert scraped == pytest.approx({name: logged[name] for name in scraped}, rel=1e-4)


def start_job(machines, **hyperparameters):
    for machine in machines:
        configure(machine.ml, machine.name, NAMES, **hyperparameters)
    # The worker comes up first, and only the leader has the variable.
    worker = machines[1].enter_image("train")
    return [machines[0].enter_image("train", FI_PROVIDER=AWKWARD), worker]


@pytest.mark.slow
def test_two_hosts_with_no_internet_train_stop_and_resume_bit_for_bit(machines, tmp_path):
    flags = RUN | {"model": "google/bert_uncased_L-2_H-128_A-2", "total_steps": 40, "logging_steps": 2}
    channel = fill_channel(tmp_path / "channel")
    words = [f"--{name}={value}" for name, value in flags.items()]
    python("-m", "squad_job", "prepare", "--fsx_prefix", ".", *words, cwd=channel).succeeded()
    for machine in machines:
        shutil.copytree(channel, machine.ml / "input/data/training")
    leader = machines[0].ml

    calm = [host.wait().succeeded() for host in start_job(machines, **flags)]
    assert "Tokenizing" not in calm[0].stderr
    assert json.loads((leader / "model/train_results.json").read_text())["ranks"] == 2
    assert not list((machines[1].ml / "model").iterdir())
    expected = (leader / "model/model.safetensors").read_bytes()
    for folder in ("model", "checkpoints"):
        shutil.rmtree(leader / folder)

    agent = SyncAgent(leader / "checkpoints", tmp_path / "bucket", deletes=True)
    hosts = start_job(machines, **flags)
    wait_until(lambda: "step=4 " in hosts[0].stderr)
    (remote_rank,) = psutil.Process(hosts[1].process.pid).children()
    assert remote_rank.environ()["FI_PROVIDER"] == AWKWARD
    began = time.monotonic()
    for host in hosts:
        host.process.terminate()
    with agent.uploading(25):  # for longer than the launcher lets one rank outlive the others
        assert [host.wait().codes for host in hosts] == [[143], [143]]
    assert time.monotonic() - began < 120
    assert not (leader / "output/failure").exists()

    # A new instance has only what was synced, with the sync's markers.
    shutil.rmtree(leader / "output")
    agent.lose_the_instance()
    (checkpoint,) = shutil.copytree(agent.bucket, leader / "checkpoints").iterdir()
    (checkpoint / "state.json.sagemaker-uploaded").touch()
    resumed = [host.wait().succeeded() for host in start_job(machines, **flags)]
    assert "Resuming from step" in resumed[0].stderr
    assert (leader / "model/model.safetensors").read_bytes() == expected


@pytest.mark.slow
def test_a_failure_reaches_both_hosts_and_a_worker_leaves_with_its_leader(machines, tiny_model):
    for machine in machines:
        fill_channel(machine.ml / "input/data/training")
    flags = RUN | {"model": str(tiny_model), "total_steps": 100_000}
    for bad, phrase in (({"seed": "x"}, "--seed is 'x'"), ({"train_file": "missing.json"}, "Cannot read missing.json")):
        assert [host.wait().codes for host in start_job(machines, **flags | bad)] == [[2], [2]]
        assert all(phrase in (machine.ml / "output/failure").read_text() for machine in machines)

    leader, worker = start_job(machines, **flags)
    wait_until(lambda: "step=10 " in leader.stderr)
    leader.process.send_signal(signal.SIGKILL)
    assert worker.wait(150).codes == [1]  # No agent runs here, so the ranks wait 90 s for the upload.
    assert "algo-1, has gone" in (machines[1].ml / "output/failure").read_text()
    assert list((machines[0].ml / "checkpoints").glob("*.ckpt")), "the ranks saved before they left"
