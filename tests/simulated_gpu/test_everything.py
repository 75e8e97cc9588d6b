"""Every architecture, task, method, precision and command runs on the simulated GPU, and does its work there."""

import json
import os
import shutil
import sys
import urllib.request

import pytest

from squad_job.model.model_types import GENERATIVE
from tests import faults, tiny
from tests.combinations import by_model_type
from tests.harness import ROOT, free_ports, wait_until
from tests.platforms.network import Running
from tests.simulated_gpu import probes

pytestmark = pytest.mark.slow
STEPS = 24
ASKING = {"question": "When does the ferry leave?", "context": "The ferry leaves at seven."}
VARIANTS = {
    "fp32": {"precision": "fp32"},
    "fp16": {"precision": "fp16"},
    "padded": {"batching": "padded"},
    "multi_span": {"multi_span": True},
    "checkpointing": {"gradient_checkpointing": True},
    "determinism": {"full_determinism": True},
    "lora": {"lora_rank": 2},
    "pissa": {"lora_rank": 2, "lora_init": "pissa"},
    "lora padded": {"lora_rank": 2, "batching": "padded"},
    "badam": {"badam_switch_steps": 100},
    "teacher": {"teacher": True},
    "layer-wise decay": {"layerwise_lr_decay": 0.8},
    "unanswerable copies": {"add_unanswerable": 1, "max_eval_samples": 12},
}
COMPILED, FUSED = by_model_type("XLA on a GPU"), by_model_type("Fused kernels")
UNCOMPILED = {"flat": {"batching": "flat"}, "skip_xla": {"skip_xla": True}}


@pytest.fixture
def job_of(new_job, tmp_path):
    def make(kind, **flags):
        if kind in GENERATIVE:
            flags |= {"model": tiny.save_generator(tmp_path, kind), "doc_stride": None, "max_new_tokens": 4}
            flags.setdefault("max_seq_length", None)  # A held-out prompt that exceeds it is not compiled.
        else:
            flags["model"] = tiny.save_model(tmp_path, kind, positions=flags.get("max_seq_length", 96) + 34)
        flags |= {"teacher": flags["model"]} if "teacher" in flags else {}
        return new_job(**{"total_steps": STEPS, "logging_steps": 0, "max_train_samples": 48} | flags)

    return make


def assert_steps_are_fed_by_one_copy(job):
    for trace in job.traces():
        assert trace.steps(5, 15, of=STEPS).in_each("copy to device") == pytest.approx(1, abs=0.5)
        assert not trace.of("time a kernel")


@pytest.mark.parametrize("kind", [kind for kind, is_compiled in COMPILED.items() if is_compiled])
def test_each_compiled_architecture_is_fused_if_the_manual_says_so(job_of, kind):
    outcome = (job := job_of(kind)).run(prepare=[probes.print_launches]).succeeded()
    assert_steps_are_fed_by_one_copy(job)
    assert ("launch " in outcome.stdout) == FUSED[kind]


@pytest.mark.parametrize("kind", [kind for kind, is_compiled in COMPILED.items() if not is_compiled])
def test_each_other_architecture_launches_its_kernels_one_by_one(job_of, kind):
    job = job_of(kind, total_steps=3)
    outcome = job.run(prepare=[probes.compute_integers_on_the_host, probes.print_launches]).succeeded()
    (trace,) = job.traces()
    assert len(trace.of("kernel")) > 3 * 100
    assert ("launch " in outcome.stdout) == FUSED[kind]


@pytest.mark.parametrize(
    ("kind", "name"),
    [*(("bert", name) for name in VARIANTS), *(("llama", name) for name in ("fp16", "pissa", "badam", "determinism"))],
)
def test_each_task_method_and_precision(job_of, kind, name):
    (job := job_of(kind, **VARIANTS[name])).run().succeeded()
    assert_steps_are_fed_by_one_copy(job)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        pytest.param("mobilebert", {}, id="mobilebert"),
        pytest.param("bert", {"folds": 2, "validation_file": None, "max_eval_samples": None}, id="folds"),
        *(
            pytest.param(kind, each, id=f"{kind} {name}")
            for kind in ("bert", "llama")
            for name, each in UNCOMPILED.items()
        ),
        pytest.param("bert", {"eager": True}, id="bert eager"),
        pytest.param("modernbert", {"max_seq_length": 640}, id="long windows"),
        pytest.param("llama", {"num_beams": 2}, id="beams"),
        pytest.param("llama", {"max_seq_length": 96}, id="long prompts"),
        pytest.param("t5", {"full_determinism": True}, id="t5 determinism"),
    ],
)
def test_each_other_path(job_of, kind, flags):
    (job := job_of(kind, **flags, total_steps=3)).run(prepare=[probes.compute_integers_on_the_host]).succeeded()
    (trace,) = job.traces()
    assert trace.of("kernel", "graph")


@pytest.mark.parametrize(
    "flags",
    [{"fp16_allreduce": True}, {"gradient_accumulation_steps": 2}, {"global_batch_size": 1}, VARIANTS["pissa"]],
    ids=lambda flags: next(iter(flags)),
)
def test_each_way_to_share_an_update(job_of, flags):
    (job := job_of("bert", **flags, total_steps=3)).run(ranks=2).succeeded()
    assert [len(trace.of("ncclAllReduce")) for trace in job.traces()] == [6 if "fp16_allreduce" in flags else 3] * 2


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        *(pytest.param(kind, {}, id=kind) for kind in ("bert", "modernbert", "deberta-v2", "llama")),
        *(pytest.param("bert", VARIANTS[name], id=name) for name in ("checkpointing", "determinism", "teacher")),
    ],
)
def test_a_pass_in_parts_computes_during_its_allreduces_and_copies_nothing_more(job_of, kind, flags):
    slowly = {"SIMULATED_GPU_KERNEL_US": "1000", "SIMULATED_GPU_LINK_GB_S": "0.002"}
    (job := job_of(kind, **flags)).run(ranks=2, environment=slowly, prepare=[faults.overlap_the_allreduce]).succeeded()
    for trace in job.traces():
        steps = trace.steps(5, 15, of=STEPS)
        assert steps.in_each("copy to device", "copy to host") == pytest.approx(2, abs=0.8)
        sums, count = trace.of("ncclAllReduce"), len(trace.of("ncclAllReduce")) // STEPS
        assert any(program.overlaps(each) for program in steps.of("graph") for each in sums)
        # The update waits for the last of a step's sums.
        assert not any(program.overlaps(last) for program in steps.of("graph") for last in sums[count - 1 :: count])


@pytest.mark.parametrize("beams", [1, 3])
def test_a_decoder_generates_each_token_by_one_program(job_of, beams):
    def launches(tokens):
        job = job_of("llama", num_beams=beams)
        job.run(total_steps=1, max_new_tokens=tokens).succeeded()
        return len(job.traces()[0].of("graph", "kernel", "fill", "copy on device"))

    assert launches(12) - launches(4) == 2 * 8  # The starting model answers too, for the verdict.


def test_a_decoders_16_bit_weights_are_broadcast_and_its_run_resumes(job_of):
    job = job_of("llama", lora_rank=2, total_steps=4, checkpoint_frequency=2)
    job.flags["checkpoint_dir"] = job.checkpoints
    job.run(ranks=2).succeeded()
    assert "Resuming from step 2" in job.run(ranks=2, resume_from_checkpoint=job.checkpoint(2)).succeeded().stderr


@pytest.fixture(scope="module")
def trained(new_job):
    (job := new_job(total_steps=2)).run().succeeded()
    return job.output


@pytest.fixture
def using(new_job, trained):
    job = new_job()
    job.flags = {"model": trained, "fsx_prefix": job.prefix}
    return job


@pytest.mark.parametrize(
    ("command", "ranks", "flags"),
    [
        ("evaluate", 2, {"validation_file": tiny.DEV}),
        ("predict", 1, ASKING),
        ("predict", 2, {"input": tiny.DEV, "output_dir": "answers"}),
        ("predict", 2, {"question": ASKING["question"], "context_file": ROOT / "docs/install.md", "retrieve": 2}),
        (
            "search",
            1,
            {"train_file": tiny.TRAIN, "max_seq_length": 96, "doc_stride": 32, "total_steps": 2, "n_trials": 1},
        ),
    ],
)
def test_each_command(using, command, ranks, flags):
    using.run(command, ranks=ranks, **flags).succeeded()
    assert len(using.traces()) == ranks


def test_an_export_is_converted_and_its_check_sees_that_the_kernels_compute_nothing(using):
    using.run("export", output_dir="onnx").refused("The export's logits differ from the model's", code=1)
    assert using.traces()[0].of("graph")


def test_an_ensemble(using, trained):
    members = [trained, shutil.copytree(trained, using.prefix / "copy")]
    using.run("evaluate", model=None, ensemble=members, validation_file=tiny.DEV).succeeded()
    assert using.traces()[0].of("graph")


def test_the_server(using):
    (port,) = free_ports(1)
    server = using.start("serve", port=port)
    wait_until(lambda: str(port) in server.stderr or server.process.poll() is not None)
    body = json.dumps({"inputs": ASKING}).encode()
    assert "answer" in json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/invocations", body))
    assert using.traces()[0].of("graph")


def test_the_self_test_runs_and_sees_that_the_kernels_compute_nothing(using):
    using.flags = {"self_test": True}
    using.run("doctor", prepare=[probes.compute_integers_on_the_host]).refused(
        "packed in fp32, packed in fp16, packed in bf16", code=1
    )


OWN_CODE = """
import json, sys
from squad_job import Callback, Config, Trainer
import tensorflow as tf

class Counting(Callback):
    def on_step_end(self, run):
        pass

config = Config(**json.loads(sys.argv[1]))
rate = tf.keras.optimizers.schedules.CosineDecay(1e-3, 100)
trainer = Trainer(config, callbacks=[Counting()], schedule=rate)
trainer.train()
"""


def test_a_keras_schedule_and_a_callback_do_not_hold_the_device_up(job_of):
    job = job_of("bert")
    given = {"model_name_or_path" if name == "model" else name: value for name, value in job.flags.items()}
    settings = json.loads(json.dumps({name: value for name, value in given.items() if value is not None}, default=str))
    environment = os.environ | job.environment
    command = [*job.runner, sys.executable, "-c", OWN_CODE, json.dumps(settings)]
    Running(command, job.prefix / "log", cwd=ROOT, env=environment).wait().succeeded()
    assert_steps_are_fed_by_one_copy(job)
