"""A run's plan, which plain functions make."""

import json

from tests.harness import python

PROGRAM = """
import json, sys
from squad_job import Config
from squad_job.model.source import open_source
from squad_job.plan import RunRequest, find_run, make_plan
from squad_job.runs.code_identity import CodeIdentity
from squad_job.runs.lineage import Lineage

request = RunRequest(config := Config(**json.loads(sys.argv[1])))
source = open_source(config)
found = find_run(config, source, CodeIdentity.of(request.overrides, config), None, ranks=8)
plan = make_plan(request, found, source, Lineage.of(config, source), request.read)
decided = [str(plan.paths.output_dir), plan.task_class.name, plan.settings.version_2_with_negative]
print(json.dumps([*decided, plan.questions.train.questions, sorted({"tensorflow", "horovod"} & set(sys.modules))]))
"""


def test_a_plan_is_made_without_tensorflow_or_ranks(job, monkeypatch):
    monkeypatch.setenv("USE_TF", "0")  # Or transformers would import it.
    monkeypatch.setenv("USE_TORCH", "0")
    flags = job.flags | {"model_name_or_path": job.flags.pop("model")}
    settings = json.dumps({name: str(value) for name, value in flags.items() if name != "model"})
    assert python("-c", PROGRAM, settings).json == [str(job.output), "extractive", True, 102, []]
