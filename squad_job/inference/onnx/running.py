"""Computes windows' logits with ONNX Runtime, on the CPU and with no TensorFlow."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from squad_job.data.batches import Batch, Batcher
from squad_job.data.windows import Windows
from squad_job.errors import InputError, first_line
from squad_job.inference.runner import Runner
from squad_job.runtime.cluster import Cluster
from squad_job.runtime.devices import own_cores
from squad_job.runtime.plugins import import_extra
from squad_job.tasks.base import Inference, Outcome
from squad_job.tasks.totals import LEADING

OUTPUTS = ["start_logits", "end_logits"]
INPUTS = {"input_ids": "ids", "attention_mask": "segments", "token_type_ids": "types"}  # with their fields in a batch


def open_session(path: Path, threads: int) -> Callable[[Batch], np.ndarray]:
    """Returns a function from a batch, with one window in each row, to its logits [rows, 2, width]."""
    runtime = import_extra("onnxruntime", "onnx", "An ONNX export")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = False  # It would keep a plan for each length.
    options.log_severity_level = 4  # Its errors are raised too.
    try:
        _require_self_contained(path)
        session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except InputError:
        raise
    except Exception as error:  # ONNX Runtime's error types have no common base.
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
    """Refuses a model with external data, which ONNX Runtime would read from whatever file the model names.

    Such a tensor names its file under the key "location". Protobuf writes that string after its length, whose last byte
    is 8, or 0 if it is padded. So a search of the bytes finds every such key, and the model need not be parsed twice.
    """
    content = path.read_bytes()
    if b"\x08location" in content or b"\x00location" in content:
        raise InputError(
            f"{path} keeps weights as external data, so loading it would read other files of this machine. Use the "
            "export command, which writes one whole file."
        )


def onnx_runner(path: Path, cluster: Cluster, *, bar: bool) -> Runner:
    """Runs one window at a time. That needs no padding, and in int8 a window's rounding would depend on its batch."""
    logits_of = open_session(path, own_cores(cluster.local_size))

    def run(batch: Batch) -> Outcome:
        (logits,) = logits_of(batch)
        return Outcome([logits], np.zeros(LEADING), bool(np.isfinite(logits).all()))

    def batcher(windows: Windows, batch_size: int) -> Batcher:
        return Batcher(windows, "flat", batch_size, int(windows.lengths.max()))

    return Runner(Inference(batcher, run, run, ()), cluster, 1, precision="ONNX", threads=1, bar=bar)
