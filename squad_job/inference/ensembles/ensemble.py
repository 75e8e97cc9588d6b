"""Answers with several models as one. One is in memory at a time, and their logits are saved for the next mix."""

import gc
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.config.paths import cache_dir_of, identity_of, require_writable_cache
from squad_job.config.roles import inherit, require_settings_of
from squad_job.data.examples import Example
from squad_job.data.overlap import Overlap, trained_contexts
from squad_job.data.question_sets import QuestionSets
from squad_job.data.reading.reader import ReadOptions, read_file
from squad_job.data.selection import Selection
from squad_job.errors import InputError, count_of
from squad_job.evaluation.confidence import FEWEST_QUESTIONS
from squad_job.evaluation.results import Results
from squad_job.inference.answering import Answered, Changes, Select
from squad_job.inference.calibrations import choose_calibration
from squad_job.inference.caveats import among, are_labelled, with_caveats_of_results
from squad_job.inference.ensembles.files import LOGITS_VERSION, FittedEnsemble, SavedLogits, question_key, short_hash
from squad_job.inference.ensembles.mixing import Mixer, fit_weights
from squad_job.inference.loaded_model import LoadedModel
from squad_job.inference.run_windows import Workers
from squad_job.model.files.record import RECORD, read_record
from squad_job.resolving import needed_limits, open_teacher_or_member, resolve_settings
from squad_job.runs.lineage import Lineage
from squad_job.runtime.files import fingerprint
from squad_job.tasks.extractive.decoding import Limits, SpanResults, by_question
from squad_job.tasks.extractive.task import Extractive

log = logging.getLogger(__name__)

_ANSWER_SETTINGS = (
    "n_best_size",
    "max_answer_length",
    "align_to_words",
    "null_score_diff_threshold",
    "version_2_with_negative",
    "language",
)
_CACHE_VERSION = 3  # Version 1 may hold the logits of a model with no trained head, and 2 offsets that lose letters.


class Ensemble:
    """Runs each member over the questions, or reads its saved logits, and mixes them."""

    model_type = "ensemble"

    def __init__(self, config: Config, workers: Workers, *, predicting: bool) -> None:
        self._workers = workers
        self.asked, self._fit = _with_fitted_weights(config, predicting)
        self.calibration = choose_calibration(config, None, Extractive.name)
        self._members: list[SavedLogits] = []
        self.trained_on: frozenset[str] = frozenset()  # filled as the members are opened

    def answer(self, select: Select, *, cached: bool = True, changes: Changes = ()) -> Answered:
        """Answers the selected questions. Call it only once, as the ensemble keeps logits and no model."""
        self.asked = config = replace(self.asked, **dict(changes))
        selection = select(Extractive.labels)
        fitting = read_file(file, ReadOptions.of(config)).labelled_examples() if (file := config.fit_ensemble) else []
        parts = [part for part in (fitting, *selection.held_out.values()) if part]
        if cached:
            require_writable_cache(config)
        # All are checked before the first one's long pass.
        loaders = [self._loader(name, parts, selection, cached=cached) for name in config.ensemble]
        while loaders:
            self._members.append(loaders.pop(0)())
            gc.collect()  # Graphs hold cycles, and the next member needs the memory.

        # The first member decides what was not given.
        first: dict[str, Any] = {"align_to_words": True} | self._members[0].settings
        unset = {name: first[name] for name in first if name in _ANSWER_SETTINGS and getattr(config, name) is None}
        settings = replace(inherit(config, first), **unset)
        mixed = self._mix(settings, selection.held_out, fitting)
        results = {n: self.with_caveats(n, each) if are_labelled(each.examples) else each for n, each in mixed.items()}
        return Answered(settings, QuestionSets.of(selection), results).calibrated(self.calibration)

    def _loader(
        self, name: str, parts: list[list[Example]], selection: Selection, *, cached: bool
    ) -> Callable[[], SavedLogits]:
        """Checks a member, and returns a function that gives its logits for all the parts."""
        if Path(name).is_file() or name.endswith(".safetensors"):
            saved = _saved_for(Path(name), parts)
            if selection.has_unanswerable:  # The file does not say whether its "no" was the model's own.
                saved = replace(saved, settings=saved.settings | {"version_2_with_negative": True})
            self.trained_on |= trained_contexts(read_record(Path(saved.model, RECORD)))
            return lambda: saved
        asked, source = open_teacher_or_member(self.asked, name, "--ensemble")
        settings, lineage = resolve_settings(asked, source, selection.has_unanswerable), Lineage.of(asked, source)
        settings = replace(settings, **needed_limits(settings, source, lineage.open_limits, selection.whole_files))
        self.trained_on |= lineage.trained_on
        return partial(_logits_of, Extractive(source, settings), settings, self._workers, parts, cached=cached)

    def with_caveats(self, set_name: str, results: Results) -> Results:
        """Marks the questions that a member or the weights were fitted on, and logs a warning of them."""
        results = with_caveats_of_results(set_name, results, self.trained_on)
        if not (fitted_on := self._fit.ids_seen(results.examples) if self._fit else set()):
            return results
        caveat = (
            f"The weights were fitted on {len(fitted_on)} of the questions scored here, so the scores are too high."
        )
        log.warning("%s", caveat)
        return replace(results, caveats=[*results.caveats, caveat], seen=results.seen | fitted_on)

    def write_own_files(self, staging: Path, folder: Path) -> None:
        """Saves the members' logits beside the results, and ensemble.json if the weights have just been fitted."""
        for member in self._members:
            member.write_into(staging / "logits")
        if self._fit and self.asked.fit_ensemble:
            self._fit.write(staging, folder)

    def _mix(self, config: Config, sets: dict[str, list[Example]], fitting: list[Example]) -> dict[str, SpanResults]:
        """Mixes the members' logits into each set's answers. With --fit_ensemble, it first fits their weights."""
        limits, allow_null = Limits.of(config), bool(config.version_2_with_negative)
        mixer = Mixer(self._members, limits)

        best_threshold = config.null_score_diff_threshold == "best"
        threshold = 0 if best_threshold else float(config.null_score_diff_threshold)

        def results(examples: list[Example], weights: Sequence[float]) -> SpanResults:
            return SpanResults(
                examples=examples,
                predictions=mixer.predict(examples, weights),
                allow_null=allow_null,
                threshold=threshold,
                language=config.language,
            )

        weights = list(config.ensemble_weights or [1.0] * len(self._members))
        digests = [member.model_sha256 for member in self._members]
        if self._fit and self._fit.member_sha256 != digests:
            log.warning("A member has changed since the weights were fitted. Run --fit_ensemble again.")
        if config.fit_ensemble:
            tag = "best_f1" if best_threshold and allow_null else "f1"
            seen = Overlap.of(fitting, self.trained_on).seen
            unseen = [example for example in fitting if example.id not in seen and not example.is_model_labelled]
            if len(unseen) >= FEWEST_QUESTIONS:
                weights = fit_weights(lambda mix: results(unseen, mix).scores[tag], len(weights))
                log.info("The fitted weights are %s", " ".join(f"{weight:.3g}" for weight in weights))
                scores = results(unseen, weights).scores
            else:
                log.warning(
                    "The weights stay equal: fitting takes %d questions that no member was trained on and no model "
                    "labelled, and %s has %d",
                    *(FEWEST_QUESTIONS, config.fit_ensemble, len(unseen)),
                )
                unseen, scores = [], results(fitting, weights).scores | {"best_f1_thresh": 0.0}
            names, hashes = [member.model for member in self._members], "".join(map(short_hash, unseen))
            self._fit = FittedEnsemble(names, weights, digests, config.fit_ensemble, scores, hashes)
        if best_threshold and self._fit:
            threshold = self._fit.scores.get("best_f1_thresh", 0)
        return {name: results(examples, weights) for name, examples in sets.items()}


def _with_fitted_weights(config: Config, predicting: bool) -> tuple[Config, FittedEnsemble | None]:
    """Takes the members and weights from a fitted ensemble, if the flags lead to one."""
    require_settings_of("extractive", config)
    if config.model_name_or_path != Config.model_name_or_path or config.model_revision or config.tokenizer_name:
        raise InputError(
            "--ensemble takes the place of --model and its revision and tokenizer. List all members there."
        )
    if config.ensemble_weights and config.fit_ensemble:
        raise InputError("--ensemble_weights and --fit_ensemble set the same thing. Give one of them.")
    fit = FittedEnsemble.find(config.ensemble[0]) if len(config.ensemble) == 1 else None
    if fit:
        config = replace(config, ensemble=tuple(fit.members))
    elif predicting and config.output_dir:
        fit = FittedEnsemble.find(config.output_dir)
        if fit and fit.members != list(map(identity_of, config.ensemble)):
            log.warning("The weights fitted in %s are for other members, so they are not used.", config.output_dir)
            fit = None
    if config.ensemble_weights or config.fit_ensemble:
        fit = None
    elif fit:
        config = replace(config, ensemble_weights=tuple(fit.weights))
        log.info("Using the weights that were fitted on %s", fit.fitted_on)

    weights, members = config.ensemble_weights, len(config.ensemble)
    if weights and (len(weights) != members or not any(weights)):
        raise InputError(f"--ensemble_weights needs {members} numbers, one for each member, and not all 0.")
    if config.null_score_diff_threshold == "best" and not (fit or config.fit_ensemble):
        raise InputError("An ensemble has a best threshold only from --fit_ensemble. Give that, or a number.")
    return config, fit


def _saved_for(path: Path, parts: list[list[Example]]) -> SavedLogits:
    saved = SavedLogits.read(path)
    if lacking := [example for part in parts for example in part if question_key(example) not in saved.by_key]:
        raise InputError(
            f"{path} holds logits for other data: it lacks {len(lacking)} of these questions, such as {lacking[0].id}. "
            f"Give --ensemble the model itself, {saved.model}."
        )
    return saved


def _logits_of(
    task: Extractive, config: Config, workers: Workers, parts: list[list[Example]], *, cached: bool
) -> SavedLogits:
    """Returns a member's logits for the questions, from the cache or else by running it."""
    source, execution = task.source, task.execution(config, training=False)
    assert source.files
    settings = {name: getattr(config, name) for name in _ANSWER_SETTINGS}
    member = SavedLogits(identity_of(config.model_name_or_path), source.files.digest(), settings, {})
    identity = [LOGITS_VERSION, _CACHE_VERSION, member.model_sha256, config.seed, task.windowing.identity]
    identity.append(execution.precision)
    run = None
    for examples in parts:
        keys = list(map(question_key, examples))
        path = cache_dir_of(config) / "logits" / f"{fingerprint([identity, b''.join(keys).hex()])[:32]}.safetensors"
        if cached and not config.overwrite_cache:
            with suppress(InputError):  # It is missing or damaged.
                member.by_key.update(SavedLogits.read(path).by_key)
                continue
        run = run or workers.load(LoadedModel(source), config)
        log.info("Running %s over %s", config.model_name_or_path, count_of(len(examples), "question"))
        windows = task.windowing.make(examples)
        for advice in among("given", task.advice_on(windows)):
            log.warning("%s", advice)
        by_key = dict(zip(keys, by_question(windows, run(windows)), strict=True))
        member.by_key.update(by_key)
        if cached:
            replace(member, by_key=by_key).write(path)
    return member
