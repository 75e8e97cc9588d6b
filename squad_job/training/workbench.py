"""What training and scoring both start from: the cluster, the model's files, its tokenizer and the windows."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from squad_job import runtime
from squad_job.config import Config, inherit, require_settings_of
from squad_job.data.cache import WindowCache
from squad_job.data.examples import Example
from squad_job.data.selection import Selection, select_examples
from squad_job.data.tokens import TextEncoder
from squad_job.errors import InputError
from squad_job.evaluation.results import Results
from squad_job.files import require_writable
from squad_job.model.families import GENERATIVE, longest_window
from squad_job.model.loading import build_model
from squad_job.model.source import ModelSource, as_fast_tokenizer, require_supported
from squad_job.places import cache_dir_of, prefix_of, readable_caches_of, shared_cache_of
from squad_job.training.caveats import among, with_caveats
from squad_job.training.checkpoint_files import require_model_if_checkpoint
from squad_job.training.evaluator import Evaluator, Pass
from squad_job.training.execution import Execution
from squad_job.training.fitness import changes_since_export, tokenizer_mismatch
from squad_job.training.outputs import record_of
from squad_job.training.parts import Parts
from squad_job.training.question_sets import DataPreparation, RunData
from squad_job.training.task import task_for

log = logging.getLogger(__name__)


class Workbench:
    """Does the cheap checks first, and leaves the weights until `load_model`, so that a typo costs seconds."""

    def __init__(self, config: Config, model: Any = None, tokenizer: Any = None, parts: Parts | None = None) -> None:
        self.parts = parts or Parts()
        self.cluster = runtime.start()
        if config.full_determinism:
            runtime.make_deterministic(config.seed)
        self._asked, self._given = config, (model, tokenizer)
        self._open(config.model_revision)

    def keep_revision(self, revision: str) -> None:
        """Goes back to an earlier commit of a Hub model. The config stays as it is, and so does the run's name."""
        self._open(revision)

    def _open(self, revision: str | None) -> None:
        config, cluster, (model, tokenizer) = self._asked, self.cluster, self._given
        self._model = model
        self.source: ModelSource | None = None
        self.record: dict[str, Any] = {}  # of the run that made the model, if it was one of ours
        if model is None:
            self.source = source = cluster.from_first(lambda: _find(config, revision))
            self.model_config = cluster.in_turn(source.config)
            self.record = cluster.from_first(lambda: record_of(source))
        else:
            cluster.together(lambda: _require_question_answering(model))
            self.model_config = model.config
        trained_with = self.record.get("settings", {})
        self.config = inherit(config, trained_with)
        if config.null_score_diff_threshold == "best":
            self.config = replace(self.config, null_score_diff_threshold=cluster.together(self._saved_threshold))
        self.tokenizer = cluster.in_turn(lambda: self._tokenizer(tokenizer))
        self.encoder = cluster.together(lambda: TextEncoder(self.tokenizer))
        kind = cluster.together(lambda: task_for(config, self.model_config.model_type))
        self.task = cluster.together(lambda: kind(self.model_config, self.tokenizer, self.encoder, self.parts))
        cluster.together(self._require_matching_tokenizer)
        self.config = self.task.with_defaults(self.config, trained_with)

    @classmethod
    def of_helper(cls, config: Config, name: str, flag: str) -> "Workbench":
        """For a further extractive model that `flag` names."""
        own: dict[str, Any] = {
            "model_name_or_path": name,
            "model_revision": None,
            "tokenizer_name": None,
            "task": "auto",
        }
        bench = cls(replace(config, **own, null_score_diff_threshold=Config.null_score_diff_threshold))
        if bench.task.name != "extractive":
            bench.cluster.refuse(f"{name} writes its answers, but {flag} takes models that point at a span.")
        return bench

    @property
    def revision(self) -> str | None:
        return self.source.revision if self.source else None

    def _saved_threshold(self) -> float:
        threshold = self.record.get("results", {}).get("best_f1_thresh")
        if threshold is None:
            raise InputError(
                f"{self.config.model_name_or_path} has no saved threshold for --null_score_diff_threshold best. Only "
                "the output folder of a run with unanswerable questions has one. Pass a number, such as the "
                "best_f1_thresh that the evaluate command prints."
            )
        return threshold

    def _tokenizer(self, given: Any) -> Any:
        if given is not None:
            return as_fast_tokenizer(given)
        if self.source and not self.config.tokenizer_name:
            return self.source.tokenizer()
        name = self.config.tokenizer_name or self.config.model_name_or_path
        return ModelSource.of_tokenizer(name, readable_caches_of(self.config)).tokenizer()

    def _require_matching_tokenizer(self) -> None:
        config = self.config
        types = getattr(self.model_config, "type_vocab_size", 0)
        if len(self.tokenizer) > self.model_config.vocab_size or (types and types <= max(self.encoder.frame.types)):
            raise InputError(
                f"The tokenizer of {self.tokenizer.name_or_path} gives tokens that {config.model_name_or_path} has no "
                "embedding for. Use the tokenizer that the model was trained with (--tokenizer_name)."
            )

    def require_workable_settings(self) -> None:
        self.cluster.together(self._require_workable_settings)

    def _require_workable_settings(self) -> None:
        config, longest = self.config, longest_window(self.model_config)
        require_settings_of(self.task.name, config)
        if longest and config.max_seq_length > longest:
            raise InputError(
                f"--max_seq_length is {config.max_seq_length}, but {config.model_name_or_path} has positions for "
                f"{longest} tokens. Use {longest} or less: a longer context is cut to fit."
            )
        self.task.require_workable(config)
        self.execution(training=False)  # Refuses a --batching that this model lacks.

    def select(self, *, training: bool, eval_examples: Any = None) -> Selection:
        """The questions of the config's files, or the caller's."""
        held_out = self.parts.eval_examples if eval_examples is None else eval_examples
        self.task.require_scoring()
        return select_examples(
            self.config, self.parts.train_examples, held_out, training=training, labels=self.task.labels
        )

    def prepare(self, select: Callable[[], Selection]) -> RunData:
        return self.finish_preparing(self.begin_preparing(select))

    def begin_preparing(self, select: Callable[[], Selection]) -> DataPreparation:
        """Also settles whether "no answer" is allowed."""
        config = self.config
        self.require_workable_settings()
        folder, shared = cache_dir_of(config), shared_cache_of(config)
        flag = "--cache_dir" if config.cache_dir and not shared else "--fsx_prefix"
        self.cluster.together(lambda: require_writable(folder, flag))
        windows = WindowCache(readable_caches_of(config), self.task.windowing(config), shared)
        preparation = DataPreparation(select, windows, self.cluster, overwrite=config.overwrite_cache)
        data = preparation.without_windows
        self.settle_no_answer(data.has_unanswerable, training=data.train is not None)
        return preparation

    def finish_preparing(self, preparation: DataPreparation) -> RunData:
        train, data = preparation.training_examples, preparation.finish()
        review = partial(with_caveats, data, train, self.record, self.task, self.config)
        return self.cluster.together(review, here=self.cluster.is_first) or data

    def uncached_windows(self, examples: Sequence[Example]) -> Any:
        self.require_workable_settings()
        windows = self.cluster.together(lambda: self.task.windowing(self.config).make(examples))
        for advice in among("given", list(self.task.advice_on(windows, self.config))):
            log.warning("%s", advice)
        return windows

    @property
    def has_model(self) -> bool:
        return self._model is not None

    def load_model(self) -> Any:
        if self._model is None and (source := self.source):
            self.cluster.in_turn(source.weight_files)
            self._model = self.cluster.together(lambda: build_model(source, seed=self.config.seed))
            self._model.has_random_head |= self.record.get("has_random_head", False)
        return self._model

    def unfit_to_answer(self) -> str | None:
        """Why the model's answers would be worthless. It is loaded only if its tokenizer is right."""
        if mismatch := self.tokenizer_mismatch():
            return mismatch
        model, source, name = self.load_model(), self.source, self.config.model_name_or_path
        if getattr(model, "has_random_head", False):
            return (
                f"{name} has no trained question-answering head, so it would guess. Fine-tune it first, and use that "
                "run's output folder."
            )
        if source and "course" in self.record:
            since = partial(changes_since_export, source, self.record, model, self.encoder.behaviour)
            if changes := self.cluster.from_first(lambda: list(since())):
                log.warning("%s is not as it was trained, so it may answer badly: %s", name, "; ".join(changes))
        return None

    def require_fit_to_answer(self) -> None:
        if reason := self.unfit_to_answer():
            self.cluster.refuse(reason)

    def tokenizer_mismatch(self) -> str | None:
        if self.source is None or not (self.config.tokenizer_name or self._given[1] is not None):
            return None
        compare = partial(tokenizer_mismatch, self.source, self.record, self.tokenizer, self.encoder.behaviour)
        return self.cluster.from_first(compare)

    def files_digest(self) -> str:
        """Tells a model by its content, without loading it."""
        assert self.source
        return self.cluster.from_first(self.source.digest)

    def execution(self, *, training: bool) -> Execution:
        return Execution.choose(self.config, self.model_config.model_type, training=training)

    @property
    def shows_bars(self) -> bool:
        on_sagemaker = prefix_of(self.config).absolute().is_relative_to("/opt/ml")
        return self.cluster.is_first and not self.config.disable_tqdm and not on_sagemaker

    def evaluator(self, execution: Execution | None = None) -> Evaluator:
        execution = execution or self.execution(training=False)
        inference = self.task.inference(self.load_model(), execution, self.config)
        return Evaluator(
            inference, execution, self.cluster, self.config.per_device_eval_batch_size, bar=self.shows_bars
        )

    def results(self, examples: Sequence[Example], windows: Any, forward_pass: Pass) -> Results:
        return self.task.results(examples, windows, forward_pass.outputs, self.config)

    def answer(self, examples: Sequence[Example]) -> Results:
        """On every rank, with no cache."""
        windows = self.uncached_windows(examples)
        return self.results(examples, windows, self.evaluator().run(windows))

    def settle_no_answer(self, data_needs_it: bool = False, *, training: bool = False) -> None:
        """The flag decides whether it is allowed, then the model's own run, and only then the data."""
        if self.config.version_2_with_negative is not None:
            return
        allowed = bool(self.record.get("settings", {}).get("version_2_with_negative"))
        if "run_name" not in self.record or training:
            allowed = allowed or data_needs_it
        elif data_needs_it and not allowed:
            log.warning(
                "%s was trained to answer every question, and does so here, although some have no answer. To let it "
                "give none, pass --version_2_with_negative.",
                self.config.model_name_or_path,
            )
        self.config = replace(self.config, version_2_with_negative=allowed)

    def settle_no_answer_without_labels(self) -> None:
        nothing_says = self.config.version_2_with_negative is None and "run_name" not in self.record
        self.settle_no_answer()
        if nothing_says and self.task.must_be_allowed_no_answer and not self.config.version_2_with_negative:
            log.info(
                "Every question gets an answer. If %s was trained to give none, pass --version_2_with_negative",
                self.config.model_name_or_path,
            )


def _find(config: Config, revision: str | None) -> ModelSource:
    require_model_if_checkpoint(config.model_name_or_path)
    return ModelSource.find(config.model_name_or_path, revision, readable_caches_of(config))


def _require_question_answering(model: Any) -> None:
    kind = type(model).__name__
    is_tensorflow = hasattr(model, "build_in_name_scope")
    writes = is_tensorflow and model.config.model_type in GENERATIVE and model.can_generate()
    if not (writes or (is_tensorflow and hasattr(model, "qa_outputs"))):
        raise InputError(f"The model is a {kind}. Pass a TensorFlow question-answering model, as load_model returns.")
    require_supported(kind, model.config.to_dict())
    if not model.built:
        model.build_in_name_scope()
    if model.compute_dtype != "float32":
        raise InputError(
            f"The model was built under the Keras policy {model.dtype_policy.name}. Build it under float32: "
            "the job does its own mixed precision."
        )
