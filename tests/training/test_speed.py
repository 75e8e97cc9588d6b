"""What the speed rests on. Speed itself is for `make bench`."""

import json
import os
import signal
import subprocess
import threading
from functools import partial
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from squad_job.config.groups import WindowSettings
from squad_job.data.examples import Example
from squad_job.data.order import BatchSplit, Stream
from squad_job.data.reading.reader import read_examples
from squad_job.data.shapes import Grids, Shape, evaluation_grids, one_row_grids, training_grids
from squad_job.data.tokens import TextEncoder
from squad_job.data.windows import Batcher
from squad_job.model.files.finding import ModelFiles
from squad_job.runtime.background import Background
from squad_job.runtime.log import filtered_stderr
from squad_job.tasks.extractive.windows import make_windows
from squad_job.training.loader import Loader, RankBatch
from tests import faults, tiny
from tests.harness import ROOT, python, wait_until


def windows_of(sizes):
    examples = [Example(str(n), "a", f"{n % 10} " * size) for n, size in enumerate(sizes)]
    return make_windows(
        examples, TextEncoder(tiny.tokenizer()), WindowSettings(max_seq_length=96, doc_stride=0, max_query_length=8)
    )


def an_epoch(windows, batch_size, width, passes=10_000):
    sizes = {"batch_size": batch_size, "max_length": width, "shared_rows": True}
    grids = training_grids(windows.lengths[::7], ranks=1, passes=passes, **sizes)
    batcher = Batcher(windows, "packed", batch_size, width, grids)
    feed = Loader(batcher, BatchSplit(1, batch_size, 1), Stream.of(windows, 1), rank=0)
    return [feed.take(update) for update in range(len(windows) // batch_size)]


def real_share(batches):
    return sum(np.count_nonzero(batch.segments) for batch in batches) / sum(batch.segments.size for batch in batches)


@pytest.mark.parametrize("batch_size", [6, 200])
def test_packing_has_at_most_two_shapes_and_loses_no_window_however_the_lengths_spread(batch_size):
    windows = windows_of(np.random.RandomState(0).choice([1, 5, 45, 90], 4000))
    shares = an_epoch(windows, batch_size, 96, passes=1e6)
    assert len({batch.ids.shape for share in shares for batch in share.batches}) == 2
    assert all(sum(batch.lengths.sum() for batch in share.batches) == share.global_tokens for share in shares)


def test_short_windows_get_narrow_rows_and_a_short_run_gets_one_shape():
    windows = windows_of([*np.random.RandomState(0).randint(14, 20, 1000), 90])
    long, short = ({b.ids.shape for s in an_epoch(windows, 32, 96, passes) for b in s.batches} for passes in (1e6, 10))
    assert sorted(width for _, width in long)[0] < 96
    assert len(short) == 1


@given(sizes=st.lists(st.integers(0, 92), min_size=1, max_size=30), rows=st.integers(1, 4))
def test_a_batch_too_large_for_its_shape_takes_further_micro_batches_and_each_window_keeps_its_key(sizes, rows):
    windows, chosen = windows_of(sizes), np.arange(len(sizes))
    batcher = Batcher(windows, "packed", 30, 96, Grids((Shape(rows, 96),), shared_rows=True))
    share = RankBatch.of(batcher, chosen, np.stack([chosen, chosen], 1), [chosen])
    found = [(key[0], n) for ((b, keys),) in share.micro_batches for key, n in zip(keys, b.lengths, strict=True) if n]
    assert sorted(found) == list(enumerate(windows.lengths))
    assert sorted(np.concatenate(batcher.evaluation_batches())) == list(chosen)


@given(sizes=st.lists(st.integers(0, 92), min_size=1, max_size=30), batch_size=st.integers(1, 8))
@settings(max_examples=15)
@mock.patch("squad_job.data.shapes._SAMPLE_WINDOWS", 64)  # Any shapes will do, and a full sample takes a second.
def test_in_one_row_the_windows_lie_end_to_end_and_none_is_lost(sizes, batch_size):
    windows = windows_of(sizes)
    grids = one_row_grids(windows.lengths[:2], batch_size=batch_size, ranks=2, passes=1e6, max_length=96)
    batcher, chosen = Batcher(windows, "packed", batch_size, 96, grids), np.arange(len(sizes))[-batch_size:]
    batches = [batcher(chosen[own]) for (own,) in batcher.micro_batches(chosen)]
    for batch in batches:
        (segments,), numbers = batch.segments, np.repeat(np.arange(1, batch_size + 1), batch.lengths)
        assert segments.tolist() == [*numbers, *[0] * (len(segments) - len(numbers))]
    assert sorted(n for batch in batches for n in batch.lengths if n) == sorted(windows.lengths[chosen])


def test_packed_squad_is_mostly_real_tokens(real_data):
    encoder = TextEncoder(ModelFiles.find("sentence-transformers/all-MiniLM-L6-v2").tokenizer())
    windows = make_windows(
        read_examples(real_data / "squad/dev-v1.1.json")[::3],
        encoder,
        WindowSettings(max_seq_length=384, doc_stride=128, max_query_length=64),
    )
    assert real_share([batch for share in an_epoch(windows, 32, 384) for batch in share.batches]) > 0.85
    evaluation = Batcher(windows, "packed", 32, 384, evaluation_grids(32, 384, shared_rows=True))
    assert real_share([*map(evaluation, evaluation.evaluation_batches())]) > 0.85


@given(sizes=st.lists(st.integers(0, 92), min_size=1, max_size=12))
def test_lanes_share_a_batch_evenly(sizes):
    windows = windows_of(sizes)
    batcher = Batcher(windows, "flat", 12, 96, lane_count=2)
    (lanes,) = ([*map(batcher, each)] for each in batcher.micro_batches(np.arange(len(sizes))))
    assert sorted(np.concatenate([lane.lengths for lane in lanes])) == sorted(windows.lengths)
    assert len(lanes) == min(len(sizes), 2)
    assert np.ptp([lane.ids.size for lane in lanes]) <= windows.lengths.max()


def compiled(folder, name):
    return [path.read_text() for path in folder.glob(f"*_{name}_*cpu_after_optimizations.txt")]


@pytest.fixture(scope="module")
def as_on_gpus(new_job, tmp_path_factory):
    """A run so long that it gets two shapes, on two ranks, which rank 1 is told to stop before update 21."""
    dump = tmp_path_factory.mktemp("xla")
    varied = tiny.write_squad(dump / "varied.json", *(("c " + "b " * size, ("a", "c")) for size in range(80)))
    flags = {"total_steps": 10**6, "logging_steps": 5, "validate_frequency": 15, "full_determinism": True}
    job = new_job(train_file=varied, batching="packed", **flags)
    prepare = [faults.dump_xla_to(dump), faults.print_waits, faults.at_update(21, faults.send(signal.SIGTERM), rank=1)]
    prepare += [faults.at_update(0, partial(faults.print_names, dump / "0", "*_gradients_*before_optimizations.txt"))]
    return job, job.run(ranks=2, prepare=prepare), dump / "0"


def test_a_run_compiles_two_shapes_before_its_first_step_and_one_for_evaluation(as_on_gpus):
    job, outcome, dump = as_on_gpus
    assert [len(compiled(dump, name)) for name in ("gradients", "update", "evaluation")] == [2, 1, 1]
    (names,) = (line for line in outcome.stdout.splitlines() if line.startswith("names"))
    assert names.count("gradients") == 2
    assert 0 < job.metrics()[-1]["padding_share"] < 0.5


def test_the_programs_have_no_scatter_to_make_serial_and_no_branch_to_wait_for(as_on_gpus):
    for program in (*compiled(as_on_gpus[2], "gradients"), *compiled(as_on_gpus[2], "update")):
        assert not any(f" {op}(" in program for op in ("scatter", "while", "conditional"))


def test_between_logs_the_loop_reads_no_tensor_gathers_nothing_and_leaves_the_disk_alone(as_on_gpus):
    waits = [json.loads(line[6:]) for line in as_on_gpus[1].stdout.splitlines() if line.startswith("waits ")][:20]
    assert [each for step, each in enumerate(waits) if step > 1 and step % 5] == [[]] * 15
    assert set(waits[10]) == {"read"}, "a log reads, and a thread writes it"
    assert waits[15].count("gather") == 1, "a validation gathers once"
    assert "disk" in waits[0]


def test_a_stop_is_seen_late_but_at_the_same_step_on_all_ranks(as_on_gpus):
    job, outcome, _ = as_on_gpus
    assert outcome.codes == [143, 143]
    assert job.saved_steps() == [24]
    assert outcome.stdout.count("waits ") == 2 * 24


def test_at_the_default_frequency_a_save_is_put_off_while_the_last_is_being_written(job):
    go_on = job.prefix / "go-on"
    prepare = [faults.before_save(500, partial(wait_until, go_on.exists))]
    flags = {"total_steps": 10**6, "logging_steps": 50, "validate_frequency": 0, "batch_size": 1, "dropout": 0}
    ranks = job.start(prepare=prepare, **flags)
    ranks.wait_for("step=1050")
    go_on.touch()
    wait_until(lambda: len(job.saved_steps()) > 1)
    first, second, *_ = job.saved_steps()
    assert first == 500
    assert 1050 < second != 1500


def test_the_compilers_own_words_reach_the_user(job):
    job.run(batching="packed", prepare=[faults.use_an_op_that_xla_lacks]).refused("--skip_xla", "EagerPyFunc", code=1)


def test_hushing_one_notice_hides_no_other_line(capfd):
    with filtered_stderr(only="Compiled cluster"):
        os.write(2, b"Compiled cluster using XLA!\nptxas was not found\n")
    assert capfd.readouterr().err == "ptxas was not found\n"


def test_training_goes_on_during_a_save_and_the_checkpoint_holds_its_own_step(new_job):
    calm, job = (new_job(checkpoint_frequency=4, max_eval_samples=1) for _ in range(2))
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


@pytest.mark.parametrize(
    "flags", [{}, pytest.param({"batching": "packed", "fp16_allreduce": True}, marks=pytest.mark.slow)]
)
def test_gradients_in_several_vectors_train_the_same_model_as_in_one(new_job, flags):
    one, several = (new_job(total_steps=3, max_eval_samples=1, **flags) for _ in range(2))
    reference = one.start(ranks=2)
    printed = several.run(ranks=2, prepare=[faults.make_the_vectors_short]).succeeded().stdout
    reference.wait().succeeded()
    assert int(printed.split()[1]) > 2
    for tag in ("train_loss", "grad_norm", "val_loss"):
        assert several.series(tag) == pytest.approx(one.series(tag), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("bert", {}),
        ("bert", {"gradient_accumulation_steps": 2, "gradient_checkpointing": True, "fp16_allreduce": True}),
        ("bert", {"global_batch_size": 1}),
        ("bert", {"badam_switch_steps": 2}),
        ("modernbert", {"precision": "bf16"}),
        ("deberta-v2", {}),
        ("qwen2", {"doc_stride": None, "max_seq_length": 256, "max_new_tokens": 1, "lora_rank": 8}),
    ],
    ids=str,
)
def test_a_backward_pass_in_parts_trains_the_same_model_as_a_whole_one(new_job, tmp_path, kind, flags):
    model = (tiny.save_generator if kind == "qwen2" else tiny.save_model)(tmp_path, kind)
    flags = flags | {"model": model, "batching": "packed", "total_steps": 4, "max_eval_samples": 1}
    whole, cut = (new_job(**flags).with_berts_folders() for _ in range(2))
    whole.run(ranks=2).succeeded()
    printed = cut.run(ranks=2, prepare=[faults.overlap_the_allreduce]).succeeded().stdout
    assert int(printed.split()[1]) > 2
    for tag in ("train_loss", "grad_norm", "val_loss"):
        assert cut.series(tag) == pytest.approx(whole.series(tag), rel=1e-2 if "precision" in flags else 1e-5)


def test_the_profile_holds_the_steps_asked_for(job):
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    job.run(profile_steps="4:3").refused("--profile_steps", "10:15")
    job.run(profile_steps="3:4", max_eval_samples=1).succeeded()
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
    flags += [
        "--rounds",
        1,
        "--peers",
        "recipe$|longest|dense|Release|no C",
        "--parts",
        "minilm",
        "evaluation",
        "command",
    ]
    page = python("-m", "benchmarks.speed", *flags, cwd=ROOT, timeout=900).succeeded().stdout
    rows = ("| Reference recipe |", "| Its dense products", "| With no C++", "| Two ranks", "Questions a second")
    assert all(row in page for row in rows)


@pytest.mark.slow
def test_the_gpu_step_is_exported_modelled_and_checked_and_the_check_can_fail(tmp_path):
    jax = ROOT / ".venv-jax/bin/python"
    if not jax.exists():
        pytest.skip("JAX's environment is missing (`make test-slow` builds it)")
    out, fused, model = tmp_path / "out", tmp_path / "fused", tiny.save_model(tmp_path / "model", "bert")
    flags = ["--model", model, "--train_file", tiny.TRAIN, "--fsx_prefix", tmp_path, "--batch_size", 6]
    flags += ["--max_seq_length", 96, "--doc_stride", 32]
    python("-m", "benchmarks.gpu_step", *flags, "--out", fused, cwd=ROOT).succeeded()
    python("-m", "benchmarks.gpu_step", *flags, "--out", out, "--unfused", "--reference", cwd=ROOT).succeeded()

    def with_jax(*words):
        return subprocess.run([jax, *map(str, words)], cwd=ROOT, capture_output=True, text=True, timeout=900)

    modelled = with_jax("-m", "benchmarks.gpu_step.roofline", out, fused)
    assert modelled.stdout.count(" µs |") == 3, modelled.stderr
    assert "The fused kernels need a GPU" in with_jax(fused / "check.py").stderr
    checked = with_jax(out / "check.py", "--rounds", 1)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert checked.stdout.count("× |") == 3

    facts = out / "check/programs.json"
    facts.write_text(
        facts.read_text().replace('"attention_probs_dropout_prob": 0.1', '"attention_probs_dropout_prob": 0.3')
    )
    failed = with_jax(out / "check.py")
    assert failed.returncode == 1
    assert "WRONG  the worst matrix" in failed.stdout


def test_a_second_run_compiles_nothing(job):
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "device_executable_persistor=1"}
    environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    words = job.words(
        batching="packed", total_steps=2, max_eval_samples=1, restart=True, cache_dir=job.prefix / "a cache"
    )
    first, second = (python("-m", "squad_job", *words, env=environment).succeeded().stderr for _ in range(2))
    for name in ("gradients", "update", "evaluation"):
        assert [f"Loading cached entry for: __inference_{name}" in log for log in (first, second)] == [False, True]


CHANGING_SHAPES = """
import json, resource, sys
from squad_job.runtime import libraries
libraries.tune_libraries()
import numpy as np
from benchmarks.speed.ours import Training
from benchmarks.speed.workload import Turn
from squad_job import Config

model, file, prefix, precision = sys.argv[1:]
training = Training(Config(model_name_or_path=model, train_file=file, fsx_prefix=prefix, precision=precision))
random, lengths, peaks = np.random.RandomState(0), training.lengths(), []
largest = np.argsort(-lengths)[None, :12]
training.train(Turn(largest, largest))
for steps in (200, 1800):
    batches = [random.choice(len(lengths), random.randint(2, 13), replace=False) for _ in range(steps)]
    training.train(Turn(batches, batches))
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
print(json.dumps({"megabytes": peaks, "shapes": len({int(lengths[each].sum()) for each in batches})}))
"""


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_memory_is_flat_over_2000_steps_of_changing_shapes(tmp_path, precision):
    model = tiny.save_model(tmp_path / "model", "bert", positions=384)
    found = python("-c", CHANGING_SHAPES, model, tiny.TRAIN, tmp_path, precision, cwd=ROOT).json
    assert found["shapes"] > 250
    assert found["megabytes"][1] - found["megabytes"][0] < 20, found
