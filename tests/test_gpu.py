"""What only a GPU can show. These run the job from `.venv`, which is the environment that has CUDA."""

import os
import shutil
import subprocess

import pytest

from tests.harness import ROOT, TIMEOUT, assert_same_tensors

pytestmark = pytest.mark.gpu


def on_the_gpu(*words):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "0"}
    command = [ROOT / ".venv/bin/python", "-m", "squad_job", *words]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_fast_paths_agree_with_the_stock_model():
    printed = on_the_gpu("doctor", "--self_test").stdout
    assert "CPU only" not in printed
    assert [line.split()[:2] for line in printed.splitlines()[-3:]] == [["ok", "packed"]] * 3


def test_a_gpu_trains_the_same_model_as_a_cpu(new_job):
    cpu, gpu = new_job(), new_job(tuned=True)
    cpu.run().succeeded()
    on_the_gpu(*gpu.words())
    assert gpu.series("train_loss") == pytest.approx(cpu.series("train_loss"), abs=1e-4)
    assert gpu.result("train_results.json")["batching"] == "packed"


def test_a_deterministic_run_in_mixed_precision_resumes_bit_for_bit(new_job):
    calm, job = (new_job(tuned=True, precision="auto", full_determinism=True, checkpoint_frequency=4) for _ in range(2))
    on_the_gpu(*calm.words())
    shutil.copytree(calm.checkpoint(4), job.checkpoint(4))
    assert "Resuming from step 4" in on_the_gpu(*job.words()).stderr
    assert_same_tensors(job.output / "model.safetensors", calm.output / "model.safetensors")
