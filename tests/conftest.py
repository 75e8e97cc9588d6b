import ctypes
import gc
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TF_CPP_MIN_LOG_LEVEL": "3", "TOKENIZERS_PARALLELISM": "false"}
os.environ.setdefault(
    "CUDA_VISIBLE_DEVICES", ""
)  # Tests marked `gpu` choose their own. Several ranks cannot share a GPU.
# The tests already run side by side, and a library's idle threads would spin.
os.environ |= {"OMP_NUM_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1"}
# Fully optimised machine code takes XLA half as long again, which a tiny run never earns back. `make test-slow` has it.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each process that a test starts would compile the package again.
# No test may reach the real site, a cloud or its metadata service.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1", "RAY_USAGE_STATS_ENABLED": "0"}
os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
os.environ |= {"WANDB_BASE_URL": "http://127.0.0.1:9", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_MACHINE_INFO": "true"}
os.environ |= {"COMET_URL_OVERRIDE": "http://127.0.0.1:9/", "COMET_ERROR_TRACKING_ENABLE": "false"}
os.environ |= {"COMET_AUTO_LOG_ENV_DETAILS": "false", "COMET_AUTO_LOG_ENV_CLOUD": "false"}
os.environ["SQUAD_JOB_DATA_URL"] = "http://127.0.0.1:9"

from tests import harness, tiny

gc.set_threshold(200_000, 20, 50)  # Each collection searches all that TensorFlow and PyTorch have imported.
settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    has_gpu = shutil.which("nvidia-smi") and b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="it needs a GPU"))
        if "machines" in item.fixturenames:  # They make and remove one mount point, so they must take turns.
            item.add_marker(pytest.mark.xdist_group("machines"))


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("SQUAD_JOB_TEST_DATA", harness.ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"the real data sets are not in {folder} (set SQUAD_JOB_TEST_DATA)")
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("tiny-bert"), "bert", layers=1)


@pytest.fixture(scope="module")
def new_job(request, tiny_model, tmp_path_factory):
    """A module that is about a run's files or messages, and not its step, saves the tracing with `EAGER = True`."""
    usual = {"model": tiny_model} | ({"eager": True} if getattr(request.module, "EAGER", False) else {})
    return lambda **flags: harness.Job(tmp_path_factory.mktemp("job"), **usual | flags)


@pytest.fixture
def job(new_job):
    return new_job()


@pytest.fixture
def forking(monkeypatch):
    """Applies `harness.forking` to the processes that a test starts."""
    for name, value in harness.forking().items():
        monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def _no_process_outlives_its_test():
    yield
    harness.kill_leftovers()


def pytest_runtest_logfinish():
    """Published models leave gigabytes in cycles and in malloc's reserve, which a later test's processes need."""
    if psutil.Process().memory_info().rss > 3e9:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture(scope="session")
def others(tmp_path_factory):
    """Two more models that share the tiny one's tokenizer."""
    folder = tmp_path_factory.mktemp("others")
    return [tiny.save_model(folder / kind, kind, layers=1, seed=n) for n, kind in enumerate(["bert", "distilbert"], 1)]
