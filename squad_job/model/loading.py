"""Builds a model, and fills it from its files."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from squad_job.errors import InputError
from squad_job.model.architectures.base import own_architecture
from squad_job.model.architectures.llama import EMBEDDINGS
from squad_job.model.files.finding import ModelFiles
from squad_job.model.files.tensors import read_tensors
from squad_job.model.model_types import DECODERS, LLAMAS, STOCK_GENERATIVE, has_stock_class
from squad_job.model.stock.models import new_stock_model
from squad_job.model.weights import OUTPUT_LAYER, Model, copies_of

log = logging.getLogger(__name__)

_T5_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_GPT2_EMBEDDINGS = ("transformer.wte.weight", "wte.weight")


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
    if unused := model.unused_among(tensors):
        log.warning(
            "The config.json of %s has no place for %d of its weights, such as %s, so they are left out. Check that "
            "the two belong together.",
            *(files.name, len(unused), unused[0]),
        )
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
    """Returns the config and the weights, made to agree on whether the output layer is tied."""
    config, tensors = files.config(), read_tensors(files.weight_files())
    if config.model_type in STOCK_GENERATIVE:
        tensors = _with_output_layer_settled(config, dict(tensors), files.name)
    elif config.model_type in LLAMAS:
        if config.tie_word_embeddings and OUTPUT_LAYER in tensors:  # As in transformers 5, one that differs is used.
            config.tie_word_embeddings = np.array_equal(tensors[OUTPUT_LAYER], tensors.get(f"model.{EMBEDDINGS}", []))
    elif architecture := own_architecture(config):
        tensors = {name: value for name, value in tensors.items() if not architecture.is_for_another_model(name)}
    return config, tensors


def _with_output_layer_settled(config: Any, tensors: dict[str, np.ndarray], source: str) -> dict[str, np.ndarray]:
    """Sets a T5's or GPT-2's `tie_word_embeddings`. Returns the tensors, with one embedding and `lm_head` if untied.

    In transformers 4, that option decides the tying, and a tied T5 also scales its output. transformers 5 sets it in
    every T5's config, uses a stored output layer all the same, and scales by `scale_decoder_outputs`, or in mT5 never.
    We put each model in the terms of transformers 4, which both versions read alike.
    """
    is_t5 = config.model_type not in DECODERS
    names = _T5_EMBEDDINGS if is_t5 else _GPT2_EMBEDDINGS
    # Tied weights are stored under any one of their names, or under several.
    stored = [name for name in (*names, *[OUTPUT_LAYER] * config.tie_word_embeddings) if name in tensors]
    if not stored:
        return tensors
    embeddings = tensors[stored[0]]
    if apart := [name for name in stored[1:] if name in names and not np.array_equal(tensors[name], embeddings)]:
        raise InputError(
            f"In {source}, {apart[0]} differs from {stored[0]}, but the TensorFlow model has one table of embeddings. "
            "Choose a model whose encoder and decoder share theirs."
        )
    output = tensors.get(OUTPUT_LAYER)
    if config.tie_word_embeddings and output is not None and np.array_equal(output, embeddings):
        output = None
    if is_t5:
        output = _unscaled_t5_output(config, embeddings, output, source)
    else:
        config.tie_word_embeddings = output is None
    others = {name: value for name, value in tensors.items() if name not in (*names, OUTPUT_LAYER)}
    return others | {names[0]: embeddings} | ({} if output is None else {OUTPUT_LAYER: output})


def _unscaled_t5_output(config: Any, embeddings: np.ndarray, head: np.ndarray | None, source: str) -> np.ndarray | None:
    """Returns the output matrix with T5's scale folded in, or None if tied. It may set `tie_word_embeddings`."""
    was_tied = config.tie_word_embeddings
    scaled = vars(config).pop("scale_decoder_outputs", was_tied) and config.model_type == "t5"
    # transformers 4 keeps `scale_decoder_outputs` without reading it, but never stores a tied model's output layer.
    if str(config.transformers_version or 4).startswith(("2", "3", "4")) and not (was_tied and head is not None):
        return head
    config.tie_word_embeddings = scaled and head is None
    if head is not None:
        return head.astype(np.float32) * config.d_model**-0.5 if scaled else head
    if not scaled:
        log.info("The output layer of %s starts as a copy of its embeddings, and learns apart from them", source)
    return None if scaled else embeddings
