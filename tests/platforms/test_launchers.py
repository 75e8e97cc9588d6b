"""Each way to start several ranks."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from squad_job.errors import InputError
from squad_job.platforms.launcher import read_hosts
from tests import faults
from tests.harness import ROOT, horovodrun, python, wait_until
from tests.platforms.network import Running, require
from tests.platforms.test_sagemaker_host import AWKWARD


def require_mpi():
    from horovod.common.util import mpi_built

    if not mpi_built():
        pytest.skip("Horovod was built without MPI (scripts/system_packages.sh build, then make setup again)")


def test_hosts_are_read_from_a_list_or_a_hostfile():
    assert read_hosts("a:8, me@b.c") == {"a": 8, "me@b.c": None}
    assert read_hosts("# GPUs\na slots=2\n\nb slots=1\n") == {"a": 2, "b": 1}
    for listing in ("-oProxyCommand=x", "a;b", "a:0", "a,a", " "):
        with pytest.raises(InputError):
            read_hosts(listing)


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [({"RANKS": "3", "CUDA_VISIBLE_DEVICES": "0,1"}, "2 GPUs for 3 ranks"), ({"RANKS": "two"}, "RANKS is 'two'")],
)
def test_the_launcher_refuses_ranks_that_it_cannot_start(variables, phrase):
    python("-m", "squad_job.platforms", env=os.environ | variables).refused(phrase)


@pytest.mark.parametrize("code", [0, 143])
def test_a_launcher_that_is_told_to_stop_ends_as_its_ranks_do(tmp_path, code):
    (tmp_path / "rank.py").write_text(
        "import os, signal, sys, time\n"
        f"signal.signal(signal.SIGTERM, lambda *_: sys.exit({code}))\n"
        "os.write(2, b'waiting')\n"
        "time.sleep(600)\n"
    )
    command = [sys.executable, "-m", "squad_job.platforms", "--module", "rank"]
    launcher = Running(command, tmp_path / "log", cwd=tmp_path, env=os.environ | {"RANKS": "2"})
    wait_until(lambda: launcher.stderr.count("waiting") == 2 or launcher.process.poll() is not None)
    launcher.process.terminate()
    assert launcher.wait().codes == [code], launcher.stderr


@pytest.mark.parametrize(
    ("variables", "phrase"), [({}, "2 ranks but 1 GPUs"), ({"CUDA_VISIBLE_DEVICES": "0"}, "share one GPU")]
)
def test_more_ranks_than_gpus_are_refused_under_any_launcher(job, variables, phrase):
    job.run(ranks=2, prepare=[faults.see_one_gpu(variables)]).refused(phrase)


@pytest.mark.slow
@pytest.mark.parametrize("controller", ["gloo", "mpi"])
def test_eight_ranks_train_the_same_model_as_one(new_job, controller):
    if controller == "mpi":
        require_mpi()
    one, eight = (new_job(dropout=0, total_steps=4, per_gpu_batch_size=size) for size in (8, 1))
    one.run().succeeded()
    outcome = horovodrun(8, "-m", "squad_job", *eight.words(), controller=controller)
    assert outcome.json["total"] == 48
    assert eight.result("train_results.json")["ranks"] == 8
    assert eight.series("train_loss") == pytest.approx(one.series("train_loss"), abs=1e-4)


@pytest.mark.slow
def test_the_operators_workers_run_the_ranks_and_save_when_one_is_evicted(machines, job, tmp_path):
    require("sshd", "ssh")
    keys = tmp_path / "keys"
    keys.mkdir()
    subprocess.run(["ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", keys / "id_rsa"], check=True)
    (keys / "id_rsa.pub").rename(keys / "authorized_keys")
    (tmp_path / "hostfile").write_text("algo-1 slots=1\nalgo-2 slots=1\n")
    ssh = f"ssh -F none -p 2222 -i {keys}/id_rsa"
    ssh += " -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR"
    variables = {"SSH": ssh, "PYTHON": sys.executable, "NCCL_DEBUG": AWKWARD, "HF_TOKEN": "hf_dummy", "PRIVATE": "1"}
    variables |= {"FORWARD": "CUDA_VISIBLE_DEVICES"}
    words = job.words(fsx_prefix="runs", run_name=AWKWARD, total_steps=400)

    workers = [machine.enter_image("worker", SSH_KEYS=str(keys)) for machine in machines]
    launcher = machines[0].enter_image("train", *words, HOSTFILE=str(tmp_path / "hostfile"), **variables)
    wait_until(lambda: "step=3 " in launcher.stderr or launcher.process.poll() is not None)
    remote = psutil.Process(workers[1].process.pid).children(recursive=True)
    (rank,) = (process for process in remote if process.cmdline()[1:3] == ["-m", "squad_job"])
    assert [rank.environ().get(name) for name in ("NCCL_DEBUG", "HF_TOKEN", "PRIVATE")] == [AWKWARD, "hf_dummy", None]
    assert not any("hf_dummy" in " ".join(process.cmdline()) for process in remote)

    workers[1].process.terminate()
    stopped = launcher.wait()
    assert stopped.codes == workers[1].wait().codes == [143], stopped.stderr
    assert "Stopped and saved" in stopped.stderr

    workers[1] = machines[1].enter_image("worker", SSH_KEYS=str(keys))
    resumed = machines[0].start(ROOT / "launch/hosts.sh", "algo-1,algo-2", *words, **variables).wait()
    assert "Resuming from step" in resumed.stderr
    assert resumed.json == json.loads(
        (machines[0].ml / "runs/models/bert-squad" / AWKWARD / "eval_results.json").read_text()
    )
    assert [path.name for path in (machines[1].ml / "runs").iterdir()] == ["cache"]
    for worker in workers:
        worker.process.terminate()
        worker.wait()
