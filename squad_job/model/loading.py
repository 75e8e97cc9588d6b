"""Builds the transformers TensorFlow model and fills it from a source's files."""

import logging
from typing import Any

import numpy as np
from transformers import TFAutoModelForCausalLM, TFAutoModelForQuestionAnswering, TFAutoModelForSeq2SeqLM

from squad_job.model.families import DECODERS, ENCODER_DECODERS, GENERATIVE, POSITIONS_AFTER_PADDING
from squad_job.model.output_layer import with_output_layer_settled
from squad_job.model.source import ModelSource
from squad_job.model.tensor_files import read_tensors
from squad_job.model.weights import assign_tensors, unused_tensors

log = logging.getLogger(__name__)

_BUILDERS = dict.fromkeys(ENCODER_DECODERS, TFAutoModelForSeq2SeqLM) | dict.fromkeys(DECODERS, TFAutoModelForCausalLM)


def build_model(source: ModelSource, *, seed: int) -> Any:
    """The model's `has_random_head` says whether the files lacked the question-answering head."""
    # `from_pretrained` cannot read safetensors into a TensorFlow model in transformers 4.57.
    config, tensors = _read(source)
    model = _new_model(config)
    model.build_in_name_scope()
    model.has_random_head = not assign_tensors(model, tensors, source=source.name, seed=seed)
    if model.has_random_head:
        log.info("%s has no question-answering head, so it starts with a random one", source.name)
    _warn_of_what_is_ignored(model, tensors, source.name)
    return model


def load_weights(model: Any, source: ModelSource, *, seed: int) -> bool:
    """Returns whether the files had a question-answering head."""
    return assign_tensors(model, _read(source)[1], source=source.name, seed=seed)


def _read(source: ModelSource) -> tuple[Any, dict[str, np.ndarray]]:
    config, tensors = source.config(), read_tensors(source.weight_files())
    if config.model_type in GENERATIVE:
        tensors = with_output_layer_settled(config, tensors, source.name)
    return config, tensors


def _new_model(config: Any) -> Any:
    if config.model_type in DECODERS and not config.tie_word_embeddings:
        from squad_job.model.untied_gpt2 import TFGPT2LMHeadModel

        return TFGPT2LMHeadModel(config)
    return _BUILDERS.get(config.model_type, TFAutoModelForQuestionAnswering).from_config(config)


def _warn_of_what_is_ignored(model: Any, tensors: dict[str, np.ndarray], name: str) -> None:
    if unused := unused_tensors(model, tensors):
        log.warning(
            "The config.json of %s has no place for %d of its weights, such as %s, so they are left out. Check that "
            "the two belong together.",
            *(name, len(unused), unused[0]),
        )
    if model.config.model_type in POSITIONS_AFTER_PADDING and model.config.pad_token_id != 1:
        log.warning(
            "%s has the pad_token_id %s, but its TensorFlow class numbers positions as if that were 1. Its logits "
            "therefore differ from PyTorch's, and so will its export's. Choose another model to use with PyTorch.",
            *(name, model.config.pad_token_id),
        )
