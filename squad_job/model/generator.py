"""What the generative task needs of a model that generates its answers."""

from abc import ABC, abstractmethod
from typing import Any

import tensorflow as tf

from squad_job.model.kernels.dropout import Dropout

GRID = tf.TensorSpec([None, None], tf.int32)
ROWS = tf.TensorSpec([None], tf.int32)
State = Any  # a nest of what generating the next token needs: masks, and the KV cache


class Generator(ABC):
    batch_spec: Any
    state_spec: State

    @abstractmethod
    def target_logits(self, batch: Any, dropout: Dropout) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns logits [tokens, vocabulary] for the target tokens, and those tokens. Filler has the id `PADDING`."""

    @abstractmethod
    def begin(self, batch: Any) -> tuple[tf.Tensor, State]:
        """Runs the prompts, and returns the logits [rows, vocabulary] of each answer's first token, and the state."""

    @abstractmethod
    def advance(self, tokens: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        """Appends one token to each row, and returns the next token's logits [rows, vocabulary] and the new state."""

    @staticmethod
    def pick(state: State, rows: tf.Tensor) -> State:
        """Keeps these rows of the state, in this order. GPT-2 stacks keys and values on a fifth, leading axis."""
        return tf.nest.map_structure(lambda each: tf.gather(each, rows, axis=int(each.shape.rank == 5)), state)
