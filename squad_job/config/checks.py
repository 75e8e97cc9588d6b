"""Refuses settings that do not suit the way in which a job is run. `submit` calls these before any machine starts."""

from functools import partial

from squad_job.config import Config
from squad_job.config.groups import NOT_WITH_FOLDS
from squad_job.errors import InputError


def require_fit_for_elastic(config: Config) -> None:
    if config.folds:
        raise InputError("--folds needs a fixed number of ranks. Drop it, or run a job that is not elastic.")
    if config.overwrite_cache:
        raise InputError(
            "In an elastic job, each new rank would replace the windows that the others are reading. Give "
            "--overwrite_cache to the prepare command instead."
        )


def require_fit_for_folds(config: Config, *, has_train_examples: bool = False, has_eval_examples: bool = False) -> None:
    """Refuses --folds beside what needs a held-out set. A Python caller's examples stand for files."""
    if not config.folds:
        return
    if config.validation_file or has_eval_examples:
        raise InputError("--folds scores the training questions. Give the --validation_file as a further --train_file.")
    if not (config.train_file or has_train_examples):
        raise InputError("--folds needs a --train_file, as a --dataset has its own dev set. Give one, or drop --folds.")
    if name := next(filter(partial(getattr, config), NOT_WITH_FOLDS), None):
        raise InputError(f"With --folds, every question is scored, and the last run holds none out. Drop --{name}.")
