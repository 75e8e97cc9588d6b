"""How a job decides on the fused kernels, and runs with them, on a CPU that passes for a GPU."""

import errno
import os
from functools import partial
from unittest.mock import Mock

import pytest
import tensorflow as tf

from squad_job import InputError
from tests import tiny
from tests.harness import assert_same_tensors
from tests.simulated_gpu.probes import print_launches

VARIABLE = "SQUAD_JOB_GPU_KERNELS"
WARNING = "The fused kernels failed their check on this GPU, so the job runs unfused"


def pass_for_a_gpu(*mistake):
    """The check's own process would find no GPU, so the job makes the check itself."""
    from squad_job.model.kernels.gpu.fused import verdicts
    from tests.fused.interpreter import Interpreter

    Interpreter(*mistake).stand_in()
    verdicts.devices.compute_capability = lambda: (9, 0)
    verdicts._check_in_subprocess = lambda *_: ([], 1)


def trace_without_compiling():
    """XLA cannot call the interpreter."""
    import tensorflow as tf

    from squad_job.model.kernels import compiling, execution

    compiling.jit = execution.jit = lambda function, name: tf.function(compiling.named(function, name), autograph=False)


def test_a_wrong_kernel_is_caught_before_any_step_and_the_run_is_the_unfused_one(new_job):
    unfused, job = (new_job(batching="packed", total_steps=2, max_eval_samples=1) for _ in range(2))
    unfused.run(prepare=[trace_without_compiling]).succeeded()
    prepare = [partial(pass_for_a_gpu, "sums * shrink +", "sums +"), trace_without_compiling]
    said = job.run(prepare=prepare).succeeded().stderr
    assert said.index(f"{WARNING}, which is slower: attention without dropout has an error") < said.index("step=1")
    assert_same_tensors(job.output / "model.safetensors", unfused.output / "model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("bert", {"lora_rank": 2, "gradient_checkpointing": True}),
        ("albert", {}),
        ("modernbert", {}),
        ("mistral", {"doc_stride": None, "max_seq_length": 256, "max_new_tokens": 4, "num_beams": 2}),
    ],
    ids=str,
)
def test_a_fused_run_is_the_flat_one(new_job, tmp_path, kind, flags):
    if kind == "mistral":
        model = tiny.save_generator(tmp_path, kind, sliding_window=20)
    else:
        model = tiny.save_model(tmp_path, kind, layers=2)
    flags = flags | {"model": model, "total_steps": 3, "dropout": 0.1, "max_eval_samples": 3}
    flags |= {"batch_size": 2, "per_device_eval_batch_size": 2}  # The interpreter is slow.
    flat, fused = (new_job(**flags).with_berts_folders() for _ in range(2))
    flat.run().succeeded()
    prepare, unchecked = [pass_for_a_gpu, trace_without_compiling, print_launches], {VARIABLE: "unchecked"}
    assert "launch attend" in fused.run(batching="packed", prepare=prepare, environment=unchecked).succeeded().stdout
    for tag in ("train_loss", "grad_norm", "val_loss"):
        assert fused.series(tag) == pytest.approx(flat.series(tag), rel=1e-4)
    assert fused.result("eval_predictions.json") == flat.result("eval_predictions.json")


@pytest.fixture
def may_fuse(monkeypatch, tmp_path):
    """Returns a function that decides anew on a GPU whose check does what it is given, and counts the checks."""
    from squad_job.model.kernels.gpu.fused import verdicts

    def decide(outcome, capability=(9, 0), cache_dir=tmp_path):
        monkeypatch.setattr(verdicts, "find_fault", check := Mock(side_effect=[outcome]))
        monkeypatch.setattr(verdicts.devices, "compute_capability", lambda: capability)
        return verdicts.may_fuse.__wrapped__(verdicts.LayerSizes(8, 1, 1, 8), "bf16", cache_dir), check.call_count

    monkeypatch.setattr(verdicts, "_check_in_subprocess", lambda *_: ([], 1))
    return decide


def test_a_verdict_is_remembered_for_each_kind_of_gpu(may_fuse):
    assert [may_fuse(None), may_fuse("wrong")] == [(True, 1), (True, 0)]
    assert [may_fuse("wrong", (8, 0)), may_fuse(None, (8, 0))] == [(False, 1), (False, 0)]
    assert may_fuse(None, (7, 5)) == (False, 0)


def test_a_lack_of_memory_is_not_remembered(may_fuse):
    assert [may_fuse(tf.errors.ResourceExhaustedError(None, None, "full")), may_fuse(None)] == [(False, 1), (True, 1)]


def test_a_cache_that_is_missing_or_full_only_means_checking_again(may_fuse, tmp_path, monkeypatch):
    assert may_fuse(None, cache_dir=tmp_path / "missing") == (True, 1)
    assert not (tmp_path / "missing").exists()
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    assert [may_fuse(None), may_fuse(None)] == [(True, 1)] * 2


def test_another_choice_of_kernels_is_refused(may_fuse, monkeypatch):
    monkeypatch.setenv(VARIABLE, "off")
    with pytest.raises(InputError, match="unfused or unchecked"):
        may_fuse(None)
