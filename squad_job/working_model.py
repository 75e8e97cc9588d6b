"""Holds the model that a `Trainer` or a command trains and answers with, from its files to its trained weights."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.config.roles import saved_settings
from squad_job.errors import explaining_os_errors
from squad_job.evaluation.confidence import Calibration
from squad_job.inference.answering import AnsweringModel
from squad_job.inference.calibrations import own_calibration
from squad_job.inference.loaded_model import LoadedModel
from squad_job.inference.run_windows import Workers
from squad_job.inference.weights import load_weights, weights_unfit
from squad_job.model.export import Exporter
from squad_job.model.files.finding import ModelFiles
from squad_job.model.files.record import CALIBRATION, RunRecord
from squad_job.model.loading import as_stock_model, reload_weights
from squad_job.model.model_types import is_marked_multi_span, mark_multi_span
from squad_job.model.source import Source, find_model, open_source, source_of_model, tokenizer_mismatch
from squad_job.model.stock.models import as_model
from squad_job.model.stock.view import StockView
from squad_job.model.weights import Model, copies_of
from squad_job.resolving import head_mismatch, resolve_settings
from squad_job.runs.lineage import Lineage, contexts_of_given_model
from squad_job.runs.outputs import publish_model

log = logging.getLogger(__name__)


class WorkingModel:
    """One rank's model. It is first opened, which reads its config and tokenizer, and then loaded.

    `model` and `tokenizer` are a Python caller's own. With `stock`, weights load into transformers' class.
    """

    source: Source  # once it is open

    def __init__(self, config: Config, model: Any = None, tokenizer: Any = None, *, stock: bool = False) -> None:
        self._config, self._given_model, self._given_tokenizer = config, model, tokenizer
        self._stock = stock or config.batching == "padded"
        self._given_trained_on = contexts_of_given_model(model)
        self._model: Model | None = None
        self._view: StockView | None = None  # while a run holds the variables
        self._caller_has_it = model is not None  # and so may have changed it
        self._starting_tensors: dict[str, Any] | None = None  # kept only if the files may not have them
        # Once it has been trained:
        self._began_with_random_head = False
        self._trained_with: Config | None = None
        self._trained_lineage: Lineage | None = None
        self.calibration: Calibration | None = None
        self._for_answering: tuple[list[Any], LoadedModel] | None = None  # with the variables that its graphs read
        self._answering: tuple[Any, AnsweringModel] | None = None  # with the model and calibration that it has

    @property
    def is_open(self) -> bool:
        return hasattr(self, "source")

    @property
    def is_loaded(self) -> bool:
        return self._model is not None

    @property
    def may_differ_from_files(self) -> bool:
        """Whether a caller has given the starting model or its tokenizer, or has had a chance to change it."""
        is_given = self._given_model is not None or self._given_tokenizer is not None
        return is_given or bool(self._starting_tensors) or (self.is_loaded and not self._trained_with)

    def find_files(self) -> ModelFiles | None:
        return find_model(self._config) if self._given_model is None else None

    def open(self, files: ModelFiles | None) -> None:
        """Reads the config and the tokenizer, from `files` or else from the caller's model."""
        if files:
            self._model, self.source = None, open_source(self._config, files, self._given_tokenizer)
        else:
            model = as_model(self._given_model)
            self._model, self.source = model, source_of_model(self._config, model.config, self._given_tokenizer)

    def load(self) -> Model:
        """Returns the model as it is now. The first call reads the weights."""
        if self._model is None:
            self._model = load_weights(self.source, seed=self._config.seed, stock=self._stock)
        elif self._view:
            self._view.take_changes()
        elif self._model.stock is not None:  # The caller may have replaced variables, as by resizing the embeddings.
            self._model = as_model(self._model.stock)
        return self._model

    def given_model(self) -> Model | None:
        return None if self._given_model is None else self.load()

    def for_caller(self) -> Any:
        """Returns the transformers model, if it has a class for this one. Outside a run, it takes the weights."""
        if self._view:
            model = self._view.get()
        else:
            model = self._model = as_stock_model(self.load())
        self.lineage().attach_to(model.for_caller)
        self._caller_has_it = True
        return model.for_caller

    @contextmanager
    def held_by_a_run(self) -> Iterator[StockView]:
        """Keeps the weights in the variables that they are in. A caller who asks meanwhile gets a copy."""
        self._view = StockView(self.load())
        try:
            yield self._view
        finally:
            self._view = None

    def starting_lineage(self) -> Lineage:
        return Lineage.of(self._config, self.source, self._given_trained_on)

    def lineage(self) -> Lineage:
        return self._trained_lineage or self.starting_lineage()

    def note_trained(self, settings: Config, lineage: Lineage) -> None:
        """Notes that a run with these settings is about to change the weights."""
        self._trained_with, self._trained_lineage = settings, lineage
        self.calibration = self._for_answering = self._answering = None
        model = self.load()
        self._began_with_random_head = model.has_random_head
        lineage.attach_to(model.for_caller)
        model.mark_head(is_random=False)
        mark_multi_span(model.config, is_on=bool(settings.multi_span))

    def restore_starting_weights(self) -> None:
        """Goes back to the weights from before training. A run is known by those, so it needs them to resume."""
        if not self._trained_with:  # A model that the caller has had may differ from its files.
            self._starting_tensors = copies_of(self.load().weights) if self.is_loaded and self._caller_has_it else None
            return
        self.load().mark_head(is_random=self._began_with_random_head)
        self._assign_starting_weights()

    def undo_unless_trained(self) -> None:
        """Undoes what a run that failed before its training did to the weights, such as starting a new head."""
        if not self._trained_with:
            self._assign_starting_weights()

    def _assign_starting_weights(self) -> None:
        if self._starting_tensors:
            self.load().assign(self._starting_tensors)
        elif self.source.files:
            reload_weights(self.load(), self.source.files, seed=self._config.seed)

    def loaded_for_answering(self) -> LoadedModel:
        """Returns the model with its graphs. They read the variables' current values, so they are kept."""
        model = self.load()
        variables = [variable.ref() for variable in model.variables]
        if not (self._for_answering and self._for_answering[0] == variables):
            if not self._trained_with:  # People score a model before it trains, for a baseline, so it is not refused.
                unfit = tokenizer_mismatch(self.source) or weights_unfit(self.source, model)
                if reason := unfit or head_mismatch(self._config, self.source):
                    log.warning("%s", reason)
            self._for_answering = variables, LoadedModel(self.source, model)
        return self._for_answering[1]

    def answering(self, workers: Workers, compute_metrics: Callable[..., dict[str, float]] | None) -> AnsweringModel:
        """Returns the model that answers with the current weights, on these workers."""
        settings, loaded = self._trained_with or self._config, self.loaded_for_answering()
        if not (self._answering and self._answering[0] == (loaded, self.calibration)):
            made = AnsweringModel(
                settings, loaded, self._current_calibration(), self.lineage(), workers, compute_metrics
            )
            self._answering = (loaded, self.calibration), made
        self._answering[1].workers = workers
        return self._answering[1]

    def save(self, folder: Path) -> None:
        """Writes the model as it is now, outside any run."""
        self._write(folder, self._trained_with, self.lineage(), self._current_calibration())

    @explaining_os_errors()
    def save_starting_model(self, folder: Path) -> None:
        """Writes the model as it was before any training, for a search's trials."""
        model = self.load()
        current, has_random_head = copies_of(model.weights), model.has_random_head
        is_multi_span = is_marked_multi_span(model.config)
        try:
            self.restore_starting_weights()
            mark_multi_span(model.config, is_on=self.source.is_multi_span)
            self._write(folder, None, self.starting_lineage(), None)
        finally:
            self.load().assign(current)
            self.load().mark_head(is_random=has_random_head)
            mark_multi_span(model.config, is_on=is_multi_span)

    def _write(
        self, folder: Path, trained_with: Config | None, lineage: Lineage, calibration: Calibration | None
    ) -> None:
        model = self.load()

        def write(staging: Path) -> None:
            Exporter(model, self.source.tokenizer).snapshot()(staging)
            if calibration:
                calibration.write(staging / CALIBRATION)

        settings = trained_with or resolve_settings(self._config, self.source, has_unanswerable=False)
        record: RunRecord = {"settings": saved_settings(settings), "has_random_head": model.has_random_head}
        publish_model(folder, record | lineage.to_record(), write)

    def _current_calibration(self) -> Calibration | None:
        """Returns the last run's calibration. The source's own is only for the weights that it came with."""
        return self.calibration if self._trained_with else own_calibration(self.source)
