"""What a GPU user's install asks for. `make test-nccl` compiles it."""

import configparser
import os
import re
import subprocess

import pytest
from packaging.requirements import Requirement

from squad_job.cli import doctor
from squad_job.runtime import devices, stack
from tests.harness import ROOT


def test_the_images_for_ubuntu_24_have_nccl_and_a_sound_ptxas():
    versions = re.findall(r"nvidia/cuda:([\d.]+)-\w+-ubuntu24", (ROOT / "docker/Dockerfile").read_text())
    assert len(versions) == 2
    assert set(versions) in ({"12.6.3"}, {"12.8.1"}, {"12.9.1"})


def bounds(package, section="options", listing="install_requires"):
    """What setup.cfg asks of `package`, by environment marker."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    wanted = map(Requirement, setup[section][listing].strip().splitlines())
    return {str(each.marker): each.specifier for each in wanted if each.name == package}


def test_the_gpu_extra_asks_for_the_tensorflow_that_the_package_does():
    assert bounds("tensorflow", "options.extras_require", "gpu") == bounds("tensorflow") != {}


def test_the_package_and_the_doctor_shut_out_the_numpy_that_breaks_the_current_tensorflow():
    [allowed] = bounds("numpy").values()
    assert "2.6.0" not in allowed
    assert Requirement(doctor._CURRENT_NUMPY).specifier == allowed


def plan_on_a_gpu_machine(folder, target, gpus, **variables):
    listing = "".join(f"GPU {n}: NVIDIA H100 (UUID: GPU-{n})\\n" for n in range(gpus))
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'\n")
    (folder / "nvidia-smi").chmod(0o755)
    environment = {"PATH": f"{folder}:{os.environ['PATH']}"} | variables
    return subprocess.check_output(["make", "--dry-run", "--always-make", target], cwd=ROOT, env=environment, text=True)


@pytest.mark.parametrize(("gpus", "ranks"), [(1, 1), (8, 2)])
def test_on_a_gpu_machine_the_demo_gets_cuda(tmp_path, gpus, ranks):
    plan = plan_on_a_gpu_machine(tmp_path, "demo", gpus)
    assert "setup.sh .venv gpu-job" in plan
    assert f"-np {ranks} " in plan
    assert "CUDA_VISIBLE_DEVICES" not in plan


@pytest.mark.parametrize(("visible", "ranks"), [("3", 1), ("0,1", 2)])
def test_the_demo_counts_only_the_gpus_that_it_may_use(tmp_path, visible, ranks):
    assert f"-np {ranks} " in plan_on_a_gpu_machine(tmp_path, "demo", 8, CUDA_VISIBLE_DEVICES=visible)


def test_on_a_gpu_machine_the_tests_build_the_jobs_environment_too(tmp_path):
    assert "setup.sh .venv gpu-job" in plan_on_a_gpu_machine(tmp_path, "test", 1)


def test_on_a_gpu_machine_the_benchmarks_peer_has_an_environment_of_its_own(tmp_path):
    plan = plan_on_a_gpu_machine(tmp_path, "bench", 1)
    assert "setup.sh .venv gpu-job" in plan
    assert "setup.sh .venv-tests tests" in plan
    assert ".venv/bin/python -m benchmarks.speed --peer_python .venv-tests/bin/python" in plan


@pytest.mark.parametrize(
    ("capability", "is_current", "status"), [((9, 0), False, "warning"), ((8, 9), False, "ok"), ((10, 0), True, "ok")]
)
def test_the_doctor_advises_the_current_stack_for_an_h100(monkeypatch, capsys, capability, is_current, status):
    monkeypatch.setattr(devices, "start", lambda: None)
    monkeypatch.setattr(devices, "compute_capability", lambda: capability)
    monkeypatch.setattr(stack, "IS_CURRENT", is_current)
    monkeypatch.setattr(doctor.shutil, "which", lambda _: None)
    assert doctor._run({"devices": doctor._devices}) == []
    line = capsys.readouterr().out
    assert (line.split()[0], "STACK=current" in line) == (status, status == "warning")
