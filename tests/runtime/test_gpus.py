import sys

import pytest

from squad_job.runtime import gpus

TWO = "NVIDIA H100 80GB HBM3, 580.1.1, 81559\nNVIDIA A10, 580.1.1, 23028\n"
KINDS = ["NVIDIA A10, 580.1.1", "NVIDIA H100 80GB HBM3, 580.1.1"]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (TWO, (2, 81559 << 20, KINDS)),
        (f"Unable to determine the device handle for GPU2: Unknown Error\n{TWO}", (2, 81559 << 20, KINDS)),
        ("NVIDIA GB10, 580.1.1, [N/A]\n", (1, sys.maxsize, ["NVIDIA GB10, 580.1.1"])),
        ("No devices were found\n", (0, sys.maxsize, [])),
        (None, (0, sys.maxsize, [])),
    ],
)
def test_one_query_gives_the_count_the_memory_and_the_kinds(tmp_path, monkeypatch, request, output, expected):
    if output:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho >> '{tmp_path}/calls'\nprintf '{output}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpus._gpus.cache_clear()
    request.addfinalizer(gpus._gpus.cache_clear)
    assert (gpus.count_gpus(), gpus.largest_gpu_memory(), gpus.gpu_kinds()) == expected
    assert not output or (tmp_path / "calls").read_text() == "\n"
