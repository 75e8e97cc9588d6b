"""Turns what the user gave into a `RunPlan`. It is plain Python, which needs neither the weights nor other ranks."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from squad_job.config import Config
from squad_job.config.checks import require_fit_for_elastic, require_fit_for_folds
from squad_job.config.groups import EVALUATION_TAGS, require_known_metric
from squad_job.config.paths import readable_caches_of
from squad_job.config.roles import require_one_model
from squad_job.data.question_sets import QuestionSets
from squad_job.data.reading.reader import Labels
from squad_job.data.selection import Selection, select_examples
from squad_job.errors import InputError
from squad_job.evaluation.results import Results
from squad_job.evaluation.scoring import Rules, score
from squad_job.folds import advice_to_use_folds
from squad_job.model.files.finding import ModelFiles
from squad_job.model.files.record import RunRecord
from squad_job.model.rates import with_default_rate
from squad_job.model.source import Source, tokenizer_mismatch
from squad_job.resolving import resolve_for_training, task_for, with_model_defaults
from squad_job.runs import migrate
from squad_job.runs.code_identity import CodeIdentity
from squad_job.runs.identity import ResumeRules
from squad_job.runs.lineage import Lineage
from squad_job.runs.naming import find_paths, point_to_unfinished_sibling, stored_record
from squad_job.runs.outputs import require_usable_folders
from squad_job.runs.overrides import UserOverrides
from squad_job.runs.paths import RunPaths, default_run_name
from squad_job.runs.resuming import revision_to_keep
from squad_job.runs.run import Run
from squad_job.runtime.launch import is_elastic_launch
from squad_job.tasks.base import Task
from squad_job.tracking.base import Callback
from squad_job.training.cadence import Cadence

if TYPE_CHECKING:
    from squad_job.model.weights import Model

log = logging.getLogger(__name__)

ReadQuestions = Callable[[Labels, frozenset[str], str | None], Selection]  # `RunRequest.read`, or a cache around it


@dataclass(frozen=True)
class RunRequest:
    """All that a command or a Python caller has given for a run."""

    config: Config
    overrides: UserOverrides = field(default_factory=UserOverrides)
    rules: ResumeRules = field(default_factory=ResumeRules)
    reporter: Callback | None = None  # sends a trial's scores to its search
    ends_the_process: bool = False
    replaces_earlier_run: bool = False  # so it does not keep that run's defaults
    fold_of: str | None = None  # the name of the run that this is a fold of
    first_fold: RunRecord | None = None  # whose global batch and precision the later runs keep
    also_restarts: Sequence[RunPaths] = ()  # other runs to discard, once this one's checks have passed
    out_of_fold: Mapping[str, Results] | None = None  # by set: the folds' answers, once they have all run

    @property
    def callbacks(self) -> list[Callback]:
        return [*self.overrides.callbacks, *filter(None, [self.reporter])]

    def read(self, labels: Labels, trained_on: frozenset[str], group_column: str | None) -> Selection:
        """Reads the questions to train on and to score. No context in `trained_on` is held out."""
        examples = self.overrides.train_examples, self.overrides.eval_examples
        config = replace(self.config, group_column=group_column)  # which a run from an earlier release may differ in
        return select_examples(config, *examples, training=True, labels=labels, trained_on=trained_on)


@dataclass(frozen=True)
class FoundRun:
    """Says where a run's files go, and what was there before."""

    paths: RunPaths
    earlier: RunRecord  # the record that the run would go on from, or nothing
    files: ModelFiles | None  # of the model that it begins or began with, which the Hub may have changed since


@dataclass(frozen=True)
class RunPlan:
    """All that is decided about a run before its weights are loaded."""

    paths: RunPaths
    settings: Config  # with every default resolved
    task_class: type[Task]
    questions: QuestionSets  # their sizes and hashes only
    lineage: Lineage  # of the starting model
    defaults: migrate.Defaults
    folds_advice: str | None = None  # to give if the held-out questions turn out too few


def require_sound_flags(config: Config) -> None:
    """Refuses the settings that cannot work with any model or data."""
    require_one_model(config)
    Cadence.of(config)
    if is_elastic_launch():
        require_fit_for_elastic(config)


def find_run(config: Config, source: Source, code: CodeIdentity, given_model: "Model | None", ranks: int) -> FoundRun:
    """Finds the run that a command starts or continues."""
    find = partial(find_paths, model_type=source.config.model_type, ranks=ranks, code=code, given_model=given_model)
    without_rate = with_model_defaults(config, source)
    settings = with_default_rate(without_rate, source.config)
    paths, default_name = find(settings), default_run_name(settings)
    if not stored_record(paths):
        earlier = find(without_rate) if settings != without_rate else paths
        if migrate.is_named_without_rate(stored_record(earlier), default_name):
            paths = earlier
        elif paths.run_name == default_name and not (config.restart or config.run_name):
            point_to_unfinished_sibling(paths)
    files = source.files
    may_have_moved = source.revision and not (config.restart or config.model_revision)
    if may_have_moved and (revision := revision_to_keep(source, Run.at(paths))):
        log.info("%s has changed on the Hub. This run keeps its revision %s", source.name, revision)
        files = ModelFiles.find(source.name, revision, readable_caches_of(config))
    return FoundRun(paths, stored_record(paths, config.resume_from_checkpoint), files)


def make_plan(request: RunRequest, found: FoundRun, source: Source, lineage: Lineage, read: ReadQuestions) -> RunPlan:
    """Reads the questions and resolves the settings, as the data decides "no answer" and the limits on answers."""
    has_train, has_eval = (
        each is not None for each in (request.overrides.train_examples, request.overrides.eval_examples)
    )
    require_fit_for_folds(request.config, has_train_examples=has_train, has_eval_examples=has_eval)
    require_usable_folders(Run.at(found.paths), request.config)
    is_new = not found.earlier or request.config.restart or request.replaces_earlier_run
    version = request.rules.defaults_version if is_new else migrate.defaults_version_of(found.earlier)
    defaults = migrate.defaults_of(version)
    asked = defaults.settings(request.config, with_model_defaults(request.config, source))
    lineage = replace(lineage, open_limits=[] if request.fold_of else defaults.open_limits(lineage))

    task_class = task_for(asked, source)
    task_class.require_scorers()
    if not request.overrides.compute_metrics:
        require_known_metric(asked.metric_for_best_model, "--metric_for_best_model", task_class.tags)
    selection = read(task_class.labels, defaults.never_held_out(lineage), asked.group_column)
    settings = resolve_for_training(asked, source, selection, lineage)
    _require_best_metric(settings, selection)
    if mismatch := tokenizer_mismatch(source):
        log.warning("%s", mismatch)
    is_a_part = request.fold_of or request.reporter  # of a cross-validation or a search
    advice = None if is_a_part else advice_to_use_folds(request.config, selection, as_command=request.ends_the_process)
    return RunPlan(found.paths, settings, task_class, QuestionSets.of(selection), lineage, defaults, advice)


def _require_best_metric(settings: Config, selection: Selection) -> None:
    """Refuses a --metric_for_best_model that the first held-out set cannot give, such as eval_noans_f1."""
    metric, examples = settings.metric_for_best_model, next(iter(selection.held_out.values()))
    rules = Rules.of(examples, bool(settings.version_2_with_negative), settings.language)
    if metric in EVALUATION_TAGS and metric not in [f"eval_{key.lower()}" for key in score(examples, {}, rules)]:
        raise InputError(f"The validation data gives no {metric}. Choose another --metric_for_best_model.")
