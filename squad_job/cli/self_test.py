"""`doctor --self_test`: checks and times each fast path against transformers' own model, on this device."""

import time
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import tensorflow as tf
from transformers import BertConfig, TFAutoModelForQuestionAnswering

from squad_job.api import load_model
from squad_job.data.tokens import Frame
from squad_job.data.windows import WINDOW_ROW, Windows
from squad_job.errors import InputError, JobError
from squad_job.model.architectures.base import own_architecture
from squad_job.model.forward import BATCH_SPEC, Forward
from squad_job.model.kernels.execution import Execution
from squad_job.model.kernels.positions import MASKED
from squad_job.model.stock.models import as_model
from squad_job.model.weights import Model
from squad_job.runtime import devices
from squad_job.runtime.launch import launched_as
from squad_job.tasks.extractive.loss import window_losses
from squad_job.tasks.extractive.task import span_batcher

_LENGTHS = (64, 121, 140, 163, 187, 319)  # as in SQuAD. They pack into three rows.
_WIDTH = 384
# Limits on the relative error, by its L2 norm. Rounding alone gives under a third of each.
_TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 1e-1}
_LOSS_SCALE = 256.0
_TIMED_SECONDS = 1

Result = tuple[tf.Tensor, list[tf.Tensor]]  # logits [windows, 2, width] and gradients


def self_test(model_name: str | None) -> None:
    """Compares the logits and gradients of each batching and precision. The default model is a random BERT."""
    model = as_model(load_model(model_name)[0] if model_name else _random_bert())
    if model.stock is None:
        raise InputError(f"transformers has no TensorFlow model of {model_name} to compare with. Drop --model.")
    windows = _random_windows(model.config.vocab_size)
    expected, stock_seconds = _timed(_stock_pass(model.stock, windows))
    say = print if launched_as()[0] == 0 else lambda *_, **__: None
    say(f"\nA forward and backward pass over {len(windows)} windows, against the stock model padded to {_WIDTH}:")
    say(f"{'':8}{'batching':10}{'precision':11}{'logit error':>12}{'gradient error':>16}{'speed':>9}", flush=True)

    on_gpu, architecture = devices.on_gpu(), own_architecture(model.config)
    batchings = ["padded"] if not architecture else ["packed"] if on_gpu else ["packed", "flat"]
    fused_sizes = architecture.fused_sizes if architecture else None
    failed = []
    for batching, (precision, tolerance) in product(batchings, _TOLERANCES.items()):
        static = batching == "packed" or on_gpu
        execution = Execution(batching, precision, _WIDTH, xla=True, static_shapes=static, fused_sizes=fused_sizes)
        result, seconds = _timed(_our_pass(model, windows, execution))
        logits, gradients = _errors(result, expected)
        passed = logits < tolerance and gradients < tolerance
        failed += [] if passed else [f"{batching} in {precision}"]
        row = f"{batching:10}{precision:11}{logits:12.1e}{gradients:16.1e}{stock_seconds / seconds:8.2f}×"
        say(f"{'ok' if passed else 'PROBLEM':8}{row}{'  fused' * execution.is_fused}", flush=True)
    if failed:
        raise JobError(
            f"These differ from the stock model on this device: {', '.join(failed)}. Train with a --batching and "
            "--precision that passed, or with --batching padded --precision fp32."
        )


def _random_bert() -> Any:
    width, layers = (768, 12) if devices.on_gpu() else (64, 2)  # A CPU may have to emulate fp16.
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": max(width // 64, 2)}
    tf.keras.utils.set_random_seed(0)
    return TFAutoModelForQuestionAnswering.from_config(BertConfig(1000, num_hidden_layers=layers, **sizes))


def _random_windows(vocabulary: int) -> Windows:
    tokens = np.random.RandomState(0).randint(5, vocabulary, len(_LENGTHS) * _WIDTH)
    rows = [(n, n * _WIDTH, 10, n * _WIDTH + 10, length - 13, 20 + n, 25 + n) for n, length in enumerate(_LENGTHS)]
    frame = Frame([2], [3], [3], types=[0] * 5, pad_id=1)
    none = np.empty(0)
    return Windows(tokens, np.empty((0, 2)), np.array(rows, WINDOW_ROW), none, none, none, frame)


def _stock_pass(model: Any, windows: Windows) -> Callable[[], Result]:
    real = np.arange(_WIDTH) < windows.lengths[:, None]
    ids = np.full(real.shape, windows.frame.pad_id, np.int32)
    ids[real] = np.concatenate([windows.ids_and_types(index)[0] for index in range(len(windows))])
    labels = np.stack([windows.rows["start"], windows.rows["end"]], 1)

    @tf.function
    def run(ids: tf.Tensor, real: tf.Tensor) -> Result:
        with tf.GradientTape() as tape:
            outputs = model(input_ids=ids, attention_mask=tf.cast(real, tf.int32), training=False)
            logits = tf.where(real[:, None], tf.stack([outputs.start_logits, outputs.end_logits], 1), MASKED)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)) * _LOSS_SCALE
        return logits, _gradients(tape, loss, model)

    return lambda: run(ids, real)


def _our_pass(model: Model, windows: Windows, execution: Execution) -> Callable[[], Result]:
    forward = Forward(model, execution, gradients=True)
    grids = execution.evaluation_grids(len(windows))
    batch = span_batcher(execution, windows, len(windows), grids)(np.arange(len(windows)))

    def compute(batch: Any) -> Result:
        with tf.GradientTape() as tape:
            logits = forward(batch, execution.dropout(None, None))
            loss = tf.reduce_mean(window_losses(logits, batch)) * _LOSS_SCALE
        return logits, _gradients(tape, loss, model.stock)

    run = execution.program(compute, "both_passes", [BATCH_SPEC])
    return lambda: run(*execution.stage(batch))


def _gradients(tape: tf.GradientTape, loss: tf.Tensor, model: Any) -> list[tf.Tensor]:
    found = tape.gradient(loss, model.trainable_variables, unconnected_gradients=tf.UnconnectedGradients.ZERO)
    return [tf.convert_to_tensor(gradient) for gradient in found]


def _timed(run: Callable[[], Result]) -> tuple[Result, float]:
    result = run()  # The first call traces and compiles.
    seconds: list[float] = []
    while sum(seconds) < _TIMED_SECONDS and len(seconds) < 20:
        began = time.perf_counter()
        run()[1][0][:1].numpy()  # The embeddings' gradient is the last that a GPU finishes.
        seconds.append(time.perf_counter() - began)
    return result, float(np.median(seconds))


def _errors(result: Result, expected: Result) -> tuple[float, float]:
    """Returns the relative errors of logits and gradients, computed on the host, as the device is under test."""

    def relative(ours: list[Any], theirs: list[Any]) -> float:
        gaps = [np.linalg.norm(np.asarray(mine) - np.asarray(stock)) for mine, stock in zip(ours, theirs, strict=True)]
        return float(np.linalg.norm(gaps) / np.linalg.norm([np.linalg.norm(stock) for stock in theirs]))

    real = expected[0].numpy() > MASKED
    return relative([result[0].numpy()[real]], [expected[0].numpy()[real]]), relative(result[1], expected[1])
