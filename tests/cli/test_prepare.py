import os
import shutil
import subprocess

import pytest

from tests import tiny
from tests.harness import ROOT, python


@pytest.mark.slow
def test_after_prepare_a_run_needs_neither_the_hub_nor_to_tokenize(job, tmp_path):
    repository = tmp_path / "hub" / "models--team--model"
    tiny.save_model(repository / "snapshots" / ("a" * 40), "bert", layers=1)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    prepared = python("-m", "squad_job", "prepare", *job.words(model="team/model"), env=environment)
    assert prepared.json["revision"] == "a" * 40
    assert f"{tiny.TRAIN} is not under" in prepared.stderr

    shutil.rmtree(tmp_path / "hub")
    words = job.words(model="team/model", cache_dir=tmp_path / "elsewhere")
    assert "Tokenizing" not in python("-m", "squad_job", *words, env=environment).succeeded().stderr
    assert job.result("squad_job.json")["base_model"] == {"name": "team/model", "revision": "a" * 40}


@pytest.mark.slow
def test_a_checkpoint_resumes_on_the_other_tensorflow(new_job):
    pythons = [ROOT / venv / "bin/python" for venv in (".venv", ".venv-current")]
    if not all(path.exists() for path in pythons):
        pytest.skip("needs the environments of both make test and make test-current")
    flags = {"checkpoint_frequency": 4, "weight_decay": 0.1}
    calm = new_job(**flags)
    calm.run().succeeded()
    for first, second in (pythons, pythons[::-1]):
        job = new_job(**flags)
        subprocess.run([first, "-m", "squad_job", *job.words()], check=True)
        for folder in (job.output, job.checkpoint(8)):
            shutil.rmtree(folder)
        resumed = subprocess.run([second, "-m", "squad_job", *job.words()], check=True, capture_output=True, text=True)
        assert "Resuming from step 4" in resumed.stderr
        assert job.series("train_loss") == pytest.approx(calm.series("train_loss"), abs=1e-4)
