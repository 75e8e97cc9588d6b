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
    runtime, onnx = (import_extra(module, "onnx", "An ONNX export") for module in ("onnxruntime", "onnx"))
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = False  # It would keep a plan for each length.
    options.log_severity_level = 4  # Its errors are raised too.
    try:
        is_whole = not _has_external_data(onnx.load(path, format="protobuf", load_external_data=False))
        session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"]) if is_whole else None
    except Exception as error:  # protobuf's and ONNX Runtime's own types have no common base.
        raise InputError(f"Cannot load {path} ({first_line(error)}). Copy or export it again.") from None
    if session is None:
        raise InputError(
            f"{path} keeps weights as external data, so loading it would read other files of this machine. Use the "
            "export command, which writes one whole file."
        )
    inputs = [each.name for each in session.get_inputs()]
    if not (set(inputs) <= set(INPUTS) and set(OUTPUTS) <= {each.name for each in session.get_outputs()}):
        raise InputError(f"{path} does not turn a tokenizer's ids into start and end logits. Use the export command.")

    def logits_of(batch: Batch) -> np.ndarray:
        grids = batch._replace(segments=batch.segments > 0)
        given = {name: getattr(grids, INPUTS[name]).astype(np.int64) for name in inputs}
        return np.stack(session.run(OUTPUTS, given), 1)

    return logits_of


def _has_external_data(message: Any) -> bool:
    """Tells whether any tensor in a model lies in another file. ONNX Runtime would read whatever file it names."""
    if message.DESCRIPTOR.name == "TensorProto":
        return bool(message.data_location == message.EXTERNAL or message.external_data)
    parts = [value for field, value in message.ListFields() if field.message_type]
    return any(_has_external_data(each) for part in parts for each in (part if isinstance(part, Sequence) else [part]))


def onnx_runner(path: Path, *, bar: bool) -> Runner:
    """Runs one window at a time. That needs no padding, and in int8 a window's rounding would depend on its batch."""
    logits_of = open_session(path, own_cores())

    def run(batch: Batch) -> Outcome:
        (logits,) = logits_of(batch)
        return Outcome([logits], np.zeros(LEADING), bool(np.isfinite(logits).all()))

    def batcher(windows: Windows, batch_size: int) -> Batcher:
        return Batcher(windows, "flat", batch_size, int(windows.lengths.max()))

    return Runner(Inference(batcher, run, run, ()), 1, precision="ONNX", threads=1, bar=bar)
