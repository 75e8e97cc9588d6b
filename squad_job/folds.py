"""Describes the runs that --folds makes, and advises it where too few questions were held out."""

import shlex
from dataclasses import replace
from pathlib import Path

from squad_job.config import Config
from squad_job.config.groups import NOT_WITH_FOLDS
from squad_job.config.roles import changed_settings
from squad_job.data.selection import Selection
from squad_job.data.splits import Split, groups_of
from squad_job.runs.overrides import UserOverrides
from squad_job.runs.paths import RunPaths

_USUAL_FOLDS = 5
_MOST_QUESTIONS = 5000  # With more, the cheaper cure is to hold more out.


def fold_settings(config: Config, paths: RunPaths, number: int) -> Config:
    """Returns the settings of one fold. Its model goes beside the checkpoints, on the disk that outlasts the job."""
    name = f"{paths.run_name}-fold{number}"
    folders = {"output_dir": paths.checkpoint_dir / name, "logging_dir": paths.logging_dir / f"fold{number}"}
    unset = ("folds", "max_train_samples", "resume_from_checkpoint", "profile_steps", "calibration", "min_confidence")
    changes = {key: str(folder) for key, folder in folders.items()} | dict.fromkeys(unset)
    return replace(config, run_name=name, save_total_limit=1, log_model=False, **changes)  # type: ignore[arg-type]


def fold_overrides(overrides: UserOverrides, fold: Split) -> UserOverrides:
    return replace(overrides, train_examples=fold.train, eval_examples=fold.held_out)


def advice_to_use_folds(config: Config, selection: Selection, *, as_command: bool) -> str | None:
    """Says how to score every labelled question, if that would at least double them, and they are few."""
    held_out = next(iter(selection.held_out.values()))
    labelled = [each for each in (*selection.train, *held_out) if each.labelled and not each.is_copy]
    is_as_asked = config.folds or config.max_train_samples or config.max_eval_samples or not config.validation_split
    if is_as_asked or len(labelled) > _MOST_QUESTIONS:
        return None
    if 2 * len(held_out) > len(labelled) or (count := min(len(set(groups_of(labelled).values())), _USUAL_FOLDS)) < 2:
        return None
    opening = f"Only {len(held_out)} questions were scored. To score all {len(labelled)}, and still train on them,"
    is_one_set = [name for name, own in selection.held_out.items() if not own[0].is_copy] == [""]
    if not (as_command and is_one_set and config.train_file):
        return f"{opening} give them all as training data, and set folds to {count}."
    dropped = (*NOT_WITH_FOLDS, "validation_split", "run_name", "logging_dir")
    flags = {name: value for name, value in changed_settings(config).items() if name not in dropped}
    flags |= {"train_file": (*config.train_file, *config.validation_file), "folds": count}
    if config.output_dir:
        flags["output_dir"] = f"{Path(config.output_dir)}-folds"
    listed = {name: value if isinstance(value, tuple) else [value] for name, value in flags.items()}
    words = [str(word) for name, own in listed.items() for word in (f"--{name.removesuffix('_name_or_path')}", *own)]
    return f"{opening} run: squad-job {shlex.join(words)}"
