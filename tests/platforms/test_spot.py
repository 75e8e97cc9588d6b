"""Spot interruptions, with no notice, under an agent that syncs late, out of order and without renames."""

import re
import signal

import psutil
import pytest

from squad_job.model.files.manifest import damage_in
from tests import faults
from tests.harness import assert_same_tensors, wait_until
from tests.platforms.sync_agent import SyncAgent

RUN = {"total_steps": 12, "checkpoint_frequency": 2, "save_total_limit": 1, "eager": True}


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
    stderr = job.run(**options).succeeded().stderr
    agent.upload()
    agent.lose_the_instance()
    assert "Resuming from step 6" in stderr
    assert "locked" not in stderr
    assert whole_in_bucket()[-1] == 12
    assert [path.name for path in bucket.iterdir() if path.suffix != ".ckpt"] == []
    assert_same_tensors(job.output / "model.safetensors", calm.output / "model.safetensors")
