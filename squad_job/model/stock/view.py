"""Shows a model that is being trained to a caller who asks for it as a transformers model."""

from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from squad_job.model.loading import as_stock_model
from squad_job.model.weights import Model, Weight


class StockView:
    """Keeps a transformers copy of a model equal to it. The copy is made only if somebody asks.

    The run goes on training its own variables, so LoRA need not keep its adapters merged for the copy's sake.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._stock_model: Model | None = None
        self._is_lent = False  # True while a caller's code runs, and may change the copy.

    def get(self) -> Model:
        """Returns the model as it is now, in transformers' class if that has one for it."""
        if self._stock_model is None:
            self._stock_model = as_stock_model(self._model)
        elif self._has_copy and not self._is_lent:
            self._refresh()
        return self._stock_model

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Brings any copy up to date for the caller's code, and afterwards takes over what that has changed in it."""
        if self._has_copy:
            self._refresh()
        self._is_lent = True
        try:
            yield
            self.take_changes()
        finally:
            self._is_lent = False

    def take_changes(self) -> None:
        """Gives the model what the caller's code has changed so far in the copy that it has been lent."""
        if self._is_lent and self._has_copy:
            self._copy_back()

    @property
    def _has_copy(self) -> bool:
        return self._stock_model is not None and self._stock_model is not self._model

    def _pairs(self) -> list[tuple[Weight, tf.Variable]]:
        """Pairs each of the model's weights with the copy's variable."""
        assert self._stock_model
        copies = {self._stock_model.short_name(weight.name): weight.variable for weight in self._stock_model.weights}
        return [(weight, copies[self._model.short_name(weight.name)]) for weight in self._model.weights]

    @tf.function(autograph=False)
    def _refresh(self) -> None:
        for weight, copy in self._pairs():
            copy.assign(weight.merged())

    @tf.function(autograph=False)
    def _copy_back(self) -> None:
        for weight, copy in self._pairs():
            if not weight.adapter:  # Otherwise the copy holds a sum, which cannot be taken apart.
                weight.variable.assign(copy)
