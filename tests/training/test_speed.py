"""What the speed rests on. Speed itself is for `make bench`."""

import json
import threading
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from squad_job.data.batches import Batcher
from squad_job.data.examples import Example
from squad_job.data.order import update_windows
from squad_job.data.reader import read_examples
from squad_job.data.tokens import TextEncoder
from squad_job.data.windows import WindowSettings, make_windows
from squad_job.model.source import ModelSource
from squad_job.training.background import Background
from tests import faults, tiny
from tests.harness import ROOT, python, wait_until


def windows_of(sizes):
    examples = [Example(str(n), "a", f"{n % 10} " * size) for n, size in enumerate(sizes)]
    return make_windows(examples, TextEncoder(tiny.tokenizer()), WindowSettings(96, 0, 8))


def an_epoch(batcher):
    size, count = batcher.batch_size, len(batcher.windows)
    return [batcher(update_windows(n, global_batch=size, window_count=count, seed=1)) for n in range(count // size)]


@pytest.mark.parametrize("batch_size", [6, 200])
def test_packing_has_at_most_8_shapes_however_the_lengths_spread(batch_size):
    windows = windows_of(np.random.RandomState(0).choice([1, 5, 45, 90], 4000))
    assert len({batch.ids.shape for batch in an_epoch(Batcher(windows, "packed", batch_size, 96))}) <= 8


def test_packed_squad_is_mostly_real_tokens(real_data):
    encoder = TextEncoder(ModelSource.find("sentence-transformers/all-MiniLM-L6-v2").tokenizer())
    windows = make_windows(read_examples(real_data / "squad/dev-v1.1.json"), encoder, WindowSettings(384, 128, 64))
    batches = an_epoch(Batcher(windows, "packed", 32, 384))
    assert sum(np.count_nonzero(b.segments) for b in batches) > 0.85 * sum(b.segments.size for b in batches)


@given(sizes=st.lists(st.integers(0, 92), min_size=1, max_size=12))
def test_lanes_share_a_batch_evenly(sizes):
    windows = windows_of(sizes)
    lanes = Batcher(windows, "flat", 12, 96, lane_count=2).lanes(np.arange(len(sizes)))
    assert sorted(np.concatenate([lane.lengths for lane in lanes])) == sorted(windows.lengths)
    assert len(lanes) == min(len(sizes), 2)
    assert np.ptp([lane.ids.size for lane in lanes]) <= windows.lengths.max()


def test_an_epoch_under_xla_compiles_few_shapes_and_reads_one_scalar_a_step(job, tmp_path):
    flags = {
        "batching": "packed",
        "total_steps": None,
        "num_train_epochs": 1,
        "logging_steps": 5,
        "max_eval_samples": 1,
    }
    dump = {"XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text"}
    outcome = job.run(prepare=[faults.print_device_reads], environment=dump, **flags).succeeded()
    assert 1 <= len(list(tmp_path.glob("*totals_and_gradients*.before_optimizations.txt"))) <= 8

    reads = [json.loads(line[6:]) for line in outcome.stdout.splitlines() if line.startswith("reads ")]
    quiet = [sizes for step, sizes in enumerate(reads) if step > 1 and step % 5]
    assert len(quiet) > 10
    assert all(sizes == [1] for sizes in quiet)
    assert len(reads[5]) > 1, "a logging step reads more, so the count can see reads"
    assert 0 < job.result("train_results.json")["padding_share"] == job.metrics()[-1]["padding_share"] < 0.5


@pytest.mark.slow
def test_several_ranks_compile_every_shape_before_their_first_step(job, tmp_path):
    dump = {"XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text"}
    list_compiled = partial(faults.print_names, tmp_path, "*totals_and_gradients*.before_optimizations.txt")
    prepare = [faults.at_update(update, list_compiled) for update in (0, 7)]
    outcome = job.run(ranks=2, batching="packed", batch_size=2, max_eval_samples=1, prepare=prepare, environment=dump)
    before, after = (line for line in outcome.succeeded().stdout.splitlines() if line.startswith("names"))
    assert before == after != "names []"


def test_training_goes_on_during_a_save_and_the_checkpoint_holds_its_own_step(new_job):
    calm, job = (new_job(checkpoint_frequency=4) for _ in range(2))
    calm.run().succeeded()
    ranks = job.start(prepare=[faults.before_save(4, partial(wait_until, (job.prefix / "go-on").exists))])
    ranks.wait_for("step=7")
    assert job.saved_steps() == []
    (job.prefix / "go-on").touch()
    ranks.wait().succeeded()
    for name in ("model.safetensors", "optimizer.safetensors"):
        assert (job.checkpoint(4) / name).read_bytes() == (calm.checkpoint(4) / name).read_bytes()
    assert job.series("padding_share")[8] == 0


def test_a_save_that_fails_in_the_background_ends_the_run_soon(job):
    outcome = job.run(
        total_steps=100_000,
        checkpoint_frequency=0,
        checkpoint_minutes=1e-9,
        prepare=[faults.in_save(1, faults.fill_the_disk)],
    )
    outcome.refused("Could not write", job.checkpoint(1), code=1)


def test_background_work_stops_at_its_first_failure():
    done, gate, work = [], threading.Event(), Background("test")
    for task in (gate.wait, lambda: 1 / 0, lambda: done.append(1)):
        work.start(task)
    assert not work.has_failed
    gate.set()
    with pytest.raises(ZeroDivisionError):
        work.wait()
    assert work.has_failed
    assert not done


@pytest.mark.slow
def test_gradients_sent_as_fp16_train_nearly_the_same_model(new_job):
    whole, halved = (new_job(dropout=0, per_gpu_batch_size=size) for size in (8, 4))
    whole.run().succeeded()
    halved.run(ranks=2, fp16_allreduce=True).succeeded()
    norms = [np.array(list(job.series("grad_norm").values())) for job in (whole, halved)]
    assert 1e-6 < np.abs(norms[1] / norms[0] - 1).max() < 2e-3
    assert halved.series("loss_scale")[1] > 1


def test_the_profile_holds_the_steps_asked_for(job):
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    job.run(profile_steps="4:3").refused("--profile_steps", "10:15")
    job.run(profile_steps="3:4").succeeded()
    (path,) = job.logs.glob("plugins/profile/*/*.xplane.pb")
    (host,) = (plane for plane in XSpace.FromString(path.read_bytes()).planes if plane.name == "/host:CPU")
    named = [(host.event_metadata[event.metadata_id].name, event) for line in host.lines for event in line.events]
    steps = [
        s
        for name, e in named
        if "train" in name
        for s in e.stats
        if host.stat_metadata[s.metadata_id].name == "step_num"
    ]
    assert [stat.int64_value for stat in steps] == [3, 4]
    assert any("MatMul" in name for name, _ in named)


@pytest.mark.slow
def test_the_self_test_passes_and_can_fail(job):
    lines = python("-m", "squad_job", "doctor", "--self_test").succeeded().stdout.splitlines()
    assert [line.split()[:3] for line in lines[-6:]] == [
        ["ok", batching, precision] for batching in ("packed", "flat") for precision in ("fp32", "fp16", "bf16")
    ]
    job.flags = {"self_test": True}
    job.run("doctor", prepare=[faults.let_windows_see_each_other]).refused("packed in fp32", code=1)


@pytest.mark.slow
def test_the_benchmark_runs(tmp_path):
    model = tiny.save_model(tmp_path / "model", "bert", layers=1, positions=384)
    flags = ["--model", model, "--train_file", tiny.TRAIN, "--validation_file", tiny.DEV, "--fsx_prefix", tmp_path]
    flags += ["--rounds", 1, "--peers", "recipe$|longest", "--parts", "minilm", "evaluation", "command"]
    page = python("-m", "benchmarks.speed", *flags, cwd=ROOT, timeout=900).succeeded().stdout
    assert all(row in page for row in ("| Reference recipe |", "| The limit", "| Two ranks", "Questions a second"))
