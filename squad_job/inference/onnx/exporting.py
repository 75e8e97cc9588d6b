"""Converts a model to ONNX, and checks the export against the model."""

import gc
import logging
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2_as_graph

from squad_job.config import Config
from squad_job.config.paths import base_name
from squad_job.config.roles import require_one_model, saved_settings
from squad_job.data.examples import Example
from squad_job.data.overlap import Overlap, trained_contexts
from squad_job.data.reading.reader import read_examples
from squad_job.data.selection import describe_set, select_examples
from squad_job.data.windows import Batch, Batcher
from squad_job.errors import InputError, JobError, count_of, explaining_os_errors, first_line
from squad_job.evaluation.confidence import Calibration
from squad_job.evaluation.results import Results
from squad_job.inference.calibrations import choose_calibration, own_calibration, with_span_threshold
from squad_job.inference.caveats import among
from squad_job.inference.onnx.running import INPUTS, OUTPUTS, onnx_runner, open_session
from squad_job.inference.run_windows import run_windows
from squad_job.inference.runner import shows_bars
from squad_job.inference.tf_runner import TensorFlowRunner
from squad_job.inference.weights import load_to_answer, require_can_answer
from squad_job.model.export import Exporter
from squad_job.model.files.finding import ONNX
from squad_job.model.files.record import CALIBRATION, CARD
from squad_job.model.forward import encoder_of
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.execution import Execution
from squad_job.model.source import open_source
from squad_job.model.weights import Model
from squad_job.resolving import best_null_threshold, head_mismatch, needed_limits, resolve_settings, task_for
from squad_job.runs.card.writing import onnx_card
from squad_job.runs.lineage import Lineage
from squad_job.runs.outputs import onnx_record, publishing_onnx, require_folder_for_onnx
from squad_job.runtime.devices import own_cores
from squad_job.runtime.files import write_text
from squad_job.runtime.plugins import import_extra
from squad_job.tasks.base import Task
from squad_job.tasks.extractive.task import Extractive

log = logging.getLogger(__name__)

_TOLERANCE = 1e-3  # relative to the largest logit, or absolute if that is below 1
_CHECKED_WINDOWS, _CHECK_BATCH_SIZE = 24, 4
_HIGH_COST = 2  # points of F1
_OPSET = 17
_MAX_WEIGHT_BYTES = 2**31 - 2**24  # protobuf's limit for the file, less room for the graph


@explaining_os_errors()
def export_onnx(config: Config, *, int8: bool, scored: bool) -> dict[str, Any]:
    """Writes the export with its calibration, record and card. If `scored`, it is checked on the validation data."""
    folder = Path(str(config.output_dir)).expanduser()
    require_one_model(config)
    for module in ("onnx", "onnxruntime", "tf2onnx"):
        import_extra(module, "onnx", "The export command")
    require_folder_for_onnx(folder, overwrite=config.overwrite_output_dir)
    source = open_source(config)
    if not issubclass(task_class := task_for(config, source), Extractive):
        raise InputError(f"{source.name} writes its answers, but export takes models that point at a span.")
    if mismatch := head_mismatch(config, source):
        raise InputError(mismatch)
    calibration = choose_calibration(config, own_calibration(source), task_class.name)
    lineage = Lineage.of(config, source)
    select = partial(select_examples, config, training=False, labels=task_class.labels, trained_on=lineage.trained_on)
    selection = select() if scored else None
    set_name, held_out = next(iter(selection.held_out.items())) if selection else ("", [])
    settings = resolve_settings(config, source, selection.has_unanswerable if selection else False)
    needed = needed_limits(settings, source, lineage.open_limits, selection.whole_files if selection else [])
    for name, value in needed.items():
        log.warning("The export keeps the model's --%s, which some answers exceed. Give %d to raise it", name, value)
    if settings.multi_span:  # Without a saved threshold, one would be fitted on the export's check questions.
        calibration = with_span_threshold(calibration, settings.span_threshold)
    require_can_answer(source, settings)
    task, model = task_class(source, settings), load_to_answer(source, settings)

    with publishing_onnx(folder) as (staging, record):
        figures, results = _write_and_check(task, model, settings, staging, held_out, calibration, int8=int8)
        # Refit the calibration on the export's own answers, unless they are fewer than it was fitted on, or the model
        # has no record of its training data (as a download has none). A span threshold never changes.
        fewest = calibration.fitted_on.get("questions", 0) if calibration else 0
        is_kept = config.calibration or settings.multi_span or (calibration and not lineage.trained_on)
        if held_out and not is_kept and len(results.fitting.examples) >= fewest:
            data = describe_set(config, set_name, shown=base_name)
            calibration = results.new_calibration(base_name(source.name), data) or calibration
        if (threshold := best_null_threshold(source, calibration)) is not None:
            calibration = replace(calibration or Calibration(task.name, {}), null_threshold=threshold)
        if calibration:
            calibration.write(staging / CALIBRATION)
        record |= onnx_record(source, saved_settings(settings), figures) | lineage.to_record()
        write_text(staging / CARD, onnx_card(source, figures))
    return {"output_dir": str(folder)} | figures


def _write_and_check(
    task: Task,
    model: Model,
    settings: Config,
    folder: Path,
    held_out: Sequence[Example],
    calibration: Calibration | None,
    *,
    int8: bool,
) -> tuple[dict[str, Any], Results]:
    """Converts the model, and returns figures that compare the two, with the export's results.

    With no `held_out` questions, it is checked on the package's sample, and gets no scores.
    """
    path, tokenizer = folder / ONNX, task.source.tokenizer
    examples = held_out or read_examples(str(files("squad_job") / "demo" / "dev.json"))
    windows = task.windowing.make(examples)
    log.info("Converting %s", task.source.name)
    _convert(model, tokenizer.model_input_names, task.source.longest_window or settings.max_seq_length, path)
    Exporter(model, tokenizer).write_all_but_weights(folder)

    log.info("Checking the export against the model, on %s", count_of(len(examples), "question"))
    execution = task.execution(settings, training=False)
    expected = run_windows(TensorFlowRunner(task.inference(model, execution), execution, settings), windows)
    difference = _checked_difference(path, Batcher(windows, "padded", 1, settings.max_seq_length), expected.outputs)
    if int8:
        _quantize(path)
    found = run_windows(onnx_runner(path, bar=shows_bars(settings)), windows)
    overlap = Overlap.of(held_out, trained_contexts(task.source.record))
    for warning in among("scored", filter(None, [overlap.warning])):
        log.warning("%s", warning)
    is_fitted = calibration and calibration.null_threshold == settings.null_score_diff_threshold
    fit_contexts = frozenset(calibration.contexts_among(held_out) if calibration and is_fitted else ())
    before, after = (
        replace(
            task.results(examples, windows, each.outputs),
            task=task.name,
            calibration=calibration,
            seen=overlap.seen,
            threshold_contexts=fit_contexts,
        )
        for each in (expected, found)
    )
    after = replace(after, scored_like=before)
    answers = ([[answer.text for answer in each.top(own)] for own in each.predictions] for each in (before, after))
    same = sum(map(operator.eq, *answers))
    figures: dict[str, Any] = {
        "precision": "int8" if int8 else "float32",
        "megabytes": round(path.stat().st_size / 1e6, 1),
        "float32_logit_difference": difference,
        "questions": len(examples),
        "same_answers": same,
    }
    if overlap.seen:
        figures["trained_on_questions"] = len(overlap.seen)
    for name in filter(before.scores.__contains__, ("exact", "f1", "unseen_exact", "unseen_f1") if held_out else ()):
        own, exported = before.scores[name], after.scores[name]
        figures[name] = {"model": own, "export": exported, "cost": own - exported}
    if int8 and not held_out:
        log.info("To see what int8 costs in F1, give a --validation_file")
    elif int8:
        cost = figures["f1"]["cost"]
        log.log(logging.WARNING if cost > _HIGH_COST else logging.INFO, "int8 costs %.2f points of F1", cost)
    return figures, after


def _checked_difference(path: Path, batcher: Batcher, expected: list[np.ndarray]) -> float:
    """Returns the largest difference in logits, or raises. It tries windows of all lengths, in padded batches."""
    by_length = np.argsort(batcher.windows.lengths)
    chosen = by_length[np.linspace(0, len(by_length) - 1, _CHECKED_WINDOWS).astype(int)]
    try:
        logits_of = open_session(path, own_cores())
    except InputError as error:
        raise JobError(f"The converted model does not load, so nothing is written. {error}") from None
    gaps = [
        np.abs(row[:, : expected[index].shape[1]] - expected[index]).max()
        for group in chosen.reshape(_CHECK_BATCH_SIZE, -1).T
        for index, row in zip(group, logits_of(batcher(group)), strict=True)
    ]
    difference, largest = float(np.max(gaps)), max(np.abs(expected[index]).max() for index in chosen)
    if not difference <= _TOLERANCE * max(largest, 1):
        raise JobError(
            f"The export's logits differ from the model's by up to {difference:.3g}, so nothing is written. Use the "
            "model's own folder."
        )
    return difference


def _convert(model: Model, tokenizer_inputs: Sequence[str], max_length: int, path: Path) -> None:
    """Writes the model in float32. Its inputs are int64 [batch, sequence], padded on the right."""
    if (size := 4 * sum(variable.shape.num_elements() for variable in model.variables)) > _MAX_WEIGHT_BYTES:
        raise InputError(
            f"The weights take {size / 1e9:.1f} GB, past the 2 GB of an ONNX file. Use the model's folder."
        )
    names = [name for name in INPUTS if name in (*tokenizer_inputs, "input_ids", "attention_mask")]
    signature = [tf.TensorSpec([None, None], tf.int64, name) for name in names]
    encoder = encoder_of(model, Execution("portable", "fp32", max_length), gradients=False)

    @tf.function(input_signature=signature, autograph=False)
    def answer(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        given = {INPUTS[name]: tf.cast(each, tf.int32) for name, each in zip(names, inputs, strict=True)}
        zeros, (rows, width) = tf.zeros_like(given["ids"]), tf.unstack(tf.shape(given["ids"]))
        grids = {"types": zeros, "positions": zeros + tf.range(width)} | given
        lengths = tf.reduce_sum(given["segments"], 1)
        batch = Batch(**grids, offsets=tf.range(rows) * width, lengths=lengths, starts=None, ends=None)
        logits = tf.reshape(encoder(batch, Dropout()), [rows, width, 2])
        return {name: logits[..., number] for number, name in enumerate(OUTPUTS)}

    with _quietly(f"tf2onnx cannot convert a {model.config.model_type}"):
        path.write_bytes(_to_onnx_graph(answer.get_concrete_function(), names).SerializeToString())
        gc.collect()
        _fold_constants(path)


def _to_onnx_graph(function: Any, input_names: list[str]) -> Any:
    """Converts a traced function. The weights pass as inputs, or tf2onnx would take forty times their memory."""
    import onnx
    import tf2onnx

    graph, outputs, weights = _frozen_without_weights(function)
    _replace_erfc(graph)
    gc.collect()
    renames = {f"{name}:0": name for name in input_names} | dict(zip(outputs, sorted(OUTPUTS), strict=True))
    converted, _ = tf2onnx.convert.from_graph_def(
        graph,
        input_names=[*(f"{name}:0" for name in input_names), *weights],
        output_names=outputs,
        tensors_to_rename=renames,
        opset=_OPSET,
    )
    for value in [each for each in converted.graph.input if each.name in weights]:
        converted.graph.initializer.append(onnx.numpy_helper.from_array(weights.pop(value.name), value.name))
        converted.graph.input.remove(value)
    converted.graph.output.sort(key=lambda output: OUTPUTS.index(output.name))
    for value in (*converted.graph.input, *converted.graph.output):
        for axis, name in zip(value.type.tensor_type.shape.dim, ("batch", "sequence"), strict=False):
            axis.dim_param = name
    return converted


def _frozen_without_weights(function: Any) -> tuple[Any, list[str], dict[str, np.ndarray]]:
    """Returns the frozen graph with placeholders for its matrices, its outputs in name order, and those matrices."""
    frozen, whole = convert_variables_to_constants_v2_as_graph(
        function, lower_control_flow=False, aggressive_inlining=True
    )
    graph, weights = tf.compat.v1.GraphDef(library=whole.library, versions=whole.versions), {}
    for node in whole.node:
        value = tf.make_ndarray(node.attr["value"].tensor) if node.op == "Const" else None
        if value is not None and value.dtype == np.float32 and value.ndim == 2:
            weights[f"{node.name}:0"] = value
            placeholder = graph.node.add(name=node.name, op="Placeholder")
            placeholder.attr["dtype"].type = tf.float32.as_datatype_enum
            placeholder.attr["shape"].shape.CopyFrom(tf.TensorShape(value.shape).as_proto())
        else:
            graph.node.append(node)
    return graph, [output.name for output in frozen.outputs], weights


def _replace_erfc(graph: Any) -> None:
    """Rewrites erfc(x), which TensorFlow's GELU uses and ONNX lacks, as 1 - erf(x)."""
    for node in [node for node in graph.node if node.op == "Erfc"]:
        dtype = node.attr["T"]
        one = tf.compat.v1.AttrValue(tensor=tf.make_tensor_proto(1, tf.as_dtype(dtype.type)))
        graph.node.add(name=f"{node.name}/one", op="Const", attr={"dtype": dtype, "value": one})
        graph.node.add(name=f"{node.name}/erf", op="Erf", input=node.input, attr={"T": dtype})
        node.op, node.input[:] = "Sub", [f"{node.name}/one", f"{node.name}/erf"]


def _fold_constants(path: Path) -> None:
    """Folds constants in place, using only standard ops. A MatMul can be quantized only if its weight is a constant."""
    import onnxruntime

    options, folded = onnxruntime.SessionOptions(), path.with_suffix(".folded.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(folded), 4
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    folded.replace(path)


def _quantize(path: Path) -> None:
    """Quantizes the file in place. Weights take 7 bits, as 8 can overflow on an x86 CPU without VNNI."""
    from onnxruntime.quantization import quantize_dynamic

    with _quietly("ONNX Runtime cannot quantize this model"):
        quantize_dynamic(path, path, op_types_to_quantize=["MatMul", "Gather"], per_channel=True, reduce_range=True)


@contextmanager
def _quietly(failure: str) -> Iterator[None]:
    """Silences logging, which is noisy even for a good model, and turns a library's error into a `JobError`."""
    logging.disable(logging.CRITICAL)
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise JobError(f"{failure} ({first_line(error)}). Use the model's own folder.") from error
    finally:
        logging.disable(logging.NOTSET)
