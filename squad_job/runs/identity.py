"""Builds the record that identifies a run, in its checkpoints and its output folder."""

import json
from typing import TYPE_CHECKING, Any

from squad_job.config import Config
from squad_job.config.roles import saved_settings, settings_with_role
from squad_job.data.prompts.chat import Chat
from squad_job.data.question_sets import QuestionSets
from squad_job.model.config_fields import decisive_fields
from squad_job.model.files.record import RunRecord
from squad_job.model.source import Source
from squad_job.runs.code_identity import CodeIdentity
from squad_job.runs.migrate import DATA_RULES
from squad_job.runs.paths import RunPaths, default_run_name
from squad_job.runtime.files import fingerprint
from squad_job.tasks.base import task_name_of

if TYPE_CHECKING:  # It imports TensorFlow, which scoring an ONNX export does without.
    from squad_job.model.weights import Model


def describe_run(
    settings: Config,
    code: CodeIdentity,
    paths: RunPaths,
    source: Source,
    model: "Model",
    data: QuestionSets,
    method_contents: dict[str, Any],
) -> RunRecord:
    """Returns a run's record. `course` has all that decides what the model learns, and `judging` only its scores.

    Files count by their content, so they may move.
    """
    assert data.train
    overrides = code.overrides
    train_flag = "train_file" if settings.train_file else "dataset"
    train_name = " ".join(settings.train_file) or settings.dataset
    train_name = train_name if overrides.train_examples is None else "train_examples"
    contents = {
        "model": content("model_name_or_path", source.name, model.digest()),
        "tokenizer": content("tokenizer_name", settings.tokenizer_name or source.name, source.encoder.behaviour),
        "training data": content(train_flag, f"{train_name}, {data.train.questions} questions", data.train.digest),
    }
    if isinstance(chat := source.wrapping, Chat):
        after = chat.after + (chat.closing if settings.close_reasoning else "")
        contents["chat template"] = contents["tokenizer"] | {"sha256": fingerprint([chat.before, after])}
    held_out_name = " ".join(settings.validation_file) or train_name
    held_out = held_out_content(held_out_name if overrides.eval_examples is None else "eval_examples", data)
    course = {"task": task_name_of(source, settings.task)} | settings_with_role(settings, "course")
    record = {
        "run_name": paths.run_name,
        "default_name": default_run_name(settings),
        "output_dir": str(paths.output_dir.absolute()),
        "base_model": {"name": source.name, "revision": source.revision},
        "course": course | contents | method_contents | code.course,
        "judging": settings_with_role(settings, "judging") | {"validation data": held_out} | code.judging,
        "code": code.to_json(),
        "settings": saved_settings(settings),
        "asked_batch_size": settings.per_gpu_batch_size,  # `settings` will say what ran.
        "architecture": decisive_fields(model.config.to_dict()),
        "data_rules": DATA_RULES,
    }
    return json.loads(json.dumps(record))  # As it will be read back.


def held_out_content(name: str, data: QuestionSets) -> dict[str, str]:
    questions = sum(each.questions for each in data.held_out)
    return content("validation_file", f"{name}, {questions} questions", data.held_out_digest)


def content(flag: str, name: str, digest: str) -> dict[str, str]:
    """Returns a record's entry for an input. Only the hash is compared: the flag and the name are for messages."""
    return {"flag": flag, "name": name, "sha256": digest}
