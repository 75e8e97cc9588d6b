"""Runs a search with Ray Tune on this machine: ASHA, or population-based training from our checkpoints.

Ray's own resume loads pickles. So a killed search goes on from its trials' records, in a new Tune experiment.
"""

import json
import logging
import os
import random
import shutil
import signal
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

from squad_job.errors import InputError, JobError, Terminated
from squad_job.runtime.gpus import count_gpus
from squad_job.runtime.log import start_log
from squad_job.runtime.plugins import import_extra
from squad_job.search.space import Choice, Range, Space
from squad_job.search.trial import Search, TrialRun, inherit_checkpoint

# The settings that can change in mid-run.
_MUTABLE = {"learning_rate", "end_learning_rate", "poly_power", "weight_decay", "max_grad_norm", "dropout"}
_MUTABLE |= {"adam_beta1", "adam_beta2", "adam_epsilon", "warmup_steps", "warmup_ratio"}
_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on loopback.
    "RAY_memory_monitor_refresh_ms": "0",  # On a full host it would kill our small actors, and not the trials.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
}


def require_installed() -> Any:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    return import_extra("ray.tune", "ray", "Searching with Ray Tune")


def require_mutable(space: Space) -> None:
    if not space.keys() & _MUTABLE:
        raise InputError(
            f"Population-based training needs a setting that can change in mid-run: {', '.join(sorted(_MUTABLE))}."
        )


def run_trials(search: Search, scheduler: str) -> None:
    tune = require_installed()
    import ray

    trials = []
    for number in range(search.n_trials):
        generator = random.Random(f"{search.seed} {number}")
        trials.append(search.trial(number, {name: values.draw(generator) for name, values in search.space.items()}))
    if all(trial.state != "running" for trial in trials):
        return
    # Ended trials replay their reports, which gives ASHA back its rungs.
    wanted = [trial for trial in trials if trial.state == "running" or (scheduler == "asha" and trial.reports)]
    gpus = count_gpus()
    _start_ray(gpus)
    shutil.rmtree(search.folder / "ray", ignore_errors=True)
    try:
        resources = {"cpu": 1, "gpu": search.ranks if gpus else 0}
        results = tune.Tuner(
            tune.with_resources(_trainable(tune, search), resources),
            param_space={name: tune.choice([None]) for name in ("number", *search.space)},
            tune_config=tune.TuneConfig(
                search_alg=tune.search.BasicVariantGenerator([{"number": t.number} | t.params for t in wanted]),
                num_samples=len(wanted),
                scheduler=_scheduler(tune, search, scheduler),
                trial_name_creator=lambda trial: str(trial.config["number"]),
                trial_dirname_creator=lambda trial: str(trial.config["number"]),
            ),
            run_config=tune.RunConfig(
                name="ray",
                storage_path=str(search.folder),
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(num_to_keep=4, checkpoint_at_end=False),
                callbacks=[_pruning_recorder(tune, search)],
            ),
        ).fit()
    finally:
        ray.shutdown()
        shutil.rmtree(search.folder / "ray", ignore_errors=True)
    _raise_if_trials_were_lost(results)


def _raise_if_trials_were_lost(results: Iterable[Any]) -> None:
    """Raises if a trial's actor failed. A trial that was only told to stop does not count. Both kinds can resume."""
    lost = [
        f"Ray lost trial {Path(result.path).name}: {str(result.error).strip().splitlines()[-1]}"
        for result in results
        if result.error and not isinstance(result.error, Terminated)  # Ray's wrapper subclasses the actor's error.
    ]
    if lost:
        raise JobError("\n".join([*lost, "Run the same command again to resume the search."]))


def _start_ray(gpus: int) -> None:
    """Starts Ray on this host, without its API server, and keeps our SIGTERM handler, which Ray would replace."""
    import ray
    from ray._private.node import Node

    handler = signal.getsignal(signal.SIGTERM)
    # That server asks each cloud's metadata service about the host, even with its dashboard and usage reports off.
    with mock.patch.object(Node, "start_api_server"):
        ray.init(address="local", num_cpus=max(gpus, 1), num_gpus=gpus, logging_level=logging.ERROR)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _scheduler(tune: Any, search: Search, name: str) -> Any:
    common = {"time_attr": "percent", "metric": "value", "mode": "max" if search.maximise else "min"}
    if name == "asha":
        return tune.schedulers.ASHAScheduler(**common, max_t=101, grace_period=20, reduction_factor=2)
    mutable = {name: values for name, values in search.space.items() if name in _MUTABLE}
    generator = random.Random(search.seed)

    def within_the_space(config: dict[str, Any]) -> dict[str, Any]:
        return config | {
            name: values.nearest(config[name]) for name, values in mutable.items() if isinstance(values, Range)
        }

    return tune.schedulers.PopulationBasedTraining(
        **common,
        perturbation_interval=20,
        hyperparam_mutations={
            name: values.values if isinstance(values, Choice) else lambda values=values: values.draw(generator)
            for name, values in mutable.items()
        },
        custom_explore_fn=within_the_space,
        log_config=False,
    )


def _pruning_recorder(tune: Any, search: Search) -> Any:
    """Returns a callback that marks a trial as pruned if Tune ends it while it is still training."""

    class Recorder(tune.Callback):
        def on_trial_complete(self, iteration: int, trials: list, trial: Any, **info: Any) -> None:
            if (ours := search.trial(int(str(trial)), {})).state == "running":
                search.end(ours, "pruned")

    return Recorder()


def _trainable(tune: Any, search: Search) -> type:
    folder, worst = Path.cwd(), float("-inf" if search.maximise else "inf")

    class Trainable(tune.Trainable):
        def setup(self, config: dict[str, Any]) -> None:
            os.chdir(folder)
            start_log()
            self._trial = search.trial(int(self.trial_name), {})
            self._replay = iter(list(self._trial.reports))
            self._run: TrialRun | None = None

        def step(self) -> dict[str, Any]:
            trial = self._trial
            if trial.state == "running":
                self._run = self._run or TrialRun(search, trial)
                report = self._run.next_report()
            else:
                report = next(self._replay, None)
            if report:
                return {"percent": report[1], "value": report[2]}
            return {"percent": 100, "value": trial.value if trial.state == "finished" else worst, "done": True}

        def save_checkpoint(self, checkpoint_dir: str) -> None:
            if self._run and self._trial.state == "running":
                shutil.copytree(self._run.checkpoint(), Path(checkpoint_dir, "run.ckpt"))
                Path(checkpoint_dir, "reports.json").write_text(json.dumps(self._trial.reports))

        def load_checkpoint(self, checkpoint_dir: str) -> None:
            params = {name: self.config[name] for name in search.space}
            if Path(checkpoint_dir, "reports.json").exists():
                reports = json.loads(Path(checkpoint_dir, "reports.json").read_text())
                if (params, reports) != (self._trial.params, self._trial.reports):  # Otherwise it was only paused.
                    inherit_checkpoint(search, self._trial, Path(checkpoint_dir, "run.ckpt"), params, reports)

        def cleanup(self) -> None:
            if self._run:
                self._run.close()

    return Trainable
