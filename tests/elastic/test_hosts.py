"""Elastic runs across network namespaces, as the MPI Operator's pods run them, and from Python."""

import subprocess
import textwrap

import psutil
import pytest

from tests.elastic.fleet import Fleet
from tests.elastic.test_elastic import assert_same_run, changes
from tests.harness import wait_until
from tests.platforms.network import new_machines, require
from tests.tracking.test_remote import mlflow, mlflow_run, mlflow_server  # noqa: F401

EAGER = True
pytestmark = pytest.mark.slow


@pytest.fixture
def machines(tmp_path):
    yield from new_machines(tmp_path, count=4)


def ranks_on(worker):
    found = psutil.Process(worker.process.pid).children(recursive=True)
    return [process for process in found if process.cmdline()[1:3] == ["-m", "squad_job"]]


def test_from_2_hosts_to_3_to_1_with_rank_0_killed_and_a_cable_pulled(machines, twins, tmp_path):
    require("sshd", "ssh")
    calm, fleet = twins(0, total_steps=150)
    head, *hosts = machines
    (keys := tmp_path / "keys").mkdir()
    subprocess.run(["ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", keys / "id_rsa"], check=True)
    (keys / "id_rsa.pub").rename(keys / "authorized_keys")
    variables = {"SSH_KEYS": str(keys), "HF_TOKEN": "hf_dummy", "FORWARD": "CUDA_VISIBLE_DEVICES"}
    workers = {host.name: host.enter_image("worker", TF_ENABLE_ONEDNN_OPTS="0", **variables) for host in hosts}
    options = "-F none -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR"
    (keys / "ssh").write_text(f'#!/bin/sh\nexec /usr/bin/ssh {options} "$@"')
    (keys / "ssh").chmod(0o755)
    flags = ["--min-np", 1, "--max-np", 3, "--host-discovery-script", fleet.script, "--network-interface", "eth0"]
    flags += ["--ssh-port", 2222, "--ssh-identity-file", keys / "id_rsa", "--gloo-timeout-seconds", 30]

    def after_two_more_steps(phrase):
        wait_until(lambda: launcher.stderr.partition(phrase)[2].count("step=") >= 2 or launcher.process.poll())
        assert launcher.process.poll() is None, launcher.stderr

    fleet.offer([host.name for host in hosts[:2]])
    launcher = head.enter_image("elastic", *flags, "--", *fleet.job.words(), PATH=f"{keys}:/usr/bin:/usr/sbin:/bin")
    try:
        after_two_more_steps("Run run:")
        fleet.offer([host.name for host in hosts])
        after_two_more_steps(f"{hosts[2].name}[0] joined")
        ranks = {name: rank for name, worker in workers.items() for rank in ranks_on(worker)}
        assert [rank.environ()["HF_TOKEN"] for rank in ranks.values()] == ["hf_dummy"] * 3
        assert not any("hf_dummy" in " ".join(each.cmdline()) for each in psutil.Process().children(recursive=True))
        first = next(name for name, rank in ranks.items() if rank.environ()["HOROVOD_RANK"] == "0")
        ranks[first].kill()
        after_two_more_steps(f"{first}[0] left")
        (successor,) = (host for host in hosts[:2] if host.name != first)
        successor.pull_cable()
        after_two_more_steps(f"{successor.name}[0] left, and {hosts[2].name}[0] is now rank 0")
        launcher.wait().succeeded()
    finally:
        for worker in workers.values():
            for rank in ranks_on(worker):
                rank.kill()
            worker.process.terminate()
            worker.wait()
    assert_same_run(fleet.job, calm)
    assert changes(fleet.job) == [3, 2, 1, 1]


def test_the_successor_of_rank_0_continues_the_trackers_run(new_job, mlflow):  # noqa: F811
    fleet = Fleet(new_job(report_to="mlflow"), 2)
    fleet.run(fleet.kill_at(6, 0), environment={"MLFLOW_EXPERIMENT_NAME": "elastic"}).succeeded()
    run = mlflow_run(mlflow, "elastic")
    assert run.info.status == "FINISHED"
    logged = sorted((each.step, each.value) for each in mlflow.get_metric_history(run.info.run_id, "train_loss"))
    assert logged == list(fleet.job.series("train_loss").items())


def test_a_program_with_a_callback_is_elastic_too(twins):
    calm, fleet = twins(2)
    program = """
        import pickle, sys
        from squad_job import Callback, Trainer
        from squad_job.config.flags import Parser
        from squad_job.config.given import make_config

        class Counting(Callback):
            steps = []
            def on_step_end(self, run): self.steps = [*self.steps, run.step]
            def on_evaluate(self, run, metrics): print("size", trainer._world.cluster.size)
            def state_dict(self): return self.steps
            def load_state_dict(self, state): self.steps = state

        for fault in pickle.load(open(sys.argv[1], "rb")):
            fault()
        (parser := Parser("")).add_settings()
        trainer = Trainer(make_config(parser.parse(sys.argv[2:])), callbacks=[counting := Counting()])
        trainer.evaluate()
        print("agree", trainer.train() == trainer.evaluate(), counting.steps)
    """
    outcome = fleet.run(fleet.offer_at(2, 3), fleet.kill_at(6, 0), program=["-c", textwrap.dedent(program)]).succeeded()
    assert outcome.stdout.count(f"agree True {list(range(1, 13))}") == 2
    assert outcome.stdout.count("size 2") == 2, "a callback's save_model or evaluate involves all ranks"
    assert_same_run(fleet.job, calm)
