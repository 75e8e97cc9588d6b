"""Whatever stops a run, the same command carries on as if nothing had happened."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest

from tests import faults, tiny
from tests.harness import ROOT, python, wait_until, without_timings
from tests.runs.test_faults import cut_short, flip_a_byte
from tests.tracking.events import scalars

# 8 steps of 24 cross the end of the first epoch. Logs fall between checkpoints, so a save has metrics in flight.
RUN = {"checkpoint_frequency": 3, "logging_steps": 2, "evaluate_frequency": 3, "per_gpu_batch_size": 24}


def assert_bit_for_bit(job, calm):
    for name in ("model.safetensors", "eval_nbest_predictions.json"):
        assert (job.output / name).read_bytes() == (calm.output / name).read_bytes()
    optimizers = [(each.checkpoint(8) / "optimizer.safetensors").read_bytes() for each in (job, calm)]
    assert optimizers[0] == optimizers[1]
    ours, theirs = ([without_timings(line) for line in each.metrics()] for each in (job, calm))
    assert ours == theirs
    assert scalars(job.logs)["train_loss"] == scalars(calm.logs)["train_loss"]
    assert job.result("train_results.json")["train_loss"] == calm.result("train_results.json")["train_loss"]


@pytest.fixture(scope="module")
def calm(new_job):
    job = new_job(**RUN)
    job.run().succeeded()
    return job


@pytest.fixture
def job(new_job):
    return new_job(**RUN)


@pytest.fixture(scope="module")
def short_questions(tmp_path_factory):
    """Their windows have 6 to 35 tokens, so that several share a packed row."""
    paragraphs = ((f"c {'b ' * (n % 30)}{n % 10}", (f"{n // 30}", "c")) for n in range(102))
    return tiny.write_squad(tmp_path_factory.mktemp("short") / "train.json", *paragraphs)


QUICK = [(2, "fp16", "packed")]
CASES = [
    pytest.param(*case, marks=[] if case in QUICK else pytest.mark.slow)
    for case in itertools.product([1, 2, 3], ["fp32", "fp16"], ["flat", "packed", "padded"])
]


@pytest.mark.parametrize(("ranks", "precision", "batching"), CASES)
def test_a_killed_run_ends_bit_for_bit_like_one_never_stopped(new_job, short_questions, ranks, precision, batching):
    flags = RUN | {"precision": precision, "batching": batching, "per_gpu_batch_size": 24 // ranks}
    flags |= {"max_eval_samples": 8, "per_device_eval_batch_size": 4}  # A CPU has to emulate fp16.
    calm, job = (new_job(tuned=True, train_file=short_questions, **flags) for _ in range(2))
    calm.run(ranks=ranks, prepare=[faults.require_windows_to_share_rows] * (batching == "packed")).succeeded()
    killed = job.run(ranks=ranks, prepare=[faults.at_update(5, faults.die, rank=ranks - 1)])
    assert killed.codes == [1] * (ranks - 1) + [-signal.SIGKILL]
    assert "Resuming from step 3" in job.run(ranks=ranks).succeeded().stderr
    assert_bit_for_bit(job, calm)


def test_a_run_survives_one_mishap_after_another(job, calm):
    assert job.run(prepare=[faults.at_update(0, faults.send(signal.SIGINT))]).codes == [130]
    assert job.saved_steps() == [2]

    assert job.run(prepare=[faults.in_evaluation(faults.send(signal.SIGTERM))]).codes == [143]
    assert job.saved_steps() == [2, 3]
    assert not job.series("eval_f1"), "the evaluation was cut short"

    stop_file = job.checkpoints / "run.stop"
    assert job.run(prepare=[faults.at_update(3, partial(faults.touch_and_let_it_be_seen, stop_file))]).codes == [143]
    assert job.saved_steps()[-1] == 5
    assert not stop_file.exists()

    assert job.run(prepare=[faults.in_save(6, faults.die)]).codes == [-signal.SIGKILL]
    assert job.saved_steps()[-1] == 5

    shutil.rmtree(job.logs)  # as on a new spot instance
    stop_file.touch()  # for a job that has gone
    job.run(overwrite_output_dir=True).succeeded()
    assert_bit_for_bit(job, calm)
    assert all(path.suffix == ".ckpt" for path in job.checkpoints.iterdir())


def test_a_signal_to_any_rank_stops_all_and_the_run_resumes_on_other_ranks(new_job):
    flags = RUN | {"per_gpu_batch_size": 4, "logging_steps": 1, "evaluate_frequency": 0, "max_eval_samples": 2}
    calm, job = new_job(**flags | {"per_gpu_batch_size": 8}), new_job(**flags)
    calm.run().succeeded()
    stopped = job.run(ranks=2, prepare=[faults.at_update(3, faults.send(signal.SIGTERM), rank=1)])
    assert stopped.codes == [143, 143]
    assert job.saved_steps() == [3, 5]

    stderr = job.run(precision="bf16").succeeded().stderr
    assert "keeps a global batch of 8 windows (ranks 1 x batch 4 x accumulation 2)" in stderr
    assert "keeps the checkpoint's precision, fp32" in stderr
    assert job.series("train_loss") == pytest.approx(calm.series("train_loss"), abs=1e-4)
    ran = {"per_gpu_batch_size": 4, "gradient_accumulation_steps": 2, "precision": "fp32"}
    assert job.result("run_config.json").items() >= ran.items()
    assert json.loads((job.checkpoint(8) / "run_config.json").read_text()).items() >= ran.items()


@pytest.mark.parametrize(("before", "scales"), [(False, [1, 2**15]), (True, [2**15, 1])])
def test_the_loss_scale_follows_fp16_allreduce_across_a_resume(job, before, scales):
    job.flags |= {"total_steps": 4, "logging_steps": 1, "checkpoint_frequency": 3, "evaluate_frequency": 0}
    job.flags |= {"per_gpu_batch_size": 2, "max_eval_samples": 2}
    job.run(fp16_allreduce=before, prepare=[faults.at_update(3, faults.die)])
    job.run(fp16_allreduce=not before).succeeded()
    assert [job.series("loss_scale")[step] for step in (2, 4)] == scales


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGTERM, 2), (signal.SIGINT, 1)])
def test_a_signal_during_the_final_export_leaves_a_success(job, number, ranks):
    outcome = job.run(
        ranks=ranks, total_steps=1, eager=True, max_eval_samples=2, prepare=[faults.in_export(faults.send(number))]
    )
    assert outcome.json == job.result("eval_results.json")


@pytest.mark.slow
def test_only_rank_0_needs_to_see_the_checkpoints(job, tmp_path):
    hosts = [tmp_path / "a", tmp_path / "b"]
    for host in hosts:
        host.mkdir()
    run = partial(job.run, ranks=2, folders=hosts, fsx_prefix="runs", per_gpu_batch_size=2)
    assert run(prepare=[faults.at_update(3, faults.send(signal.SIGINT))]).codes == [130, 130]
    outcome = run(prepare=[faults.print_final_weights]).succeeded()
    assert "Resuming from step 5" in outcome.stderr
    assert len({line for line in outcome.stdout.splitlines() if line.startswith("weights")}) == 1
    assert [path.name for path in (hosts[1] / "runs").iterdir()] == ["cache"]


def test_a_finished_run_prints_its_results_and_touches_nothing(calm):
    before = {path: path.stat().st_mtime_ns for folder in (calm.output, calm.logs) for path in folder.iterdir()}
    assert calm.run(overwrite_output_dir=True).json == calm.result("eval_results.json")
    assert {path: path.stat().st_mtime_ns for path in before} == before


def test_a_finished_run_is_scored_again_on_other_questions(job, calm):
    shutil.copytree(calm.prefix, job.prefix, dirs_exist_ok=True)
    assert job.run(max_eval_samples=6, eager=True).json["total"] == job.result("eval_results.json")["total"] == 6
    assert (job.output / "model.safetensors").read_bytes() == (calm.output / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("name", "damage"),
    [("model.safetensors", cut_short), ("model.safetensors", flip_a_byte), ("tokenizer.json", cut_short)],
)
def test_a_damaged_export_is_made_again_from_the_checkpoints(job, calm, name, damage):
    shutil.copytree(calm.prefix, job.prefix, dirs_exist_ok=True)
    damage(job.output / name)
    stderr = job.run(eager=True).succeeded().stderr
    assert f"{name} is damaged" in stderr
    assert "--restart" not in stderr
    assert (job.output / name).read_bytes() == (calm.output / name).read_bytes()
    assert len(list(job.output.glob("*.changed-*"))) == (damage is flip_a_byte), "weights that load may be wanted"


def test_a_finished_run_with_no_checkpoints_left_is_never_trained_again_unasked(job, calm):
    shutil.copytree(calm.output, job.output)
    (job.output / "README.md").unlink()
    outcome = job.run(per_gpu_batch_size=2)
    assert outcome.json == calm.result("eval_results.json")
    assert "from a global batch of 24" in outcome.stderr
    job.run(max_eval_samples=6, overwrite_output_dir=True).refused("has finished", "evaluate", "--restart")
    job.run("evaluate").refused("holds another model")


@pytest.mark.slow
def test_a_default_name_follows_the_global_batch_to_other_ranks(job):
    stop = faults.at_update(1, faults.send(signal.SIGTERM))
    assert job.run(ranks=2, run_name=None, per_gpu_batch_size=12, prepare=[stop]).codes == [143, 143]
    assert "Resuming from step 3" in job.run(run_name=None).succeeded().stderr
    assert "has finished" in job.run(run_name=None).succeeded().stderr
    assert len(list(job.output.parent.iterdir())) == 1


@pytest.mark.slow
def test_a_run_keeps_its_revision_when_the_hub_moves_on(job, tmp_path):
    repository = tmp_path / "hub" / "models--team--model"
    (repository / "refs").mkdir(parents=True)
    for commit, layers in (("a" * 40, 1), ("b" * 40, 2)):
        tiny.save_model(repository / "snapshots" / commit, "bert", layers)

    def run(main):
        (repository / "refs" / "main").write_text(main * 40)
        environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
        return python("-m", "squad_job", *job.words(model="team/model", total_steps=1), env=environment).succeeded()

    run(main="a")
    shutil.rmtree(job.output)
    assert "Resuming from step 1" in run(main="b").stderr
    assert job.result("squad_job.json")["base_model"] == {"name": "team/model", "revision": "a" * 40}


@pytest.mark.slow
def test_the_gpu_path_resumes_bit_for_bit_on_a_cpu(new_job, short_questions):
    flags = RUN | {"batching": "packed", "precision": "bf16", "per_gpu_batch_size": 4, "gradient_accumulation_steps": 2}
    calm, job = (new_job(**flags, train_file=short_questions, max_eval_samples=1) for _ in range(2))
    calm.run(prepare=[faults.require_windows_to_share_rows]).succeeded()
    job.checkpoints.mkdir(parents=True)
    shutil.copytree(calm.checkpoint(6), job.checkpoint(6))
    assert "Resuming from step 6" in job.run().succeeded().stderr
    assert_bit_for_bit(job, calm)


def test_a_named_checkpoint_starts_the_run_once_and_the_same_command_then_carries_on(job, calm):
    run = partial(job.run, resume_from_checkpoint=calm.checkpoint(3))
    assert "Resuming from step 3" in run(prepare=[faults.at_update(7, faults.die)]).stderr
    assert "Resuming from step 6" in run().succeeded().stderr
    assert_bit_for_bit(job, calm)


def test_the_clock_can_ask_for_saves(job):
    slow = faults.at_update(3, partial(time.sleep, 1.6))
    job.flags |= {"per_gpu_batch_size": 2, "max_eval_samples": 2, "eager": True}
    job.run(prepare=[slow], checkpoint_frequency=0, evaluate_frequency=0, checkpoint_minutes=0.025, save_total_limit=0)
    assert {4, 5} & set(job.saved_steps())
    assert len(job.saved_steps()) < 8


def at_odds(folder):
    """The validation file contradicts the training file, so learning makes its loss worse."""
    return {
        name: tiny.write_squad(folder / name, ("The ferry leaves at seven on market days.", ("When?", answer)))
        for name, answer in (("train_file", "seven"), ("validation_file", "market"))
    }


def test_early_stopping_exports_the_best_model_even_across_a_resume(new_job, tmp_path):
    files = at_odds(tmp_path)
    keeping = {"early_stopping_patience": 3, "load_best_model_at_end": True, "metric_for_best_model": "val_loss"}
    job = new_job(**files, **keeping, total_steps=40, validate_frequency=2, learning_rate=1e-2, save_total_limit=1)
    assert job.run(prepare=[faults.at_update(4, faults.send(signal.SIGTERM))]).codes == [143]
    job.run().succeeded()

    losses = job.series("val_loss")
    best, last = min(losses, key=losses.get), max(losses)
    assert last == best + 3 * 2 < 40
    assert job.saved_steps() == [best, last]
    assert (job.output / "model.safetensors").read_bytes() == (job.checkpoint(best) / "model.safetensors").read_bytes()
    assert job.result("train_results.json")["steps"] == last
    assert job.result("eval_results.json")["f1"] == job.series("eval_f1")[best]


@pytest.mark.parametrize("steering", [{"early_stopping_patience": 2}, {"load_best_model_at_end": True}])
def test_a_run_shorter_than_the_evaluation_frequency_still_finds_its_best_model(new_job, tmp_path, steering):
    job = new_job(**at_odds(tmp_path), **steering, metric_for_best_model="val_loss", total_steps=30, learning_rate=1e-2)
    job.run().succeeded()
    losses, training = job.series("val_loss"), job.result("train_results.json")
    assert len(losses) >= 3
    if "early_stopping_patience" in steering:
        assert training["steps"] < 30
    else:
        assert training["exported_step"] == min(losses, key=losses.get) < 30


def launch(job, **flags):
    environment = os.environ | {"RANKS": "2", "PYTHON": sys.executable}
    command = [ROOT / "launch" / "run.sh", *job.words(**flags)]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True)


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGTERM, 143), pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow)]
)
def test_run_sh_lets_the_ranks_save_and_returns_their_code(job, forking, number, code):
    job.flags["eager"] = True
    script = launch(job, total_steps=100_000, checkpoint_frequency=0, evaluate_frequency=0, per_gpu_batch_size=2)
    try:
        wait_until(lambda: script.poll() is not None or any(p.stat().st_size for p in job.logs.glob("metrics.jsonl")))
    finally:
        os.killpg(script.pid, number)  # to the whole group, as a terminal does
    stderr = script.communicate(timeout=200)[1]
    assert script.returncode == code, stderr
    assert f"Stopped and saved at step {job.saved_steps()[0]}." in stderr
    assert "Traceback" not in stderr


@pytest.mark.slow
def test_run_sh_stops_promptly_while_the_ranks_are_starting(job):
    script = launch(job)
    process = psutil.Process(script.pid)

    def a_rank_is_up():
        with suppress(psutil.Error):
            return any(child.cmdline()[1:3] == ["-m", "squad_job"] for child in process.children(recursive=True))

    wait_until(a_rank_is_up)
    script.terminate()
    stderr = script.communicate(timeout=200)[1]
    assert script.returncode == 143, stderr
    assert "did not stop in time" not in stderr


def test_run_sh_prints_nothing_but_json(job):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    command = [ROOT / "launch" / "run.sh", *job.words(total_steps=1, eager=True, max_eval_samples=2)]
    printed = subprocess.check_output(command, env=environment | {"RANKS": "2", "PYTHON": sys.executable})
    assert json.loads(printed) == job.result("eval_results.json")


def test_run_sh_returns_2_for_bad_input_and_keeps_an_argument_whole(job, forking):
    script = launch(job, seed="a 'b' $c")
    stderr = script.communicate(timeout=200)[1]
    assert script.returncode == 2
    assert stderr.count("--seed is \"a 'b' $c\"") == 1
    assert "Traceback" not in stderr


@pytest.mark.slow
def test_the_random_kills_benchmark_ends_bit_for_bit():
    report = python(ROOT / "benchmarks" / "random_kills.py", "--kills", 2, timeout=900).json
    assert sum(report["kills"].values()) == 2
    assert max(report["resumed_from"]) > 0
    assert all(report["bit_for_bit_equal"].values())
