"""Builds the record that identifies a run, and compares two records to decide whether a command may resume one."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from squad_job.config import Config
from squad_job.config.roles import saved_settings, settings_with_role
from squad_job.data.chat import Chat
from squad_job.data.question_sets import QuestionSets
from squad_job.errors import InputError
from squad_job.model.files.record import RunRecord
from squad_job.model.model_types import decisive_fields, edits_between
from squad_job.model.source import Source
from squad_job.runs.code_identity import CodeIdentity
from squad_job.runs.migrate import CURRENT_DEFAULTS, DATA_RULES, excused_entries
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
    """Returns a run's record. Files count by their content, so they may move."""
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
    if data.folds_digest:
        contents["split into folds"] = content("group_column", settings.group_column or "default", data.folds_digest)
    if isinstance(chat := source.wrapping, Chat):
        after = chat.after + (chat.closing if settings.close_reasoning else "")
        contents["chat template"] = contents["tokenizer"] | {"sha256": fingerprint([chat.before, after])}
    held_out_name = " ".join(settings.validation_file) or train_name
    held_out = held_out_content(held_out_name if overrides.eval_examples is None else "eval_examples", data)
    training = {"task": task_name_of(source, settings.task)} | settings_with_role(settings, "course")
    record = {
        "run_name": paths.run_name,
        "default_name": default_run_name(settings),
        "output_dir": str(paths.output_dir.absolute()),
        "base_model": {"name": source.name, "revision": source.revision},
        "course": training | contents | method_contents | code.course,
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


@dataclass(frozen=True)
class ResumeRules:
    """Says how strictly an earlier run of the same name must match."""

    exact_match_only: bool = False  # Any other batch size or scoring setting makes it another run.
    may_change: frozenset[str] = frozenset()  # as population-based training does in mid-run
    defaults_version: int = CURRENT_DEFAULTS  # of a new run. A search's trials keep those that it began with.
    scores_again: bool = False  # A finished run is scored anew, if it still has a checkpoint.
    accepts_other_data: bool = False  # For this and the next, see `migrate.excused_entries`.
    inherited: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Comparison:
    """Has a sentence for each entry that differs between two records."""

    conflicts: dict[str, str]  # Any of these makes it another run.
    new_scoring: dict[str, str]  # the evaluation settings that have changed
    excused: dict[str, str]  # differences that an upgrade may have caused, and that are let through
    forgets_best: bool  # Scores from before cannot be compared with those to come.


def compare_runs(earlier: RunRecord, now: RunRecord, rules: ResumeRules) -> Comparison:
    """Compares the record of a checkpoint or an output folder with the command's own."""
    training = differences(earlier["course"], now["course"])
    evaluation = differences(earlier["judging"], now["judging"])
    model_edits = edits_between(earlier["architecture"], now["architecture"])
    may_differ = excused_entries(earlier, rules.inherited, accepts_other_data=rules.accepts_other_data)
    excused = {name: line for name, line in (training | evaluation).items() if name in may_differ}
    conflicts = {name: line for name, line in training.items() if name not in (*excused, *rules.may_change)}
    conflicts |= {f"model.{name}": line for name, line in model_edits.items()}
    new_scoring = {name: line for name, line in evaluation.items() if name not in excused}

    uses_scores = ("early_stopping_patience", "load_best_model_at_end")
    depends_on_scores = any(earlier["settings"].get(name) and now["settings"][name] for name in uses_scores)
    if rules.exact_match_only or (depends_on_scores and not earlier.get("finished")):
        conflicts |= new_scoring
    if rules.exact_match_only:
        name = "per_gpu_batch_size"
        conflicts |= differences({name: earlier["asked_batch_size"]}, {name: now["asked_batch_size"]})
    forgets_best = bool(evaluation.keys() - {"load_best_model_at_end"})  # Asking for the best model changes no score.
    return Comparison(conflicts, new_scoring, excused, forgets_best)


def require_same_job(running: RunRecord, own: RunRecord) -> None:
    """Refuses an elastic rank whose files or settings differ from the job's, as its collectives would differ too."""
    found = compare_runs(running, own, ResumeRules())
    if lines := differences(running["settings"], own["settings"]) | found.conflicts | found.new_scoring:
        listed = "".join(f"\n  {line}" for line in lines.values())
        raise InputError(f"Its input is not the running job's:{listed}\nGive all hosts the same files and flags.")


def differences(saved: dict[str, Any], current: dict[str, Any]) -> dict[str, str]:
    """Gives a sentence for each entry that differs, in a run's record or a search's. A missing setting had its default.

    The entry for an input is compared by its hash.
    """
    defaults = json.loads(json.dumps(vars(Config())))
    dropped = {name: None for name, value in saved.items() if _is_input(value) and name not in current}
    lines = {}
    for name, now in (current | dropped).items():
        before: Any = saved.get(name, defaults.get(name))
        inputs: list[Any] = list(filter(_is_input, (now, before)))
        if inputs:
            if len(inputs) == 1 or inputs[0]["sha256"] != inputs[1]["sha256"]:
                lines[name] = f"the {name} (--{inputs[0]['flag']}) was {_shown(before)}, and is now {_shown(now)}"
        elif before != now:
            lines[name] = f"{'--' * (name in defaults)}{name} was {_shown(before)}, and is now {_shown(now)}"
    return lines


def _is_input(entry: Any) -> bool:
    """Tells whether an entry stands for a file's content, as `content` makes it."""
    return isinstance(entry, dict) and "sha256" in entry


def _shown(value: Any) -> str:
    if _is_input(value):
        return f"{value['name']} (sha256 {value['sha256'][:8]})"
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    return "not set" if value is None else str(value)
