"""The generated script under a real Slurm of one node, in a network namespace of its own."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.harness import wait_until
from tests.platforms.network import require
from tests.platforms.test_launchers import require_mpi
from tests.platforms.test_sagemaker_host import AWKWARD

pytestmark = pytest.mark.slow
CONFIG = """\
ClusterName=test
SlurmctldHost=algo-1
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
SchedulerParameters=sched_interval=2
MailProg=/bin/true
NodeName=algo-1 CPUs=2 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm(machines):
    require("slurmctld", "slurmd", "munged", "sbatch")
    folder, node = Path(tempfile.mkdtemp()), machines[0]  # A socket's path must be short.
    folder.chmod(0o755)
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    subprocess.run(["mungekey", "--create", f"--keyfile={folder}/munge.key"], check=True)
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
    variables = {"SLURM_CONF": str(folder / "slurm.conf")}
    daemons = [node.start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)]
    wait_until((folder / "munge.socket").exists)
    daemons += [node.start(name, "-D", **variables) for name in ("slurmctld", "slurmd")]

    def run(*command):
        return node.start(*command, **variables).wait()

    def node_is_up():
        assert all(daemon.process.poll() is None for daemon in daemons), [daemon.stderr for daemon in daemons]
        return "idle" in run("sinfo").stdout

    wait_until(node_is_up)
    yield run
    run("scancel", "--full", "--signal=KILL", f"--user={os.geteuid()}")
    for daemon in reversed(daemons):
        daemon.process.terminate()
        daemon.wait()
    shutil.rmtree(folder)


def has_ended(slurm, job_id):
    time.sleep(0.5)  # Each look starts a process.
    return not slurm("squeue", "--noheader", f"--jobs={job_id}").stdout


def test_the_script_saves_at_the_notice_and_resumes_from_the_queue(slurm, machines, job):
    require_mpi()

    def submit(**flags):
        words = ["submit", "slurm", "--gpus_per_node", 0, "--ranks_per_node", 2, *job.words(**flags)]
        job_id = slurm(sys.executable, "-m", "squad_job", *words).json["job_id"]
        log = machines[0].ml / f"slurm-{job_id}.out"
        wait_until(lambda: (log.exists() and "step=3 " in log.read_text()) or has_ended(slurm, job_id))
        return job_id, log

    job_id, log = submit(total_steps=400, run_name=AWKWARD)
    slurm("scancel", "--batch", "--signal=TERM", job_id)  # as --signal=B:TERM does
    wait_until(lambda: has_ended(slurm, job_id))
    facts = slurm("scontrol", "show", "job", job_id).stdout
    assert "JobState=COMPLETED" in facts, log.read_text()
    assert "Restarts=1" in facts
    assert all(phrase in log.read_text() for phrase in ("ranks 2 x", "Stopped and saved", "Resuming from step"))
    assert (job.output.with_name(AWKWARD) / "model.safetensors").exists()

    job_id, log = submit(total_steps=100_000)
    slurm("scancel", job_id)
    wait_until(lambda: has_ended(slurm, job_id))
    assert "JobState=CANCELLED" in slurm("scontrol", "show", "job", job_id).stdout


@pytest.mark.parametrize(
    ("words", "state", "phrase"),
    [
        ([], "COMPLETED", '"total": 48'),
        # The node cannot open this file, so it starts no rank. srun 22.05 then exits 0.
        (["--env", "SLURM_STDERRMODE=/no/such/folder/%t"], "FAILED", "launch failed"),
    ],
)
def test_a_job_completes_only_if_its_ranks_were_launched(slurm, machines, job, words, state, phrase):
    words = ["submit", "slurm", "--gpus_per_node", 0, "--mpi", "none", *words, *job.words()]
    job_id = slurm(sys.executable, "-m", "squad_job", *words).json["job_id"]
    wait_until(lambda: has_ended(slurm, job_id))
    log = (machines[0].ml / f"slurm-{job_id}.out").read_text()
    assert f"JobState={state}" in slurm("scontrol", "show", "job", job_id).stdout, log
    assert phrase in log
