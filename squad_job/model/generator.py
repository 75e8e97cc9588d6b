"""What the generative task needs of a model that writes its answers."""

from abc import ABC, abstractmethod
from typing import Any

import tensorflow as tf

from squad_job.model.kernels.dropout import Dropout

GRID = tf.TensorSpec([None, None], tf.int32)
ROWS = tf.TensorSpec([None], tf.int32)
State = Any  # a nest of what writing the next token needs: masks, and the cache of keys and values


class Generator(ABC):
    batch_spec: Any
    state_spec: State

    @abstractmethod
    def target_logits(self, batch: Any, dropout: Dropout) -> tuple[tf.Tensor, tf.Tensor]:
        """The logits [tokens, vocabulary] for the targets' tokens, and those tokens. Filler has the token `PADDING`."""

    @abstractmethod
    def begin(self, batch: Any) -> tuple[tf.Tensor, State]:
        """The logits [rows, vocabulary] of each answer's first token."""

    @abstractmethod
    def advance(self, tokens: tf.Tensor, state: State) -> tuple[tf.Tensor, State]: ...

    @staticmethod
    def pick(state: State, rows: tf.Tensor) -> State:
        # GPT-2 stacks keys and values along a fifth, leading axis.
        return tf.nest.map_structure(lambda each: tf.gather(each, rows, axis=int(each.shape.rank == 5)), state)
