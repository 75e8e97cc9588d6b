"""Runs a generator one token at a time, for a beam search that chooses which rows continue, and with which tokens."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from squad_job.data.shapes import LONG_WINDOW
from squad_job.model.decoder import Cache, Decoder
from squad_job.model.generator import ROWS, Generator, State
from squad_job.model.kernels.execution import Execution

Choices = tuple[np.ndarray, np.ndarray]  # each row's top next tokens, [rows, 2 * beams]: log-probabilities, and ids
Advance = Callable[[list[int], list[int]], Choices]  # continues these rows with these tokens, and drops the rest


def generation_for(generator: Generator, execution: Execution, beams: int, max_new_tokens: int) -> "Generation":
    if isinstance(generator, Decoder) and execution.compiles_each_shape:
        return CompiledGeneration(generator, execution, beams, max_new_tokens)
    return Generation(generator, execution, beams)


class Generation:
    """Generates with a cache that grows with each token and drops finished rows, so it is traced once for any shape."""

    def __init__(self, generator: Generator, execution: Execution, beams: int) -> None:
        self._generator, self._beams = generator, beams
        self._begin = execution.traced(lambda batch: self._top_k(*generator.begin(batch)), [generator.batch_spec])
        self._any_shape = any_shape = replace(execution, static_shapes=False)
        self._step = any_shape.traced(
            lambda tokens, state: self._top_k(*generator.advance(tokens, state)), [ROWS, generator.state_spec]
        )
        self._pick = any_shape.traced(generator.pick, [generator.state_spec, ROWS])

    def begin(self, batch: Any) -> tuple[Choices, Advance]:
        """Runs the prompts. Returns the choices for each answer's first token, and a function that decodes the next."""
        best, state = self._begin(batch)
        return (best.values.numpy(), best.indices.numpy()), self._decoding_step(batch, state, len(best.values))

    def _decoding_step(self, batch: Any, state: State, rows: int) -> Advance:
        def advance(parents: list[int], tokens: list[int]) -> Choices:
            nonlocal state, rows
            if parents != list(range(rows)):
                state, rows = self._pick(state, np.array(parents, np.int32)), len(parents)
            best, state = self._step(np.array(tokens, np.int32), state)
            return best.values.numpy(), best.indices.numpy()

        return advance

    def _top_k(self, logits: tf.Tensor, state: State) -> tuple[Any, State]:
        return tf.math.top_k(tf.nn.log_softmax(logits), 2 * self._beams), state


class CompiledGeneration(Generation):
    """Generates with a cache of fixed size, so that each token is one compiled program.

    A question keeps its rows of the cache to the end, while the search drops those that have ended. With two beams and
    the first question answered, the search's rows 0 and 1 are the cache's rows 2 and 3.
    """

    def __init__(self, decoder: Decoder, execution: Execution, beams: int, max_new_tokens: int) -> None:
        super().__init__(decoder, execution, beams)
        self._execution, self._max_generated = execution, max_new_tokens - 1  # The last token is never an input.
        self._fixed = self._any_shape.traced(self._fixed_cache, [decoder.state_spec, tf.TensorSpec([2], tf.int32)])
        self._programs: dict[tuple[int, int], Callable[..., Any]] = {}

    def _decoding_step(self, batch: Any, state: State, rows: int) -> Advance:
        """Returns a function that decodes one token, and maps the search's shrinking rows to the cache's fixed ones."""
        size = questions, _ = self._size_for(batch, rows)
        program = self._programs.setdefault(size, self._execution.program(self._next_token, "token", []))
        prompt_kv, generated_kv = self._fixed(state, np.array(size, np.int32))
        lengths = batch.prompt_lengths[:questions].repeat(self._beams)
        cache_rows, count = np.arange(rows) * self._beams, 0  # the cache's row for each of the search's rows

        def advance(parents: list[int], tokens: list[int]) -> Choices:
            nonlocal generated_kv, cache_rows, count
            parent_rows = cache_rows[parents]
            first_rows = parent_rows - parent_rows % self._beams  # Each question's first row. They are sorted.
            cache_rows = first_rows + np.arange(len(parents)) - np.searchsorted(first_rows, first_rows)
            inputs = np.zeros((2, len(lengths)), np.int32)
            inputs[:, cache_rows] = tokens, parent_rows
            staged = self._execution.stage(*inputs, lengths, np.int32(count))
            choices, generated_kv = program(*staged, prompt_kv, generated_kv)
            count += 1
            values, ids = choices.numpy()[:, cache_rows]
            return values.view(np.float32), ids.view(np.int32)

        return advance

    def _size_for(self, batch: Any, rows: int) -> tuple[int, int]:
        """Returns the cache's numbers of questions and of prompt tokens. Each pair is compiled, so there are few."""
        width = min(max(_power_of_two(int(batch.prompt_lengths.max())), LONG_WINDOW), self._execution.max_length)
        is_tight = rows == 1 or width > LONG_WINDOW
        return min(_power_of_two(rows), len(batch.lengths)) if is_tight else len(batch.lengths), width

    def _fixed_cache(self, state: Cache, size: tf.Tensor) -> tuple[Any, Any]:
        """Pads the prompts' KV cache to `size`, (questions, tokens), and allocates one for all the tokens to come."""

        def padded(x: tf.Tensor) -> tf.Tensor:
            return tf.pad(x, [[0, size[0] - tf.shape(x)[0]], [0, 0], [0, size[1] - tf.shape(x)[2]], [0, 0]])

        def empty(x: tf.Tensor) -> tf.Tensor:
            return tf.zeros([size[0] * self._beams, x.shape[1], self._max_generated, x.shape[3]], x.dtype)

        return tf.nest.map_structure(padded, state.prompt_kv), tf.nest.map_structure(empty, state.generated_kv)

    def _next_token(
        self,
        tokens: tf.Tensor,
        parents: tf.Tensor,
        lengths: tf.Tensor,
        count: tf.Tensor,
        prompt_kv: Any,
        generated_kv: Any,
    ) -> tuple[tf.Tensor, Any]:
        """Returns the choices as one tensor, for one copy to the host, and the generated tokens' new cache."""
        generated_kv = Generator.pick(generated_kv, parents) if self._beams > 1 else generated_kv
        best, state = self._top_k(*self._generator.advance(tokens, Cache(lengths, prompt_kv, generated_kv, count)))
        choices = tf.stack([tf.bitcast(each, tf.uint32) for each in best])
        return choices, tf.nest.map_structure(lambda x: x[:, :, 1:], state.generated_kv)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
