"""Runs a search with Optuna: TPE chooses each trial's values and successive halving prunes, in a SQLite study."""

import sqlite3
import warnings
from contextlib import closing
from typing import Any

from squad_job.runtime.plugins import import_extra
from squad_job.search.space import Choice, Range
from squad_job.search.trial import Search, Trial, TrialRun

STUDY = "study.db"


def require_installed() -> Any:
    return import_extra("optuna", "optuna", "Searching with Optuna")


def run_trials(search: Search, scheduler: str) -> None:
    optuna = require_installed()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    states = optuna.trial.TrialState
    # The path is not put in the URL, where a ? or a % has another meaning.
    connect = {"creator": lambda: sqlite3.connect(search.folder / STUDY, check_same_thread=False)}
    study = optuna.create_study(
        storage=optuna.storages.RDBStorage(f"sqlite:///{STUDY}", engine_kwargs=connect),
        study_name="squad_job",
        direction="maximize" if search.maximise else "minimize",
        pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=20, reduction_factor=2),
        load_if_exists=True,
    )
    while (interrupted := study.get_trials(states=[states.RUNNING])) or len(study.trials) < search.n_trials:
        number = interrupted[0].number if interrupted else len(study.trials)
        # Seeded for each trial, so that a search which is killed tries the same values as one that is not.
        study.sampler = optuna.samplers.TPESampler(n_startup_trials=5, seed=(search.seed + number) % 2**32)
        asked = optuna.trial.Trial(study, interrupted[0]._trial_id) if interrupted else study.ask()
        trial = search.trial(number, {name: _suggest(asked, name, values) for name, values in search.space.items()})
        if trial.state == "running":
            _run(search, trial, asked)
        if trial.state == "finished":
            study.tell(asked, trial.value)
        else:
            study.tell(asked, state=states.PRUNED if trial.state == "pruned" else states.FAIL)


def _suggest(asked: Any, name: str, values: Choice | Range) -> Any:
    if isinstance(values, Range):
        suggest = asked.suggest_int if values.whole else asked.suggest_float
        return suggest(name, values.low, values.high, log=values.log)
    labels = [" ".join(value) if isinstance(value, list) else value for value in values.values]
    return values.values[labels.index(asked.suggest_categorical(name, labels))]


def _run(search: Search, trial: Trial, asked: Any) -> None:
    """Trains a trial until it ends or Optuna prunes it. `asked` is Optuna's object for the same trial."""
    with closing(TrialRun(search, trial)) as run:
        while report := run.next_report():
            _, percent, value = report
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Two evaluations of a long run can fall in one percent.
                asked.report(value, int(percent))
            if asked.should_prune():
                break
    if trial.state == "running":
        search.end(trial, "pruned")
