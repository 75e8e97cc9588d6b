"""Resolves the settings that the user has left to the model or to the data."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from squad_job.config import Config
from squad_job.config.declaration import is_default
from squad_job.config.roles import inherit, require_settings_of
from squad_job.data.examples import Example, answers_by_question
from squad_job.data.selection import Selection
from squad_job.data.windows import percentile_99
from squad_job.errors import InputError
from squad_job.evaluation.confidence import FEWEST_QUESTIONS, Calibration
from squad_job.model.files.record import CALIBRATION
from squad_job.model.model_types import GENERATIVE, OVERFLOW_IN_FP16, family_of, require_batching
from squad_job.model.rates import with_default_rate
from squad_job.model.source import Source, open_source
from squad_job.runs import migrate
from squad_job.runs.lineage import Lineage
from squad_job.tasks.base import Task, task_class_of, task_name_of
from squad_job.tasks.multi_span.task import MultiSpan

log = logging.getLogger(__name__)

_MOST_PROMPTS = 10_000  # that are measured, evenly spread
_HEADROOM = 1.1  # An answer takes a token or two more in its context, and new answers will be longer.


def task_for(config: Config, source: Source) -> type[Task]:
    """Returns the model's task, and refuses the settings that cannot work with it, before any data is read."""
    model_type, task_class = source.config.model_type, task_class_of(source, config)
    if task_class.family != (family := family_of(model_type)):
        others = "an encoder such as BERT" if family == "generative" else "a model such as Llama, Qwen or T5"
        raise InputError(
            f"--task is {config.task}, but {source.name} ({model_type}) is for the {family} task. "
            f"Drop --task, or choose {others}."
        )
    require_settings_of(task_class.family, config)
    if not source.is_onnx:
        require_batching(config.batching, model_type)
    elif config.precision not in ("auto", "fp32"):
        raise InputError(f"{source.name} is an ONNX export, which has its own precision. Drop --precision.")
    task_class(source, with_model_defaults(config, source))  # Its constructor checks the rest.
    return task_class


def with_model_defaults(asked: Config, source: Source) -> Config:
    """Fills in all that the model decides. A default run name comes from these, before any data is read."""
    task_class = task_class_of(source, asked)
    unset = {name for name, value in vars(asked).items() if value is None or is_default(value)}
    filled = {name: value for name, value in task_class.default_settings(source).items() if name in unset}
    # Unless it is on, or must be turned off, it stays unset, as in the records of runs from before it existed.
    is_on = issubclass(task_class, MultiSpan) or bool(asked.multi_span)
    filled["multi_span"] = is_on if is_on or source.is_multi_span else None
    if (name := task_name_of(source, asked.task)) != task_class.family:  # `auto` could not tell it from the model.
        filled["task"] = name
    if asked.align_to_words is None and task_class.family == "extractive":
        filled["align_to_words"] = source.trained_with.get("align_to_words", True)
    if asked.null_score_diff_threshold == "best":
        filled["null_score_diff_threshold"] = _saved_threshold(source)
    return replace(inherit(asked, source.trained_with), **filled)


def resolve_settings(asked: Config, source: Source, has_unanswerable: bool | None, *, training: bool = False) -> Config:
    """Fills in the model's defaults, and decides on "no answer". Unlabelled data has `has_unanswerable` None."""
    settings, model_type = with_model_defaults(asked, source), source.config.model_type
    if asked.precision == "fp16" and model_type in OVERFLOW_IN_FP16:
        log.warning("T5's activations often overflow in fp16. Use --precision bf16 or fp32.")
    if asked.version_2_with_negative is not None:
        return settings
    allowed, is_ours = bool(source.trained_with.get("version_2_with_negative")), source.is_from_a_run
    if training or not is_ours:  # Otherwise the model's own run decides, and not the data.
        allowed = allowed or bool(has_unanswerable)
    if has_unanswerable and not allowed:
        log.warning(
            "%s was trained to answer every question, and does so here, although some have no answer. To let it give "
            "none, pass --version_2_with_negative.",
            source.name,
        )
    if has_unanswerable is None and not (allowed or is_ours) and task_class_of(source).must_be_allowed_no_answer:
        log.info(
            "Every question gets an answer. If %s was trained to give none, pass --version_2_with_negative", source.name
        )
    return replace(settings, version_2_with_negative=allowed)


def resolve_for_training(asked: Config, source: Source, selection: Selection, lineage: Lineage) -> Config:
    """Resolves all of a run's settings. The limits on answers and windows that were not given follow the data."""
    settings = resolve_settings(asked, source, selection.has_unanswerable, training=True)
    settings = with_default_rate(settings, source.config)
    settings = replace(settings, **raised_limits(settings, source, lineage.open_limits, selection.whole_files))
    if not is_default(asked.max_seq_length):
        return settings
    sample = selection.train[:: math.ceil(len(selection.train) / _MOST_PROMPTS)]
    needed = task_class_of(source, settings)(source, settings).needed_window(sample)
    if needed <= settings.max_seq_length:
        return settings
    log.info("Some prompts exceed --max_seq_length %d, so it is raised to %d", settings.max_seq_length, needed)
    return replace(settings, max_seq_length=needed)


def raised_limits(
    settings: Config, source: Source, names: Sequence[str], files: Sequence[Sequence[Example]]
) -> dict[str, Any]:
    """Returns `needed_limits`, and logs that each is raised."""
    needed = needed_limits(settings, source, names, files)
    for name, value in needed.items():
        log.info("Some answers exceed --%s %d, so it is raised to %d", name, getattr(settings, name), value)
    return needed


def needed_limits(
    settings: Config, source: Source, names: Sequence[str], files: Sequence[Sequence[Example]]
) -> dict[str, Any]:
    """Returns a higher value for each of the named limits that over 1% of some file's answers exceed."""

    def lengths(examples: Sequence[Example], limit: int) -> list[int]:
        """Counts tokens. Where any one of a question's answers will do, its shortest counts."""
        texts = [[answer.text for answer in example.answers] for example in examples if example.answers]
        wanted = [text for own in texts for text in (own if settings.multi_span else [min(own, key=len)])]
        may_exceed = [text for text in wanted if len(text.encode(errors="replace")) >= limit]
        return [len(ids) for ids in source.encoder.ids(may_exceed)] + [0] * (len(wanted) - len(may_exceed))

    def counts(examples: Sequence[Example], _: int) -> list[int]:
        return [len(set(answers)) for answers in answers_by_question(examples).values()]

    measures: dict[str, Callable[[Sequence[Example], int], list[int]]]
    if task_class_of(source, settings).family == "generative":
        measures = {"max_new_tokens": lengths}
    else:
        measures = {"max_answer_length": lengths} | ({"n_best_size": counts} if settings.multi_span else {})
    needed = {}
    for name in filter(measures.get, names):
        limit = getattr(settings, name)
        if (most := max((percentile_99(measures[name](each, limit)) for each in files), default=0)) > limit:
            needed[name] = 10 * math.ceil(most * _HEADROOM / 10)
    return needed


def open_teacher_or_member(config: Config, name: str, flag: str) -> tuple[Config, Source]:
    """Opens a further extractive model that `flag` names, and returns it with the settings that hold for it."""
    own = ("model_revision", "tokenizer_name", "task", "null_score_diff_threshold")
    asked = replace(config, model_name_or_path=name, **{setting: getattr(Config, setting) for setting in own})
    source = open_source(asked)
    if source.config.model_type in GENERATIVE:
        raise InputError(f"{name} writes its answers, but {flag} takes models that point at a span.")
    if source.is_multi_span:
        raise InputError(f"{name} was trained with --multi_span, but {flag} takes models that give one answer.")
    if (task := task_name_of(source)) != "extractive":
        raise InputError(f"{name} was trained with --task {task}, but {flag} takes models of the extractive task.")
    return asked, source


def head_mismatch(asked: Config, source: Source) -> str | None:
    """Returns a message if --multi_span is not as the model was trained, which gives its logits another meaning."""
    if asked.multi_span in (None, source.is_multi_span):
        return None
    if source.is_multi_span:
        return f"{source.name} was trained with --multi_span, and answers no other way. For one answer, use --top_k 1."
    return (
        f"{source.name} was not trained with --multi_span, so it gives one answer. Fine-tune it with that flag. Or "
        "drop the flag, and judge its predictions as sets with score --multi_span or with compare."
    )


def best_null_threshold(source: Source, calibration: Calibration | None) -> float | None:
    """Returns the best threshold for "no answer": the calibration's, or else the one in the model's record."""
    threshold = calibration.null_threshold if calibration else None
    return migrate.threshold_in_results(source.record) if threshold is None else threshold


def _saved_threshold(source: Source) -> float:
    """Resolves --null_score_diff_threshold best, from what the model's run saved."""
    path = source.files.optional_file(CALIBRATION) if source.files and source.record else None
    threshold = best_null_threshold(source, Calibration.read(path, task_class_of(source).name) if path else None)
    if threshold is None:
        raise InputError(
            f"{source.name} has no saved threshold for --null_score_diff_threshold best. A run saves one if it allows "
            f"'no answer', and is scored on {FEWEST_QUESTIONS} or more questions that it was not trained on. Pass a "
            "number, such as the best_f1_thresh that the evaluate command prints."
        )
    return threshold
