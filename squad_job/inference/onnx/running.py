"""Computes windows' logits with ONNX Runtime, on the CPU and with no TensorFlow."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from squad_job.data.windows import Batch, Batcher, Windows
from squad_job.errors import InputError, first_line
from squad_job.inference.runner import Runner
from squad_job.runtime.devices import own_cores
from squad_job.runtime.plugins import import_extra
from squad_job.tasks.base import LEADING, Inference, Outcome

OUTPUTS = ["start_logits", "end_logits"]
INPUTS = {"input_ids": "ids", "attention_mask": "segments", "token_type_ids": "types"}  # with their fields in a batch


def open_session(path: Path, threads: int) -> Callable[[Batch], np.ndarray]:
    """Returns a function from a batch, with one window in each row, to its logits [rows, 2, width]."""
    runtime = import_extra("onnxruntime", "onnx", "An ONNX export")
    _require_self_contained(path)
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = False  # It would keep a plan for each length.
    options.log_severity_level = 4  # Its errors are raised too.
    try:
        session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its own types have no common base.
        raise InputError(f"Cannot load {path} ({first_line(error)}). Copy or export it again.") from None
    inputs = [each.name for each in session.get_inputs()]
    if not (set(inputs) <= set(INPUTS) and set(OUTPUTS) <= {each.name for each in session.get_outputs()}):
        raise InputError(f"{path} does not turn a tokenizer's ids into start and end logits. Use the export command.")

    def logits_of(batch: Batch) -> np.ndarray:
        grids = batch._replace(segments=batch.segments > 0)
        given = {name: getattr(grids, INPUTS[name]).astype(np.int64) for name in inputs}
        return np.stack(session.run(OUTPUTS, given), 1)

    return logits_of


def _require_self_contained(path: Path) -> None:
    """Refuses a model with external data, which ONNX Runtime would read from whatever file the model names."""
    onnx = import_extra("onnx", "onnx", "An ONNX export")

    def has_external_data(message: Any) -> bool:
        if isinstance(message, onnx.TensorProto):
            return bool(message.data_location == onnx.TensorProto.EXTERNAL or message.external_data)
        parts = [value for field, value in message.ListFields() if field.message_type]
        return any(
            has_external_data(each) for part in parts for each in (part if isinstance(part, Sequence) else [part])
        )

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:  # protobuf's own types, or an OSError
        raise InputError(f"Cannot load {path} ({first_line(error)}). Copy or export it again.") from None
    if has_external_data(model):
        raise InputError(
            f"{path} keeps weights as external data, so loading it would read other files of this machine. Use the "
            "export command, which writes one whole file."
        )


def onnx_runner(path: Path, *, bar: bool) -> Runner:
    """Runs one window at a time. That needs no padding, and in int8 a window's rounding would depend on its batch."""
    logits_of = open_session(path, own_cores())

    def run(batch: Batch) -> Outcome:
        (logits,) = logits_of(batch)
        return Outcome([logits], np.zeros(LEADING), bool(np.isfinite(logits).all()))

    def batcher(windows: Windows, batch_size: int) -> Batcher:
        return Batcher(windows, "flat", batch_size, int(windows.lengths.max()))

    return Runner(Inference(batcher, run, run, ()), 1, precision="ONNX", threads=1, bar=bar)
