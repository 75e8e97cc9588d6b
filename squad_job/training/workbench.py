"""What training and scoring both start from: the cluster, the model's files, its tokenizer and the windows."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from squad_job import runtime
from squad_job.config import Config, inherit
from squad_job.data.cache import WindowCache
from squad_job.data.examples import Example
from squad_job.data.selection import Selection
from squad_job.data.tokens import TextEncoder
from squad_job.data.windows import Windows, WindowSettings, long_answer_warning, make_windows
from squad_job.errors import InputError
from squad_job.evaluation.decoding import decode
from squad_job.evaluation.languages import language_hint
from squad_job.evaluation.results import Results
from squad_job.files import require_writable
from squad_job.model.families import longest_window
from squad_job.model.loading import build_model
from squad_job.model.source import ModelSource, as_fast_tokenizer, require_supported
from squad_job.places import cache_dir_of, prefix_of, readable_caches_of, shared_cache_of
from squad_job.training.checkpoint_files import require_whole_if_checkpoint
from squad_job.training.evaluator import Evaluator, Pass
from squad_job.training.execution import Execution
from squad_job.training.outputs import record_of
from squad_job.training.parts import Parts
from squad_job.training.question_sets import RunData, prepare_data
from squad_job.training.span_metrics import loss_from

log = logging.getLogger(__name__)


class Workbench:
    """Does the cheap checks first, and leaves the weights until `load_model`, so that a typo costs seconds."""

    def __init__(self, config: Config, model: Any = None, tokenizer: Any = None, parts: Parts | None = None) -> None:
        self.parts = parts or Parts()
        self.cluster = cluster = runtime.start()
        if config.full_determinism:
            runtime.make_deterministic(config.seed)
        self._model = model
        self.source: ModelSource | None = None
        self.record: dict[str, Any] = {}  # of the run that made the model, if it was one of ours
        if model is None:
            self.source = source = cluster.from_first(lambda: _find(config))
            self.model_config = cluster.in_turn(source.config)
            self.record = cluster.from_first(lambda: record_of(source))
        else:
            self.model_config = model.config
            cluster.together(lambda: _require_question_answering(model))
        self.config = inherit(config, self.record.get("settings", {}))
        if config.null_score_diff_threshold == "best":
            self.config = replace(self.config, null_score_diff_threshold=cluster.together(self._saved_threshold))
        self.tokenizer = cluster.in_turn(lambda: self._tokenizer(tokenizer))
        self.encoder = cluster.together(lambda: TextEncoder(self.tokenizer))
        cluster.together(self._require_matching_tokenizer)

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
        if len(self.tokenizer) > self.model_config.vocab_size or 0 < types <= max(self.encoder.frame.types):
            raise InputError(
                f"The tokenizer of {self.tokenizer.name_or_path} gives tokens that {config.model_name_or_path} has no "
                "embedding for. Use the tokenizer that the model was trained with (--tokenizer_name)."
            )

    def _require_workable_settings(self) -> None:
        config, longest = self.config, longest_window(self.model_config)
        if longest and config.max_seq_length > longest:
            raise InputError(
                f"--max_seq_length is {config.max_seq_length}, but {config.model_name_or_path} has positions for "
                f"{longest} tokens. Use {longest} or less: a longer context is cut into overlapping windows."
            )
        self.execution(training=False)  # Refuses a --batching that this model lacks.

    def prepare(self, select: Callable[[], Selection]) -> RunData:
        """Also settles whether "no answer" is allowed."""
        config = self.config
        self.cluster.together(self._require_workable_settings)
        folder, shared = cache_dir_of(config), shared_cache_of(config)
        flag = "--cache_dir" if config.cache_dir and not shared else "--fsx_prefix"
        self.cluster.together(lambda: require_writable(folder, flag))
        windows = WindowCache(readable_caches_of(config), self.encoder, WindowSettings.of(config), shared)
        data = prepare_data(select, windows, self.cluster, overwrite=config.overwrite_cache)
        if config.version_2_with_negative is None:
            self.config = replace(config, version_2_with_negative=data.has_unanswerable)
        self.cluster.from_first(lambda: self._advise(data))
        return data

    def _advise(self, data: RunData) -> None:
        sets = [questions for questions in (data.train, *data.held_out) if questions]
        lengths = [long_answer_warning(questions.windows, self.config.max_answer_length) for questions in sets]
        scored = [questions.examples for questions in data.held_out if questions.examples[0].labelled]
        hints = [language_hint(examples, self.config.language) for examples in scored]
        for advice in dict.fromkeys([next(filter(None, lengths), None), *hints]):
            if advice:
                log.warning("%s", advice)
        if data.train and (unfit := len(data.train.windows.answers_in_no_window())) > 0.01 * data.train.questions:
            log.warning("%d training answers fit whole in no window. Raise --doc_stride or --max_seq_length.", unfit)

    def uncached_windows(self, examples: Sequence[Example]) -> Windows:
        self.cluster.together(self._require_workable_settings)
        return self.cluster.together(lambda: make_windows(examples, self.encoder, WindowSettings.of(self.config)))

    @property
    def has_model(self) -> bool:
        return self._model is not None

    def load_model(self) -> Any:
        if self._model is None and (source := self.source):
            self.cluster.in_turn(source.weight_files)
            self._model = self.cluster.together(lambda: build_model(source, seed=self.config.seed))
        return self._model

    def execution(self, *, training: bool) -> Execution:
        return Execution.choose(self.config, self.model_config.model_type, training=training)

    @property
    def shows_bars(self) -> bool:
        on_sagemaker = prefix_of(self.config).absolute().is_relative_to("/opt/ml")
        return self.cluster.is_first and not self.config.disable_tqdm and not on_sagemaker

    def evaluator(self, execution: Execution) -> Evaluator:
        batch_size, loss = self.config.per_device_eval_batch_size, loss_from(self.parts.compute_loss)
        return Evaluator(self.load_model(), execution, self.cluster, batch_size, bar=self.shows_bars, loss=loss)

    def results(self, examples: Sequence[Example], windows: Windows, forward_pass: Pass) -> Results:
        config, allow_null = self.config, bool(self.config.version_2_with_negative)
        predictions = decode(
            examples,
            windows,
            forward_pass.logits,
            n_best_size=config.n_best_size,
            max_answer_length=config.max_answer_length,
            allow_null=allow_null,
        )
        threshold = float(config.null_score_diff_threshold)
        return Results(examples, predictions, allow_null, threshold, config.language, self.parts.compute_metrics)


def _find(config: Config) -> ModelSource:
    require_whole_if_checkpoint(config.model_name_or_path)
    return ModelSource.find(config.model_name_or_path, config.model_revision, readable_caches_of(config))


def _require_question_answering(model: Any) -> None:
    kind = type(model).__name__
    if not hasattr(model, "qa_outputs") or not hasattr(model, "build_in_name_scope"):
        raise InputError(f"The model is a {kind}. Pass a TensorFlow question-answering model, as load_model returns.")
    require_supported(kind, model.config.to_dict())
    if not model.built:
        model.build_in_name_scope()
    if model.compute_dtype != "float32":
        raise InputError(
            f"The model was built under the Keras policy {model.dtype_policy.name}. Build it under float32: "
            "the job does its own mixed precision."
        )
