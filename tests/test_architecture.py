"""What the checker of layers in `make lint` cannot see."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import ROOT, python

# Runs commands in turn, and prints the modules that have been imported by the end of each.
PRINTING_MODULES = """
import json, sys
from squad_job.cli import dispatch, run_as_program

def modules_after(words):
    dispatch(words)
    return list(sys.modules)

run_as_program(lambda: [modules_after(words) for words in json.loads(sys.argv[1])])
"""


def test_our_own_architectures_need_no_model_class_of_transformers_and_predict_needs_no_training(job):
    job.flags |= {"total_steps": 1, "eager": True, "max_eval_samples": 1}
    job.run().succeeded()
    predict = ["predict", "--model", str(job.output), "--question", "Who?", "--context", "We do.", "--eager"]
    predicting, training = python("-c", PRINTING_MODULES, json.dumps([predict, job.words(run_name="again")])).json
    assert "squad_job.training.loop" in training
    assert [name for name in predicting if name.startswith("squad_job.training")] == []
    assert [name for name in training + predicting if name.startswith("transformers.") and "modeling_tf" in name] == []


@pytest.mark.parametrize(
    ("file", "code"),
    [("data/order.py", "import squad_job.training"), ("new.py", ""), ("tasks/base.py", "import horovod")],
)
def test_the_checker_of_layers_can_fail(tmp_path, file, code):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    with (shutil.copytree(ROOT / "squad_job", tmp_path / "squad_job") / file).open("a") as changed:
        changed.write(code)
    checker = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    checked = subprocess.run(checker, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 1
    assert f"squad_job.{file.removesuffix('.py').replace('/', '.')}" in checked.stdout


@pytest.mark.parametrize(
    "imports",
    [
        "import squad_job; from transformers import TFBertForQuestionAnswering",
        "import tensorflow; from transformers import TFBertForQuestionAnswering; import squad_job",
    ],
)
def test_keras_works_in_either_import_order(imports):
    code = (
        f"import os; os.environ['USE_TF'] = '1'; {imports}; import squad_job.training.optimizer as o; o.tf.keras.layers"
    )
    environment = {"PATH": sys.prefix + "/bin"}
    python("-c", code, env=environment).succeeded()
