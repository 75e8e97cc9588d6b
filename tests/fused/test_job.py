"""The real command on a CPU that passes for a GPU, with the fused kernels in Triton's interpreter."""

import json
from functools import partial

import pytest

from tests import tiny
from tests.harness import assert_same_tensors

WARNING = "The fused kernels failed their check on this GPU, so the job runs unfused"


def pass_for_a_gpu(*mistake):
    """The check's own process would find no GPU, so the job makes the check itself."""
    from squad_job.model.kernels.gpu.fused import verdicts
    from tests.fused.interpreter import Interpreter

    Interpreter(*mistake).stand_in()
    verdicts.devices.compute_capability = lambda: (9, 0)
    verdicts._check_apart = lambda *_: ([], 1)


def trace_without_compiling():
    """XLA cannot call the interpreter."""
    import tensorflow as tf

    from squad_job.model.kernels import compiling, execution

    compiling.jit = execution.jit = lambda function, name: tf.function(compiling.named(function, name), autograph=False)


def test_a_wrong_kernel_is_caught_before_any_step_and_the_run_is_the_unfused_one(new_job):
    unfused, job = (new_job(batching="packed", total_steps=2, max_eval_samples=1) for _ in range(2))
    job.flags["cache_dir"] = unfused.prefix / "cache"  # It has the compiled programs.
    unfused.run().succeeded()
    said = job.run(prepare=[partial(pass_for_a_gpu, "sums * shrink +", "sums +")]).succeeded().stderr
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
    fused.run(batching="packed", prepare=[pass_for_a_gpu, trace_without_compiling]).succeeded()
    assert [json.loads(path.read_text()) for path in fused.prefix.glob("cache/checked/*")] == [{"fault": None}]
    for tag in ("train_loss", "grad_norm", "val_loss"):
        assert fused.series(tag) == pytest.approx(flat.series(tag), rel=1e-4)
    assert fused.result("eval_predictions.json") == flat.result("eval_predictions.json")


def test_another_choice_of_kernels_is_refused(job):
    job.run(batching="packed", environment={"SQUAD_JOB_GPU_KERNELS": "off"}).refused("unfused or unchecked")
