"""Where each supported encoder keeps its weights, under PyTorch's names without the base model's prefix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Family:
    """The defaults describe BERT. Dropout rates and the activation are named by their field in the model's config."""

    layers: Callable[[Any], list[str]] = lambda config: [f"encoder.layer.{n}" for n in range(config.num_hidden_layers)]
    query_key_value: tuple[str, str, str] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    expand: str = "intermediate.dense"
    contract: str = "output.dense"
    output_norm: str = "output.LayerNorm"
    # Widens small embeddings to the hidden size, in the models that have this weight.
    embedding_projection: str | None = None
    activation: str = "hidden_act"
    hidden_dropout: str = "hidden_dropout_prob"
    attention_dropout: str = "attention_probs_dropout_prob"
    attention_output_dropout: str | None = "hidden_dropout_prob"
    head_dropout: str | None = None


def _albert_layers(config: Any) -> list[str]:
    groups = [n * config.num_hidden_groups // config.num_hidden_layers for n in range(config.num_hidden_layers)]
    inner = range(config.inner_group_num)
    return [f"encoder.albert_layer_groups.{group}.albert_layers.{n}" for group in groups for n in inner]


_BERT = Family()

FAMILIES = {
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "electra": replace(_BERT, embedding_projection="embeddings_project"),
    "albert": Family(
        layers=_albert_layers,
        query_key_value=("attention.query", "attention.key", "attention.value"),
        attention_output="attention.dense",
        attention_norm="attention.LayerNorm",
        expand="ffn",
        contract="ffn_output",
        output_norm="full_layer_layer_norm",
        embedding_projection="encoder.embedding_hidden_mapping_in",
    ),
    "distilbert": Family(
        layers=lambda config: [f"transformer.layer.{n}" for n in range(config.n_layers)],
        query_key_value=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        expand="ffn.lin1",
        contract="ffn.lin2",
        output_norm="output_layer_norm",
        activation="activation",
        hidden_dropout="dropout",
        attention_dropout="attention_dropout",
        attention_output_dropout=None,
        head_dropout="qa_dropout",
    ),
}

# The types that write their answers. Every other is taken for an encoder.
ENCODER_DECODERS, DECODERS = ("t5", "mt5"), ("gpt2",)
GENERATIVE = ENCODER_DECODERS + DECODERS
# These run without XLA. Of the encoders, DeBERTa v1 and Longformer fail to compile, and LayoutLMv3 was not tried.
UNCOMPILED = (*GENERATIVE, "deberta", "longformer", "layoutlmv3")
OVERFLOW_IN_FP16 = ("t5", "mt5")

# These number their positions from after the padding token's id, which TensorFlow's classes take to be 1.
POSITIONS_AFTER_PADDING = {"roberta", "xlm-roberta", "camembert", "roberta-prelayernorm", "longformer"}
_ROBERTA_POSITIONS = {*POSITIONS_AFTER_PADDING, "mpnet"}  # MPNet takes it to be 1 in PyTorch too.


def first_position(config: Any) -> int:
    return 2 if config.model_type in _ROBERTA_POSITIONS else 0


def longest_window(config: Any) -> int | None:
    positions = getattr(config, "max_position_embeddings", None)
    return positions - first_position(config) if positions else None
