"""Each fault that a run can meet, against real processes."""

import json
import os
import shutil
import signal
import threading
import time
from functools import partial

import pytest

from squad_job.errors import FAILURE_FILE_VARIABLE, Failure
from squad_job.model.files.manifest import damage_in, write_manifest
from squad_job.runs.checkpoints.folder import CheckpointFolder
from squad_job.runtime import watchdog
from squad_job.runtime.files import fingerprint
from squad_job.runtime.launch import launched_as
from tests import faults, tiny
from tests.harness import wait_until

EAGER = True
RUN = {"checkpoint_frequency": 3, "max_eval_samples": 2}


@pytest.fixture(scope="module")
def killed_after_step_6(new_job):
    job = new_job(**RUN)
    job.run(prepare=[faults.at_update(7, faults.die)])
    assert job.saved_steps() == [3, 6]
    return job


@pytest.fixture
def job(new_job, killed_after_step_6):
    job = new_job(**RUN)
    shutil.copytree(killed_after_step_6.prefix, job.prefix, dirs_exist_ok=True)
    return job


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(("damage", "name"), [(cut_short, "model.safetensors"), (flip_a_byte, "optimizer.safetensors")])
def test_a_damaged_checkpoint_is_skipped_with_a_warning(job, damage, name):
    damage(job.checkpoint(6) / name)
    job.run("evaluate", model=job.checkpoint(6)).refused("not a whole checkpoint", name)
    stderr = job.run().succeeded().stderr
    assert f"warning: Skipping {job.checkpoint(6)}: {name}" in stderr
    assert "Resuming from step 3" in stderr


@pytest.mark.parametrize("damage", [cut_short, flip_a_byte, os.unlink])
def test_damage_to_any_file_is_noticed(job, damage):
    for path in sorted(job.checkpoint(6).iterdir()):
        whole = path.read_bytes()
        damage(path)
        assert CheckpointFolder(job.checkpoints, "run").newest_undamaged().progress.step == 3, path.name
        path.write_bytes(whole)
    (job.checkpoint(6) / "state.json.sagemaker-uploaded").touch()
    assert CheckpointFolder(job.checkpoints, "run").newest_undamaged().progress.step == 6


def test_sagemakers_markers_never_enter_a_manifest(job):
    marker = job.checkpoint(6) / "model.safetensors.sagemaker-uploading"
    marker.touch()
    (job.checkpoint(6) / "manifest.json").unlink()
    write_manifest(job.checkpoint(6))
    marker.unlink()
    assert damage_in(job.checkpoint(6)) is None


def test_with_no_good_checkpoint_the_run_does_not_start_afresh(job):
    for step in (3, 6):
        flip_a_byte(job.checkpoint(step) / "state.json")
    job.run().refused("No checkpoint of run", "--restart")
    assert job.saved_steps() == [3, 6]


def test_a_checkpoint_from_a_later_release_is_refused_and_kept(job):
    path = job.checkpoint(6) / "manifest.json"
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 3'))  # one flipped bit
    assert CheckpointFolder(job.checkpoints, "run").newest_undamaged().progress.step == 3

    later = {"format_version": 99, "files": {}}
    path.write_text(json.dumps(later | {"sha256": fingerprint(later)}))
    job.run().refused("format version 99", "Upgrade")


def test_other_settings_or_data_are_named_with_both_values(job, tmp_path):
    job.run(learning_rate=0.002, train_file=tiny.DEV, overwrite_output_dir=True).refused(
        "--learning_rate was 0.001, and is now 0.002",
        "train.json, 102 questions",
        "dev.json, 48 questions",
        "--run_name",
        "--restart",
    )
    job.run(model=tiny.save_model(tmp_path, "bert")).refused("--model_name_or_path", tmp_path)
    assert job.saved_steps() == [3, 6]


def test_only_a_restart_that_passes_its_checks_discards_checkpoints(job):
    job.run(restart=True, warmup_steps=99).refused("--warmup_steps")
    assert job.saved_steps() == [3, 6]
    job.run(restart=True, total_steps=2).succeeded()
    assert job.saved_steps() == [2]
    assert [line["step"] for line in job.metrics()] == [1, 2]


def test_files_may_move_and_overwriting_replaces_only_what_the_job_writes(job, tmp_path):
    job.output.mkdir(parents=True)
    for name in ("notes.txt", "config.json", "eval_old_results.json"):
        (job.output / name).write_text("theirs")
    job.run().refused("--output_dir", "config.json", "--overwrite_output_dir")

    moved = {
        "train_file": shutil.copy(tiny.TRAIN, tmp_path),
        "model": shutil.copytree(job.flags["model"], tmp_path / "m"),
    }
    assert "Resuming from step 6" in job.run(overwrite_output_dir=True, **moved).succeeded().stderr
    assert (job.output / "notes.txt").read_text() == "theirs"
    assert job.result("config.json")["model_type"] == "bert"
    assert not (job.output / "eval_old_results.json").exists()
    job.run(run_name="another", output_dir=job.output).refused("not from the run another")


def test_a_second_job_is_refused_and_a_dead_jobs_lease_is_waited_out(job):
    lease = {"SQUAD_JOB_LEASE_SECONDS": "3"}
    first = job.start(environment=lease, prepare=[faults.at_update(6, faults.hang)])
    first.wait_for("Run run:")
    job.run(environment=lease, restart=True).refused("Another job", first.processes[0].pid)
    assert job.saved_steps() == [3, 6]

    first.processes[0].kill()
    first.wait()
    lock = job.checkpoints / "run.lock"
    # As from another container, where the process id tells nothing.
    lock.write_text(json.dumps(json.loads(lock.read_text()) | {"space": "elsewhere"}))
    assert "Waiting up to 3 s" in job.run(environment=lease).succeeded().stderr


def test_a_job_that_lost_its_lease_writes_no_more(job):
    take_over = partial((job.checkpoints / "successor").replace, job.checkpoints / "run.lock")
    (job.checkpoints / "successor").write_text('{"token": "theirs"}')
    job.run(prepare=[faults.at_update(6, take_over)]).refused("taken this run over", code=1)
    assert job.saved_steps() == [3, 6]


def test_a_frozen_job_that_wakes_after_another_has_finished_its_run_writes_nothing(job):
    lease = {"SQUAD_JOB_LEASE_SECONDS": "2"}
    frozen = job.start(environment=lease, prepare=[faults.at_update(6, faults.send(signal.SIGSTOP))])
    [process] = frozen.wait_until_frozen()
    job.run(environment=lease).succeeded()

    def files():
        paths = [path for folder in (job.logs, job.output, job.checkpoints) for path in folder.rglob("*")]
        return {path: path.read_bytes() for path in paths if path.is_file()}

    before = files()
    process.resume()
    frozen.wait().refused("taken this run over", code=1)
    assert files() == before


def test_a_full_disk_names_the_path_and_spares_earlier_checkpoints(job):
    outcome = job.run(ranks=2, prepare=[faults.in_save(8, faults.fill_the_disk)], save_total_limit=1)
    outcome.refused("Could not write", job.checkpoint(8), code=1)
    assert sorted(path.name for path in job.checkpoints.iterdir()) == ["run-step3.ckpt", "run-step6.ckpt"]
    assert len(list(CheckpointFolder(job.checkpoints, "run").undamaged())) == 2


@pytest.mark.parametrize(("frequency", "step", "kept"), [(1, 2, [1]), (0, 12, [])])
def test_a_diverged_run_fails_and_saves_nothing_poisoned(new_job, frequency, step, kept):
    job = new_job(learning_rate=1e30, total_steps=50, warmup_steps=1, checkpoint_frequency=frequency)
    job.run().refused(f"not finite at step {step}", "--learning_rate", code=1)
    assert job.saved_steps() == kept
    assert "NaN" not in (job.logs / "metrics.jsonl").read_text()


def test_a_rank_that_raises_is_the_only_traceback(job):
    outcome = job.run(ranks=2, eager=False, prepare=[faults.at_update(6, faults.raise_an_error, rank=1)])
    assert outcome.codes == [1, 1]
    assert "ZeroDivisionError: the first cause" in outcome.stderrs[1]
    assert "another rank has died or failed" in outcome.stderrs[0]
    assert "Traceback" not in outcome.stderrs[0]


def test_a_failed_horovod_op_is_not_taken_for_a_dead_rank(job):
    outcome = job.run(ranks=2, prepare=[faults.at_update(6, faults.sum_unequal_shapes, rank=None)])
    assert outcome.codes == [1, 1]
    assert "Mismatched ALLREDUCE tensor shapes" in outcome.stderr
    assert "has died" not in outcome.stderr


def _stall(action, rank):
    is_stalled = threading.Event()

    def report_progress():
        while True:
            if not is_stalled.is_set():
                watchdog.progress()
            time.sleep(0.1)

    def stall():
        is_stalled.set()
        if rank in (None, launched_as()[0]):
            action()
            is_stalled.clear()

    threading.Thread(target=report_progress, daemon=True).start()
    faults.at_update(6, stall, rank=None)()


def stalling(action, rank=0):
    """Does `action` at update 6. Only from there can the job seem stalled, so a short timeout is safe under load."""
    return partial(_stall, action, rank)


@pytest.mark.parametrize(("ranks", "timeout"), [(1, 3), (2, 6)])
def test_a_hang_ends_at_the_stall_timeout_and_shows_where(job, ranks, timeout):
    outcome = job.run(ranks=ranks, eager=False, stall_timeout=timeout, prepare=[stalling(faults.hang, rank=ranks - 1)])
    assert outcome.codes == [1] * ranks
    assert outcome.stderr.count(f"made no progress for {timeout} s") == 1
    assert "in hang" in outcome.stderrs[-1]


def test_a_hang_that_holds_the_gil_ends_too_and_shows_where(job):
    report = job.prefix / "failure.json"
    hang = stalling(faults.hang_with_the_gil)
    outcome = job.run(stall_timeout=3, prepare=[hang], environment={FAILURE_FILE_VARIABLE: str(report)})
    outcome.refused("made no progress for 3 s (--stall_timeout)", code=-signal.SIGKILL)
    assert "in hang_with_the_gil" in outcome.stderr
    assert "--stall_timeout" in Failure.read(report).message


@pytest.mark.slow
def test_a_frozen_rank_is_given_up_on(job):
    freeze = faults.at_update(7, faults.send(signal.SIGSTOP), rank=1)
    ranks = job.start(ranks=2, stall_timeout=12, prepare=[freeze])
    ranks.wait_for("It was waiting for the others")
    ranks.processes[1].kill()  # as the launcher does once rank 0 has failed
    assert ranks.wait().codes[0] == 1


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_job_that_is_suspended_for_longer_than_the_stall_timeout_goes_on(job, size):
    ranks = job.start(ranks=size, stall_timeout=4, prepare=[stalling(faults.freeze_and_wake_slowly, rank=None)])
    processes = ranks.wait_until_frozen()
    time.sleep(4.5)
    for each in processes:
        each.resume()
    ranks.wait().succeeded()
    assert job.saved_steps()[-1] == 8


@pytest.mark.slow
def test_slow_work_on_rank_0_outlasts_gloos_timeout_and_keeps_the_lease(job):
    environment = {"HOROVOD_GLOO_TIMEOUT_SECONDS": "1", "SQUAD_JOB_LEASE_SECONDS": "3"}
    go_on = job.prefix / "go-on"
    prepare = [faults.slow_download_and_callback, faults.in_save(8, partial(wait_until, go_on.exists))]
    slow = job.start(ranks=2, environment=environment, prepare=prepare)
    slow.wait_for("step=7")
    job.run(environment=environment).refused("Another job")
    go_on.touch()
    slow.wait().succeeded()


def test_a_checkpoint_folder_that_vanishes_is_made_again(job):
    job.run(prepare=[faults.at_update(6, partial(shutil.rmtree, job.checkpoints))]).succeeded()
    assert job.saved_steps() == [8]


def test_a_run_never_writes_over_the_model_that_it_starts_from(job):
    job.run(model=job.checkpoint(6), restart=True).refused("would write over --model")
    job.run(output_dir=job.flags["model"], overwrite_output_dir=True).refused("would write over --model")


def test_the_jobs_own_folders_may_lie_in_the_output_folder(job):
    (job.prefix / "stderr").rename(job.prefix / "logs" / "stderr")
    (job.prefix / "lost+found").mkdir()
    job.stderr_folder = job.prefix / "logs" / "stderr"
    assert "Resuming from step 6" in job.run(output_dir=job.prefix).succeeded().stderr


@pytest.mark.slow
def test_running_out_of_memory_gives_the_flags_that_keep_the_run(new_job, tmp_path):
    # The attention scores alone need 17 GB, and all else little, so one allocation fails and Python keeps its room.
    model = tiny.save_model(tmp_path / "model", "bert", layers=1, positions=8192)
    long = tiny.write_squad(tmp_path / "long.json", ("b " * 8180, ("a", "b")))
    job = new_job(
        model=model, train_file=long, max_seq_length=8192, eager=False, per_gpu_batch_size=16, batching="padded"
    )
    job.run(prepare=[faults.at_update(0, faults.cap_memory)]).refused(
        "out of memory at step 1", "--per_gpu_batch_size 8 --gradient_accumulation_steps 2", code=1
    )
