import json
import os
import pickle
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.elastic.fleet import HOROVODRUN
from tests.harness import COMPILED, ROOT, Job
from tests.platforms.network import Running
from tests.simulated_gpu import RUN, probes
from tests.simulated_gpu.trace import Trace

STEPS = 40
# No kernel computes anything here, so optimising its code would be wasted.
UNOPTIMISED = {"XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations=true"}


def programs_in(folder):
    """Returns the variable with which XLA keeps its compiled programs there."""
    folder.mkdir(parents=True, exist_ok=True)
    return {"TF_XLA_FLAGS": f"--tf_xla_persistent_cache_directory={folder} --tf_xla_persistent_cache_device_types=GPU"}


class GpuJob(Job):
    """A job whose ranks each have a simulated GPU, and which leaves the device to choose its precision."""

    runner = (RUN,)

    def __init__(self, prefix, **flags):
        super().__init__(prefix, tuned=True, **{"precision": None, "max_eval_samples": 4} | flags)
        (prefix / "traces").mkdir()
        self.environment = {"SIMULATED_GPU_TRACES": str(prefix / "traces"), "TF_GPU_ALLOCATOR": "cuda_malloc_async"}

    def start(self, command="train", *, ranks=1, environment=None, prepare=(), log="log", **flags):
        (faults := self.prefix / f"{log}.faults").write_bytes(pickle.dumps(prepare))
        launcher = [HOROVODRUN, "--gloo", "-np", ranks] if ranks > 1 else []
        words = [sys.executable, "-m", "tests.elastic.rank", faults, command, *self.words(**flags)]
        variables = {"PYTHONPATH": str(ROOT), "SIMULATED_GPUS": str(ranks)} | self.environment | (environment or {})
        return Running([RUN, *launcher, *words], self.prefix / log, cwd=self.prefix, env=os.environ | variables)

    def traces(self):
        return Trace.all_in(self.prefix / "traces")


@pytest.fixture(scope="session")
def new_job(tiny_model, tmp_path_factory):
    if not RUN.exists():
        pytest.skip("the simulated GPU is missing (`make test` builds it, on x86)")
    usual = {"model": tiny_model, "cache_dir": tmp_path_factory.mktemp("cache")}  # The jobs share compiled programs.
    return lambda **flags: GpuJob(tmp_path_factory.mktemp("job"), **usual | flags)


@pytest.fixture(scope="session")
def first_run(new_job):
    """Returns a job and its outcome: a new process with TensorFlow's default allocator, and nothing compiled yet."""
    job = new_job(total_steps=STEPS, logging_steps=0, cache_dir=None)
    environment = UNOPTIMISED | {"TF_GPU_ALLOCATOR": ""}
    return job, job.run(environment=environment, prepare=[probes.print_launches]).succeeded()


@pytest.fixture(scope="session")
def forked_job(new_job):
    """Works as `new_job`, but the jobs' processes are forks, and a program is kept until its graph changes."""
    cache = programs_in(COMPILED / f"simulated-gpu-{version('tensorflow')}")
    # With a device named, the server does not ask for the number of GPUs, which its forks would remember.
    command = [RUN, "env", "CUDA_VISIBLE_DEVICES=0", sys.executable, "-m", "tests.simulated_gpu.fork_server"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | UNOPTIMISED | cache, **pipes) as server:
        forking = json.loads(server.stdout.readline())

        def make(**flags):
            job = new_job(**flags)
            job.environment |= forking | UNOPTIMISED | cache
            return job

        yield make
