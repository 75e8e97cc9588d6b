"""Runs a search, from its checks to its last trial. The back ends only choose values and prune."""

import importlib
import itertools
import logging
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from squad_job.config import Config
from squad_job.config.groups import require_known_metric
from squad_job.config.paths import given_or, prefix_of, readable_caches_of
from squad_job.config.roles import changed_settings, require_one_model
from squad_job.data.examples import GROUP, Example, digest_of, dump_lines
from squad_job.data.reading.reader import Labels, ReadOptions, read_source
from squad_job.data.selection import by_set_name, examples_by_set, named_group, select_examples, with_unique_ids
from squad_job.errors import InputError, Terminated
from squad_job.model.files.finding import ModelFiles
from squad_job.model.model_types import GENERATIVE
from squad_job.model.rates import with_default_rate
from squad_job.runs import migrate
from squad_job.runs.code_identity import CodeIdentity
from squad_job.runs.overrides import SPARED_FROM_DECAY, UserOverrides, optimizer_config, schedule_of
from squad_job.runs.paths import default_run_name
from squad_job.runtime.files import fingerprint, list_folder, read_json, remove_folder, sha256_of, write_text
from squad_job.runtime.gpus import count_gpus
from squad_job.runtime.launch import may_have_other_ranks
from squad_job.runtime.lease import Lease
from squad_job.runtime.log import start_log
from squad_job.runtime.plugins import import_extra
from squad_job.runtime.signals import Request, handling_stop_signals
from squad_job.search.conclusion import conclude
from squad_job.search.record import claim_folder, mark_folder, require_own_folder, stored_record
from squad_job.search.space import read_space
from squad_job.search.trial import Search
from squad_job.tracking.builtin import load_trackers

log = logging.getLogger(__name__)

_CHOICES = {
    "backend": ("optuna", "ray"),
    "trial_scheduler": ("asha", "pbt"),
    "direction": (None, "maximize", "minimize"),
}
# What a caller's own optimizer or schedule leaves with no effect.
_OPTIMIZER_SETTINGS = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
_SCHEDULE_SETTINGS = (
    *("learning_rate", "end_learning_rate", "poly_power", "lr_scheduler_type"),
    *("warmup_steps", "warmup_ratio"),
)


@dataclass(frozen=True)
class SearchPlan:
    space: Any
    n_trials: int
    metric: str | None
    direction: str | None
    backend: str
    trial_scheduler: str
    ranks_per_trial: int | None

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            if (given := getattr(self, name)) not in allowed:
                raise InputError(f"--{name} is {given!r}. Give one of {', '.join(filter(None, allowed))}.")
        if self.n_trials < 1 or (self.ranks_per_trial is not None and self.ranks_per_trial < 1):
            raise InputError("--n_trials and --ranks_per_trial must be above 0.")
        if self.trial_scheduler == "pbt" and self.backend != "ray":
            raise InputError("--trial_scheduler pbt is Ray Tune's. Add --backend ray.")
        if 0 < (gpus := count_gpus()) < (self.ranks_per_trial or 1):
            raise InputError(f"--ranks_per_trial is more than this host's {gpus} GPUs. Start one rank for each GPU.")


class OwnModel(NamedTuple):
    """A Python caller's model, which may differ from the files that the settings name."""

    config: Any  # transformers'
    save: Callable[[Path], None]  # for the trials to start from


def run_search(
    config: Config,
    plan: SearchPlan,
    overrides: UserOverrides,
    own_model: OwnModel | None = None,
    fixed: Collection[str] = (),
) -> dict[str, Any]:
    """Starts or resumes the search."""
    start_log()
    if may_have_other_ranks():
        raise InputError("A search starts its trials' ranks itself. Run it without a launcher, with --ranks_per_trial.")
    backend = importlib.import_module(f"squad_job.search.{plan.backend}")
    backend.require_installed()
    rate = _default_rate(config, own_model) if plan.space is None else Config.learning_rate
    search, code = _find_search(config, plan, CodeIdentity.of(overrides, config), fixed, rate)
    if plan.trial_scheduler == "pbt":
        backend.require_mutable(search.space)
    contents = _check_inputs(config, search, overrides, own_model=own_model is not None)

    lock = Lease(search.folder / "search.lock", "Wait for that search, or choose another --output_dir.")
    with lock, ExitStack() as cleanup:
        cleanup.callback(search.wait_for_trials)
        mark_folder(search.folder)
        settings = _settings_with_callers_files(search, config, overrides, own_model)
        search = replace(search, settings=settings, overrides=_pickled_code(overrides))
        choices = {"backend": plan.backend, "trial_scheduler": plan.trial_scheduler}
        search = claim_folder(search, choices | contents, code, config)
        if (begun := len(search.trials())) > search.n_trials:
            log.warning("--n_trials is %d, but this search has begun %d trials, which all count", plan.n_trials, begun)
        with handling_stop_signals(_stop):
            backend.run_trials(search, plan.trial_scheduler)
        if any(trial.state == "running" for trial in search.trials()[: search.n_trials]):
            raise Terminated("A trial was told to stop. Run the same command again to resume the search.")
        return conclude(search)


def _stop(request: Request) -> None:
    """Raises an error for a stop signal, so that the clean-up waits for the trials to save."""
    raise (request.stop_error or Terminated)("Stopped. The same command resumes the search.")


def _default_rate(config: Config, own_model: OwnModel | None) -> float:
    model_config = own_model.config if own_model else _model_files(config).config()
    return with_default_rate(config, model_config).learning_rate


def _model_files(config: Config) -> ModelFiles:
    return ModelFiles.find(config.model_name_or_path, config.model_revision, readable_caches_of(config))


def _find_search(
    config: Config, plan: SearchPlan, code: CodeIdentity, fixed: Collection[str], rate: float
) -> tuple[Search, CodeIdentity]:
    """Finds the search that these arguments began, whatever labels it has for the caller's code, or plans a new one."""
    new = _plan_search(config, plan, code, fixed, rate)
    stem = new.name.rpartition("-")[0]
    siblings = [folder for folder in list_folder(new.folder.parent) if folder.name.rpartition("-")[0] == stem]
    for folder in (new.folder, *siblings):
        recorded = code.as_recorded(record := stored_record(folder))
        own_rate = Config.learning_rate if migrate.had_one_rate(record) and not config.restart else rate
        if record and (search := _plan_search(config, plan, recorded, fixed, own_rate)).folder == folder:
            return search, recorded
    return new, code


def _plan_search(config: Config, plan: SearchPlan, code: CodeIdentity, fixed: Collection[str], rate: float) -> Search:
    overrides = code.overrides
    if config.checkpoint_dir or config.logging_dir:
        raise InputError(
            "A search keeps each trial's files under --output_dir. Drop the flags for checkpoints and logs."
        )
    settings = {key: value for key, value in changed_settings(config).items() if key not in ("run_name", "output_dir")}
    space = read_space(plan.space, {*fixed, *settings}, rate)
    ignored = {*(_OPTIMIZER_SETTINGS if overrides.optimizer else ())}
    ignored |= {*(_SCHEDULE_SETTINGS if overrides.schedule else ())}
    if clash := sorted(ignored & space.keys()):
        raise InputError(f"With your own optimizer or schedule, {clash[0]} has no effect. Give a space without it.")
    metric = plan.metric or config.metric_for_best_model
    if not overrides.compute_metrics:
        require_known_metric(metric, "--metric")
    maximise = plan.direction == "maximize" if plan.direction else not metric.endswith("_loss")
    ranges = {name: asdict(values) for name, values in space.items()}
    identity = [ranges, metric, maximise, plan.backend, plan.trial_scheduler, code.course, code.judging]
    name = config.run_name or f"{default_run_name(config)}-search-{fingerprint(identity)[:8]}"
    folder = given_or(config.output_dir, prefix_of(config) / "searches" / name).absolute()
    ranks = plan.ranks_per_trial or 1
    return Search(name, folder, settings, space, metric, maximise, plan.n_trials, ranks, config.seed)


def _check_inputs(config: Config, search: Search, overrides: UserOverrides, *, own_model: bool) -> dict[str, Any]:
    """Finds the errors that would fail every trial. Returns the data's hash, unless the search varies the data."""
    if config.resume_from_checkpoint and Path(config.resume_from_checkpoint).resolve() != search.folder.resolve():
        raise InputError(
            f"A search can resume only from its own folder, {search.folder}. Drop --resume_from_checkpoint."
        )
    if config.folds or "folds" in search.space:
        raise InputError("A search scores each trial on one held-out set. Drop --folds, and give it to the best run.")
    require_own_folder(search.folder)
    remote = tuple(name for name in config.report_to if name != "tensorboard")
    for tracker in load_trackers(remote).values():
        if not search.trials():
            tracker.require_reachable()
    require_one_model(config)
    # An unknown model is taken as generative, whose answers are checked least strictly.
    may_generate = own_model or "model_name_or_path" in search.space or _is_generative(config)
    labels = Labels.GENERATIVE if may_generate else Labels.TRAINING
    if search.space.keys() & {"dataset", "train_file", "validation_file"}:
        return {}
    examples = overrides.train_examples, overrides.eval_examples
    data = select_examples(config, *examples, training=True, labels=Labels.EVERY_SPAN if config.multi_span else labels)
    digests = [digest_of(data.train), [[name, digest_of(part)] for name, part in data.held_out.items()]]
    return {"data": fingerprint(digests)[:16]}


def _is_generative(config: Config) -> bool:
    """Tells whether the model is generative, and refuses one that cannot be found."""
    described = read_json(path) if (path := _model_files(config).file("config.json")) else {}
    return isinstance(described, dict) and described.get("model_type") in GENERATIVE


def _settings_with_callers_files(
    search: Search, config: Config, overrides: UserOverrides, own_model: OwnModel | None
) -> dict[str, Any]:
    """Saves a caller's examples and model as files, and returns settings that name them for the trials."""
    settings, inputs = dict(search.settings), search.folder / "inputs"
    options = ReadOptions.of(config, Labels.SCORING)

    def written(examples: list[Example]) -> str:
        text = "\n".join(dump_lines(with_unique_ids(examples)))
        write_text(path := inputs / f"{fingerprint(text)[:16]}.jsonl", text + "\n")
        return str(path)

    train = [] if overrides.train_examples is None else [overrides.train_examples]
    sets = {} if overrides.eval_examples is None else examples_by_set(overrides.eval_examples)
    if (train or sets) and (named := [name for name in settings if name.endswith("_column")]):
        # The trials cannot take those flags, so any file that needs them is written again too.
        train, sets = train or [*config.train_file], sets or by_set_name(config.validation_file)
        settings = {name: value for name, value in settings.items() if name not in named}
        if config.group_column:
            settings["group_column"] = GROUP if named_group(config) else config.group_column
    if train:
        examples = [e for each in train for e in read_source(each, options.with_group(named_group(config))).examples]
        # In a file with any answer, a question with none would be unanswerable.
        settings["train_file"] = [written(list(run)) for _, run in itertools.groupby(examples, lambda e: e.labelled)]
    if sets:
        files = ((name, written(read_source(e, options).labelled_examples())) for name in sets for e in sets[name])
        settings["validation_file"] = [f"{name}={file}".removeprefix("=") for name, file in files]
    if own_model:
        remove_folder(inputs / "model")
        own_model.save(inputs / "model")
        digest = fingerprint([sha256_of(path) for path in list_folder(inputs / "model")])
        folder = inputs / f"model-{digest[:16]}"
        remove_folder(inputs / "model") if folder.exists() else (inputs / "model").rename(folder)
        settings |= {"model_name_or_path": str(folder), "tokenizer_name": None, "model_revision": None}
    return settings


def _pickled_code(overrides: UserOverrides) -> bytes:
    """Pickles a caller's functions and callbacks for the trials. An optimizer goes as its class and its config."""
    names = ("schedule", "compute_loss", "compute_metrics", "callbacks")
    code = {name: part for name in names if (part := getattr(overrides, name))}
    if optimizer := overrides.optimizer:
        schedule, (spared_names, _) = schedule_of(optimizer), SPARED_FROM_DECAY
        described = optimizer_config(optimizer) | ({"learning_rate": schedule} if schedule else {})
        attributes = {spared_names: getattr(optimizer, spared_names)} if hasattr(optimizer, spared_names) else {}
        code["optimizer"] = (type(optimizer), described, attributes)
    if not code:
        return b""
    try:
        return import_extra("cloudpickle", "optuna", "Sending your functions to the trials").dumps(code)
    except (TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"Trials run in other processes, and your functions or callbacks cannot be sent there: {error}."
        ) from None
