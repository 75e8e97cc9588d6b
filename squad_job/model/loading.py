"""Builds the transformers TensorFlow model and fills it from a source's files."""

import logging
from typing import Any

from transformers import TFAutoModelForCausalLM, TFAutoModelForQuestionAnswering, TFAutoModelForSeq2SeqLM

from squad_job.errors import InputError
from squad_job.model.families import DECODERS, ENCODER_DECODERS
from squad_job.model.source import ModelSource
from squad_job.model.tensor_files import read_tensors
from squad_job.model.weights import assign_tensors

log = logging.getLogger(__name__)

_BUILDERS = dict.fromkeys(ENCODER_DECODERS, TFAutoModelForSeq2SeqLM) | dict.fromkeys(DECODERS, TFAutoModelForCausalLM)


def build_model(source: ModelSource, *, seed: int, require_head: bool = False) -> Any:
    """The model's `has_random_head` says whether the files lacked the question-answering head."""
    # `from_pretrained` cannot read safetensors into a TensorFlow model in transformers 4.57.
    config = source.config()
    model = _BUILDERS.get(config.model_type, TFAutoModelForQuestionAnswering).from_config(config)
    model.build_in_name_scope()
    model.has_random_head = not load_weights(model, source, seed=seed)
    if model.has_random_head:
        if require_head:
            raise InputError(f"{source.name} has no question-answering head, so it would guess. Fine-tune it first.")
        log.info("%s has no question-answering head, so it starts with a random one", source.name)
    return model


def load_weights(model: Any, source: ModelSource, *, seed: int) -> bool:
    """Returns whether the files had a question-answering head."""
    return assign_tensors(model, read_tensors(source.weight_files()), source=source.name, seed=seed)
