import ast
import sys

import pytest

from tests.harness import ROOT, python

PACKAGE = ROOT / "squad_job"
BASICS = {
    "config",
    "errors",
    "extras",
    "files",
    "hush",
    "places",
    "secrets",
    "setting",
    "stack",
    "text",
    "version",
    "watchdog",
}
TRAINING = BASICS | {"cluster", "runtime", "data", "evaluation", "model", "training"}
MAY_IMPORT = {
    "data": BASICS,
    "evaluation": BASICS | {"data"},
    "model": BASICS | {"data"},
    "training": TRAINING,
    "tasks": TRAINING,
    "methods": TRAINING | {"tasks"},
    "tracking": BASICS | {"training"},
    "platforms": BASICS | {"cluster", "data", "flags", "runtime", "training"},
    "search": TRAINING | {"flags", "platforms"},
    "xla_cache": BASICS | {"runtime"},
    "trainer": TRAINING | {"search"},
    "commands": TRAINING | {"methods", "platforms", "program", "tasks", "trainer"},
    **dict.fromkeys(BASICS, BASICS),
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def importers_of(prefix):
    paths = [path for path in PACKAGE.rglob("*.py") if any(name.startswith(prefix) for name in imports_of(path))]
    return {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in paths}


@pytest.mark.parametrize("part", [path.stem for path in PACKAGE.iterdir() if not path.name.startswith(("_", "py."))])
def test_imports_point_one_way(part):
    users = importers_of(f"squad_job.{part}") - {part}
    assert [user for user in users if part not in MAY_IMPORT.get(user, {part})] == []


def test_one_module_knows_horovod():
    assert importers_of("horovod") == {"cluster"}


def test_data_evaluation_and_platforms_need_no_tensorflow():
    assert not importers_of("tensorflow") & {"data", "evaluation", "platforms"}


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
