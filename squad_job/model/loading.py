"""Builds a model, and fills it from its files."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from squad_job.model.architectures.base import own_architecture
from squad_job.model.architectures.llama import EMBEDDINGS
from squad_job.model.files.finding import ModelFiles
from squad_job.model.files.tensors import read_tensors
from squad_job.model.model_types import LLAMAS, STOCK_GENERATIVE, has_stock_class
from squad_job.model.stock.models import new_stock_model
from squad_job.model.stock.output_layer import with_output_layer_settled
from squad_job.model.weights import OUTPUT_LAYER, Model, copies_of

log = logging.getLogger(__name__)


def build_model(files: ModelFiles, *, seed: int, stock: bool = False) -> Model:
    """Loads a model. With `stock`, the variables are a transformers model's, wherever that has the class."""
    config, tensors = _read(files)
    architecture = own_architecture(config)
    if architecture is None or (stock and has_stock_class(config.model_type)):
        model = new_stock_model(config)
    else:
        model = architecture.new_model()
    model.mark_head(is_random=not model.assign(tensors, origin=files.name, seed=seed))
    if model.has_random_head:
        log.info("%s has no question-answering head, so it starts with a random one", files.name)
    _warn_of_what_is_ignored(model, tensors, files.name)
    return model


def as_stock_model(model: Model) -> Model:
    """Copies the weights into transformers' class, unless they are in it already or it has no such class."""
    if model.stock is not None or not has_stock_class(model.config.model_type):
        return model
    converted = new_stock_model(model.config)
    converted.assign(copies_of(model.weights))
    converted.mark_head(is_random=model.has_random_head)
    return converted


def reload_weights(model: Model, files: ModelFiles, *, seed: int) -> None:
    model.assign(_read(files)[1], origin=files.name, seed=seed)


def _read(files: ModelFiles) -> tuple[Any, Mapping[str, np.ndarray]]:
    config, tensors = files.config(), read_tensors(files.weight_files())
    if config.model_type in STOCK_GENERATIVE:
        tensors = with_output_layer_settled(config, dict(tensors), files.name)
    elif config.model_type in LLAMAS:
        if config.tie_word_embeddings and OUTPUT_LAYER in tensors:  # As in transformers 5, one that differs is used.
            config.tie_word_embeddings = np.array_equal(tensors[OUTPUT_LAYER], tensors.get(f"model.{EMBEDDINGS}", []))
    elif architecture := own_architecture(config):
        tensors = {name: value for name, value in tensors.items() if not architecture.is_for_another_model(name)}
    return config, tensors


def _warn_of_what_is_ignored(model: Model, tensors: Mapping[str, np.ndarray], name: str) -> None:
    if unused := model.unused_among(tensors):
        log.warning(
            "The config.json of %s has no place for %d of its weights, such as %s, so they are left out. Check that "
            "the two belong together.",
            *(name, len(unused), unused[0]),
        )
