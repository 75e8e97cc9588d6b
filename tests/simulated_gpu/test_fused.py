"""The fused kernels, compiled by TensorFlow's own XLA for the simulated GPU."""

import os
import sys

import pytest

from squad_job.model.kernels.gpu.fused.variants import all_variants
from tests.harness import ROOT
from tests.platforms.network import Running
from tests.simulated_gpu import RUN, probes
from tests.simulated_gpu.trace import Trace

pytestmark = pytest.mark.slow
CHECKED = {"SQUAD_JOB_GPU_KERNELS": ""}
WARNING = "The fused kernels failed their check on this GPU, so the job runs unfused"


@pytest.mark.parametrize(("capability", "shared_kb"), [(90, 227), (80, 163), (86, 99)], ids=["H100", "A100", "A10"])
def test_every_variant_compiles_within_the_devices_shared_memory(new_job, tmp_path, capability, shared_kb):
    settings = {"CAPABILITY": capability, "SHARED_KB": shared_kb, "TRACES": tmp_path}
    environment = os.environ | {f"SIMULATED_GPU_{name}": str(value) for name, value in settings.items()}
    command = [RUN, sys.executable, "-c", f"import {probes.__name__} as probes; probes.launch_every_variant()"]
    launched = Running(command, tmp_path / "log", cwd=ROOT, env=environment).wait().succeeded().stdout
    assert set(launched.split()) == {variant.name for variant in all_variants()}
    (trace,) = Trace.all_in(tmp_path)
    print(most := max(int(event.detail) for event in trace.of("shared memory")))
    assert 48 << 10 < most <= shared_kb << 10


def test_kernels_that_compute_nothing_fail_the_check_once_and_the_job_trains_unfused(new_job):
    job = new_job(total_steps=2, cache_dir=None, restart=True)
    first, second = (job.run(environment=CHECKED, prepare=[probes.print_launches]).succeeded() for _ in range(2))
    assert [WARNING in each.stderr for each in (first, second)] == [True, True]
    assert ["Checking the fused kernels" in each.stderr for each in (first, second)] == [True, False]
    assert "launch " not in first.stdout, "The check has a process of its own."
    (verdict,) = job.prefix.glob("cache/checked/*.json")
    assert f"To check again, delete {verdict}" in second.stderr


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        ("fused.launch._STAGES = 40", "does not compile or run"),
        ("fused.check.find_fault = lambda *_: __import__('os').abort()", "the check crashed or hung"),
    ],
    ids=["too much shared memory", "a crash"],
)
def test_so_it_does_if_they_do_not_compile(new_job, tmp_path, spoil, said):
    (tmp_path / "sitecustomize.py").write_text(SPOILING.format(spoil))
    job = new_job(total_steps=2, cache_dir=None)
    outcome = job.run(environment=CHECKED | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}).succeeded()
    assert WARNING in outcome.stderr
    assert said in outcome.stderr


SPOILING = """
import sys
if "squad_job.model.kernels.gpu.fused.verdicts" in sys.orig_argv:
    import squad_job.model.kernels.gpu.fused.check
    from squad_job.model.kernels.gpu import fused
    {}
"""


def test_an_older_gpu_trains_unfused_with_no_check(new_job):
    job = new_job(total_steps=2)
    outcome = job.run(environment=CHECKED | {"SIMULATED_GPU_CAPABILITY": "75"}, prepare=[probes.print_launches])
    assert "with --batching packed in fp16" in outcome.succeeded().stderr
    assert "fused kernels" not in outcome.stderr
    assert "launch " not in outcome.stdout
