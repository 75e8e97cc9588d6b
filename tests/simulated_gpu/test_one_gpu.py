"""The real command on one simulated GPU. It shows what the host does, and nothing about numbers."""

import re
from functools import partial

import pytest

from squad_job.model.kernels.gpu.fused import variants
from tests.simulated_gpu import probes
from tests.simulated_gpu.conftest import STEPS, programs_in


def test_a_gpu_trains_packed_batches_in_bf16(first_run):
    assert "with --batching packed in bf16" in first_run[1].stderr


def test_its_attention_and_norms_are_fused(first_run):
    launched = set(re.findall(r"^launch (\w+?)_bf16", first_run[1].stdout, re.M))
    assert launched == {*variants.ATTENTION_KERNELS, *variants.NORM_KERNELS}


def test_between_logs_a_step_is_one_copy_two_programs_and_one_read(first_run):
    (trace,) = first_run[0].traces()
    steps = trace.steps(10, 30, of=STEPS)
    # Copies run some steps ahead or behind, so a few fall on either side of the edges.
    assert steps.in_each("copy to device") == pytest.approx(1, abs=0.25)
    assert steps.in_each("copy to host") == pytest.approx(1, abs=0.25)
    assert (steps.in_each("graph"), steps.in_each("kernel", "fill", "copy on device")) == (2, 0)


def test_between_logs_nothing_waits_for_the_whole_device(first_run):
    (trace,) = first_run[0].traces()
    assert trace.of("synchronize")
    assert not trace.steps(10, 30, of=STEPS).of("synchronize")


def test_no_kernel_is_chosen_by_timing(first_run):
    (trace,) = first_run[0].traces()
    assert trace.of("graph")
    assert not trace.of("time a kernel")


def test_the_next_steps_are_queued_behind_one_that_hangs_and_the_hang_ends_the_job(forked_job, first_run):
    job = forked_job(total_steps=STEPS, logging_steps=0, stall_timeout=6)
    job.environment |= programs_in(*first_run[0].prefix.glob("cache/compiled/*"))  # Compiling would take too long.
    outcome = job.run(prepare=[probes.print_queued_updates, partial(probes.hang_at, 20)])
    outcome.refused("made no progress for 6 s (--stall_timeout)", "in requests", code=1)
    assert outcome.stdout.splitlines()[-3:] == [f"rank 0 queued {update}" for update in (20, 21, 22)]
