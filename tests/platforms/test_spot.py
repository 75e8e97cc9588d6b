"""Spot interruptions and stops, under an agent that syncs late, out of order and without renames."""

import logging
import re
import signal
import time

import psutil
import pytest

from squad_job.model.files.manifest import damage_in
from squad_job.runs.checkpoints.synced import SyncedCheckpointFolder
from tests import faults
from tests.harness import assert_same_tensors, wait_until
from tests.platforms.sync_agent import SyncAgent

RUN = {"total_steps": 12, "checkpoint_frequency": 2, "save_total_limit": 1, "eager": True, "max_eval_samples": 1}
RUN |= {"report_to": "none", "max_train_samples": 16}


@pytest.fixture(scope="module")
def calm(new_job):
    job = new_job(**RUN)
    job.run().succeeded()
    return job


@pytest.mark.parametrize("deletes", [True, False])
def test_a_run_survives_interruptions_and_the_bucket_never_loses_its_last_whole_checkpoint(new_job, calm, deletes):
    job = new_job(**RUN)
    local, bucket = job.prefix / "ml/checkpoints", job.prefix / "bucket"
    options = {"checkpoint_dir": local, "environment": {"SAGEMAKER_BASE_DIR": str(local.parent)}}

    def whole_in_bucket():
        return sorted(int(re.findall(r"\d+", path.name)[0]) for path in bucket.glob("*.ckpt") if not damage_in(path))

    def instance(uploads):
        """`uploads` has the share of its backlog that the agent clears at some steps. The last ends the instance."""
        agent, seen = SyncAgent(local, bucket, deletes=deletes), []
        ranks = job.start(prepare=[faults.at_update(step, faults.send(signal.SIGSTOP)) for step in uploads], **options)
        process = psutil.Process(ranks.processes[0].pid)
        for step, share in uploads.items():
            wait_until(lambda: process.status() == psutil.STATUS_STOPPED or not ranks.processes[0].is_alive())
            agent.upload(share)
            seen.append(whole_in_bucket()[-1:])
            assert len(list(local.glob("*.ckpt"))) <= 4, "the disk must not fill up meanwhile"
            process.kill() if step == max(uploads) else process.resume()
        stderr = ranks.wait().stderr
        agent.lose_the_instance()
        return seen, stderr

    assert instance({5: 0.5})[0] == [[]]
    seen, stderr = instance({3: 1.0, 5: 0.0, 7: 0.0, 9: 0.3})
    assert "so the run starts from step 0" in stderr
    assert seen == [[2]] * 4
    seen, stderr = instance({7: 1.0, 11: 0.5})
    assert "Resuming from step 2" in stderr
    assert seen == [[6], [6]]

    agent = SyncAgent(local, bucket, deletes=deletes)
    with agent.uploading(0.2):
        stderr = job.run(**options).succeeded().stderr
    agent.lose_the_instance()
    assert "Resuming from step 6" in stderr
    assert "locked" not in stderr
    assert whole_in_bucket()[-1] == 12
    assert [path.name for path in bucket.iterdir() if path.suffix != ".ckpt"] == []
    assert_same_tensors(job.output / "model.safetensors", calm.output / "model.safetensors")


@pytest.mark.parametrize("is_stopped", [True, False])
def test_a_job_ends_only_once_its_last_checkpoint_is_in_the_bucket(new_job, is_stopped):
    job = new_job(total_steps=8 if is_stopped else 1, eager=True, max_eval_samples=1)
    local, bucket = job.prefix / "ml/checkpoints", job.prefix / "bucket"
    agent = SyncAgent(local, bucket, deletes=True)
    environment = {"SAGEMAKER_BASE_DIR": str(local.parent)}
    stops = [faults.at_update(0, faults.send(signal.SIGTERM))] * is_stopped
    ranks = job.start(checkpoint_dir=local, environment=environment, prepare=stops)
    wait_until(lambda: list(local.glob("*/manifest.json")) or not ranks.processes[0].is_alive())
    agent.upload(0.5)
    ranks.wait_for("Waiting for SageMaker to upload")
    assert ranks.processes[0].is_alive()
    with agent.uploading(0.1):
        outcome = ranks.wait()
    agent.lose_the_instance()
    assert outcome.codes == [143 if is_stopped else 0]
    assert "has not confirmed" not in outcome.stderr
    (uploaded,) = bucket.iterdir()
    assert not damage_in(uploaded)


def test_the_wait_for_an_agent_that_never_answers_has_an_end(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("squad_job"), "propagate", True)
    checkpoints = SyncedCheckpointFolder(tmp_path, "run")
    checkpoints.write(1, lambda folder: (folder / "state.json").write_text("{}"))
    checkpoints.wait_for_uploads(time.monotonic() + 0.2)
    assert "a resume may start from an earlier one" in caplog.text
