"""Compares our forward passes with the stock transformers model, which is called as its documentation says."""

import os
import sys
from dataclasses import replace
from functools import cached_property
from unittest import mock

import numpy as np
import tensorflow as tf

from benchmarks.gpu_step.check import UPDATE_KEY, relative_error, torch_gradients
from squad_job.config.groups import WindowSettings
from squad_job.data.examples import Example, Span
from squad_job.data.shapes import Grids, Shape
from squad_job.data.tokens import TextEncoder
from squad_job.model.files.finding import ModelFiles
from squad_job.model.forward import BATCH_SPEC, Forward
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.execution import Execution
from squad_job.model.loading import build_model
from squad_job.tasks.extractive.loss import window_losses
from squad_job.tasks.extractive.task import span_batcher
from squad_job.tasks.extractive.windows import make_windows
from tests.harness import python

LENGTH = 48
EXAMPLES = [
    Example("1", "When does the ferry leave?", "The ferry leaves the north pier at seven.", (Span("seven", 35),)),
    Example("2", "Who pays?", "Members pay.", (Span("Members", 0),)),
    Example("3", "Why is the pool closed?", "The library opens late on market days, and closes early in the winter."),
]


class Subject:
    def __init__(self, name, examples=EXAMPLES, length=LENGTH, stock=True):
        self.name, self.length = name, length
        source = ModelFiles.find(str(name))
        self.model, self.tokenizer = build_model(source, seed=0, stock=stock), source.tokenizer()
        self.windows = make_windows(
            examples,
            TextEncoder(self.tokenizer),
            WindowSettings(max_seq_length=length, doc_stride=8, max_query_length=64),
        )
        pairs = [example.question for example in examples], [example.context for example in examples]
        self.inputs = dict(self.tokenizer(*pairs, padding="max_length", max_length=length, return_tensors="np"))
        if self.model.config.model_type in ("distilbert", "mpnet", "modernbert"):
            self.inputs.pop("token_type_ids", None)
        self.real = np.repeat(self.inputs["attention_mask"][:, None] > 0, 2, 1)

    def _gradients(self, tape, loss):
        found = tape.gradient(loss, self.model.variables, unconnected_gradients="zero")
        return [tf.convert_to_tensor(gradient) for gradient in found]

    @cached_property
    def expected(self):
        return self.stock()

    def stock(self):
        labels = np.stack([self.windows.rows["start"], self.windows.rows["end"]], 1)
        with tf.GradientTape() as tape:
            outputs = self.model.stock(self.inputs, training=False)
            logits = tf.where(self.real, tf.stack([outputs.start_logits, outputs.end_logits], 1), -1e9)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        return logits.numpy()[self.real], self._gradients(tape, loss)

    def ours(self, batching, precision="fp32", keys=None, dropout=None, scale=1.0, **options):
        execution = Execution(batching, precision, self.length, **{"static_shapes": batching == "packed"} | options)
        both_passes, batch = self.both_passes(execution, dropout, scale), self.batch(execution)

        def compute(batch):
            return both_passes(
                batch, None if keys is None else tf.constant(np.resize(keys, (batch.lengths.shape[0] or len(keys), 2)))
            )

        logits, gradients = execution.program(compute, "both", [BATCH_SPEC])(*execution.stage(batch))
        return logits.numpy()[: len(self.windows)][self.real], gradients

    def both_passes(self, execution, dropout=None, scale=1.0):
        forward = Forward(self.model, execution, gradients=True)

        def compute(batch, keys):
            with tf.GradientTape() as tape:
                logits = forward(batch, execution.dropout(keys, dropout, tf.constant(UPDATE_KEY)))
                loss = tf.reduce_sum(window_losses(logits, batch)) / len(self.windows) * scale
            return logits, [gradient / scale for gradient in self._gradients(tape, loss)]

        return compute

    def logits(self, batching):
        execution = Execution(batching, "fp32", self.length, eager=True, static_shapes=batching == "packed")
        forward = Forward(self.model, execution, gradients=False)
        logits = execution.traced(lambda batch: forward(batch, Dropout()), [BATCH_SPEC])(self.batch(execution))
        return logits.numpy()[: len(self.windows)][self.real]

    def batch(self, execution):
        shared_rows = execution.batching == "packed"
        grids = Grids((Shape(4 - shared_rows, self.length),), shared_rows) if execution.static_shapes else None
        return span_batcher(execution, self.windows, 4, grids)(np.arange(len(self.windows)))

    def as_in_pytorch(self, gradients):
        pairs = zip(self.model.weights, gradients, strict=True)
        return {weight.name: replace(weight, variable=gradient).stored() for weight, gradient in pairs}

    def _in_pytorch(self):
        from transformers import AutoModelForQuestionAnswering

        return AutoModelForQuestionAnswering.from_pretrained(self.name, attn_implementation="eager")

    @cached_property
    def pytorch_logits(self):
        import torch

        with torch.no_grad():
            outputs = self._in_pytorch()(**{name: torch.tensor(value) for name, value in self.inputs.items()})
        return torch.stack([outputs.start_logits, outputs.end_logits], 1).numpy()[self.real]

    def by_pytorch(self, keys, dtype=None, scale=1.0):
        """Gradients by PyTorch's autodiff, one window at a time, under the same masks."""
        model = self._in_pytorch().train()
        windows = [
            dict(zip(("ids", "types"), self.windows.ids_and_types(index), strict=True))
            | {"starts": row["start"], "ends": row["end"], "keys": keys[index]}
            for index, row in enumerate(self.windows.rows)
        ]
        return torch_gradients(model, windows, dtype, scale)[1]


def assert_close(ours, stock, tolerance=1e-4):
    assert np.abs(ours[0] - stock[0]).max() < tolerance
    for mine, theirs in zip(ours[1], stock[1], strict=True):
        assert float(tf.reduce_max(tf.abs(mine - theirs))) < tolerance


def assert_as_close_as_autocast(model, precision, keys, batching="packed"):
    assert error_over_autocasts(model, precision, keys, batching) < 2


def error_over_autocasts(model, precision, keys, batching="packed"):
    """Returns the error of our gradients in 16 bits, as a multiple of that of PyTorch's."""
    import torch

    scale, dtype = (256.0, torch.float16) if precision == "fp16" else (1.0, torch.bfloat16)
    truth = model.by_pytorch(keys)
    ours = relative_error(model.as_in_pytorch(model.ours(batching, precision, keys, scale=scale, xla=True)[1]), truth)
    autocast = relative_error(model.by_pytorch(keys, dtype, scale), truth)
    print(f"{model.name} in {precision}: {ours:.2e}, against autocast's {autocast:.2e}")
    assert ours > 1e-5
    return ours / autocast


_TORCH_PROGRAM = """
import sys, numpy as np, torch, transformers
assert transformers.__version__.startswith(sys.argv[1]), transformers.__version__
for folder in sys.argv[2:]:
    model, report = transformers.AutoModelForQuestionAnswering.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), (folder, report)
    assert transformers.AutoTokenizer.from_pretrained(folder)("a", "b")["input_ids"]
    with torch.no_grad():
        outputs = model(**{name: torch.tensor(value) for name, value in np.load(folder + "/inputs.npz").items()})
    np.save(folder + "/logits.npy", torch.stack([outputs.start_logits, outputs.end_logits], 1).numpy())
"""


def export(subject, folder):
    from squad_job.model.export import Exporter

    folder.mkdir()
    Exporter(subject.model, subject.tokenizer).snapshot()(folder)
    np.savez(folder / "inputs.npz", **subject.inputs)
    return folder


def python_with_transformers(version, *words):
    environment = os.environ | {"USE_TF": "0", "USE_TORCH": "1"}
    if version == "5.":
        environment["PYTHONPATH"] = f"{sys.prefix}/transformers5"
    python(*words, env=environment).succeeded()


def logits_from_pytorch(version, folders):
    if version == "5.":
        python_with_transformers(version, "-c", _TORCH_PROGRAM, version, *folders)
    else:  # This process has that version, and has already paid for importing PyTorch.
        with mock.patch("sys.argv", ["", version, *map(str, folders)]):
            exec(_TORCH_PROGRAM, {})
    return [np.load(folder / "logits.npy") for folder in folders]
