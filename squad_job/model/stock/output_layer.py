"""Decides whether a generative model's output layer is its embeddings, or a matrix of its own.

In transformers 4, `tie_word_embeddings` decides that, and a tied T5 also scales its output. transformers 5 sets it in
every T5's config, uses a stored output layer all the same, and scales by `scale_decoder_outputs`, or in mT5 never.
We put each model in the terms of transformers 4, which both versions read alike.
"""

import logging
from typing import Any

import numpy as np

from squad_job.errors import InputError
from squad_job.model.model_types import DECODERS
from squad_job.model.weights import OUTPUT_LAYER

log = logging.getLogger(__name__)

_T5_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_GPT2_EMBEDDINGS = ("transformer.wte.weight", "wte.weight")


def with_output_layer_settled(config: Any, tensors: dict[str, np.ndarray], source: str) -> dict[str, np.ndarray]:
    """Sets `config.tie_word_embeddings`. Returns the tensors with the embeddings once, and `lm_head` if untied."""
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


def _unscaled_t5_output(config: Any, embeddings: np.ndarray, own: np.ndarray | None, source: str) -> np.ndarray | None:
    """Returns the output matrix with T5's scale folded in, or None if tied. It may set `tie_word_embeddings`."""
    said_tied = config.tie_word_embeddings
    scaled = vars(config).pop("scale_decoder_outputs", said_tied) and config.model_type == "t5"
    # transformers 4 keeps `scale_decoder_outputs` without reading it, but never stores a tied model's output layer.
    if str(config.transformers_version or 4).startswith(("2", "3", "4")) and not (said_tied and own is not None):
        return own
    config.tie_word_embeddings = scaled and own is None
    if own is not None:
        return own.astype(np.float32) * config.d_model**-0.5 if scaled else own
    if not scaled:
        log.info("The output layer of %s starts as a copy of its embeddings, and learns apart from them", source)
    return None if scaled else embeddings
