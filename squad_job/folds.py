"""Describes the runs that --folds makes, and advises it where too few questions were held out."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.config.groups import NOT_WITH_FOLDS
from squad_job.config.roles import changed_settings
from squad_job.data.selection import Selection
from squad_job.data.splits import groups_of
from squad_job.errors import count_of
from squad_job.evaluation.results import Results, joined
from squad_job.evaluation.verdict import FAILED
from squad_job.runs.lineage import LIMITS
from squad_job.runs.outputs import own_record
from squad_job.runs.paths import RunPaths, fold_name

_NOT_FOR_A_FOLD = (
    "folds",
    "max_train_samples",
    "resume_from_checkpoint",
    "profile_steps",
    "calibration",
    "min_confidence",
)
_FROM_THE_DATA = (*LIMITS, "version_2_with_negative")  # All the folds must answer as the last run will.
_USUAL_FOLDS = 5
_MOST_QUESTIONS = 5000  # With more, the cheaper cure is to hold more out.


def fold_settings(asked: Config, resolved: Config, paths: RunPaths, number: int) -> Config:
    """Returns the settings of one fold. Its model goes beside the checkpoints, on the disk that outlasts the job."""
    name = fold_name(paths.run_name, number)
    changes: dict[str, Any] = dict.fromkeys(_NOT_FOR_A_FOLD)
    changes |= {each: getattr(resolved, each) for each in _FROM_THE_DATA}
    changes["max_seq_length"] = int(resolved.max_seq_length)  # A default would follow the fold's own prompts.
    changes |= {"output_dir": paths.checkpoint_dir / name, "logging_dir": paths.logging_dir / f"fold{number}"}
    changes |= {"overwrite_output_dir": True, "restart": asked.restart and number == 1}
    return replace(asked, run_name=name, save_total_limit=1, log_model=False, **changes)


def failures_of(folds: Sequence[RunPaths]) -> list[str]:
    """Returns a warning for each fold whose training has failed. The last run has no held-out loss to judge by."""
    warnings = (
        (n, each) for n, paths in enumerate(folds, 1) for each in own_record(paths).get("training_warnings", ())
    )
    return [f"Fold {number}: {warning}" for number, warning in warnings if warning.startswith(FAILED)]


def joined_answers(
    by_fold: Sequence[Mapping[str, Results]], selection: Selection, failures: list[str]
) -> dict[str, Results]:
    """Joins the folds' answers to each set. The first set carries the `failures`, as its caveats."""
    return {
        name: replace(joined([own[name] for own in by_fold if name in own], examples), caveats=[] if name else failures)
        for name, examples in selection.held_out.items()
    }


def advice_to_use_folds(config: Config, selection: Selection, *, as_command: bool) -> str | None:
    """Says how to score every labelled question, if that would at least double them, and they are few."""
    held_out = next(iter(selection.held_out.values()))
    labelled = [each for each in (*selection.train, *held_out) if each.labelled and not each.is_copy]
    is_as_asked = config.folds or config.max_train_samples or config.max_eval_samples or not config.validation_split
    if is_as_asked or len(labelled) > _MOST_QUESTIONS:
        return None
    if 2 * len(held_out) > len(labelled) or (count := min(len(set(groups_of(labelled).values())), _USUAL_FOLDS)) < 2:
        return None
    scored = count_of(len(held_out), "question")
    opening = f"The scores rest on only {scored}. To score all {len(labelled):,}, and still train on them,"
    is_one_set = [name for name, own in selection.held_out.items() if not own[0].is_copy] == [""]
    if not (as_command and is_one_set and config.train_file):
        return f"{opening} give them all as training data, and set folds to {count}."
    dropped = (*NOT_WITH_FOLDS, "validation_split", "run_name", "logging_dir")
    flags = {name: value for name, value in changed_settings(config).items() if name not in dropped}
    flags |= {"train_file": (*config.train_file, *config.validation_file), "folds": count}
    if config.output_dir:
        folder = Path(config.output_dir)
        flags["output_dir"] = f"{folder if folder.name.strip('.') else folder.resolve()}-folds"
    words = ["squad-job"]
    for name, value in flags.items():
        words += ["--model" if name == "model_name_or_path" else f"--{name}"]
        words += map(str, value if isinstance(value, tuple) else [value])
    return f"{opening} run: {shlex.join(words)}"
