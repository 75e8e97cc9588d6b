"""`export`: converts a model to ONNX."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from squad_job.cli.program import require_one_process, started
from squad_job.config import Config
from squad_job.config.flags import Parser
from squad_job.config.given import given_settings, is_on, make_config, require_model_to_answer
from squad_job.config.groups import TRAINING_SETTINGS
from squad_job.config.roles import require_one_model, saved_settings
from squad_job.errors import InputError, explaining_os_errors

log = logging.getLogger(__name__)


def run(argv: list[str]) -> dict[str, Any]:
    usage = "%(prog)s --model MODEL --output_dir DIR [--quantize] [--validation_file FILE] [flags]"
    description = "Write a model as ONNX, and check it against the model. With --validation_file, score both."
    parser = Parser("squad-job export", usage, description)
    parser.add_switch("quantize", "Store the weights as int8: a quarter of the size, and faster on a CPU.")
    parser.add_settings(unlisted=TRAINING_SETTINGS | {"top_k", "min_confidence"})
    require_model_to_answer(flags := parser.parse(argv))
    given, int8 = given_settings(flags), is_on(flags, "quantize")
    if not given.get("output_dir"):
        raise InputError("Give --output_dir a folder for the export.")
    require_one_process("export")
    if given.get("min_confidence"):
        raise InputError("An export does not keep --min_confidence. Give it to predict, serve or Predictor.")
    config = replace(started(make_config(flags)), precision="fp32", batching="auto")
    return export(config, int8=int8, scored=bool(config.validation_file or "dataset" in flags))


@explaining_os_errors()
def export(config: Config, *, int8: bool, scored: bool) -> dict[str, Any]:
    from squad_job.data.selection import describe_set, select_examples
    from squad_job.evaluation.confidence import Calibration
    from squad_job.inference.calibrations import choose_calibration, own_calibration, with_span_threshold
    from squad_job.inference.onnx.exporting import export_onnx, require_converter
    from squad_job.inference.weights import load_to_answer, require_can_answer
    from squad_job.model.files.record import CALIBRATION, CARD
    from squad_job.model.source import open_source
    from squad_job.resolving import head_mismatch, needed_limits, resolve_settings, task_for
    from squad_job.runs import migrate
    from squad_job.runs.card.writing import onnx_card
    from squad_job.runs.lineage import Lineage
    from squad_job.runs.outputs import onnx_record, publishing_onnx, require_folder_for_onnx
    from squad_job.runtime.files import write_text
    from squad_job.tasks.extractive.task import Extractive

    folder = Path(str(config.output_dir)).expanduser()
    require_one_model(config)
    require_converter()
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
        exported = export_onnx(task, model, settings, staging, int8=int8, held_out=held_out, calibration=calibration)
        # Refit the calibration on the export's own answers, unless they are fewer than it was fitted on, or the model
        # has no record of its training data (as a download has none). A span threshold never changes.
        fewest = calibration.fitted_on.get("questions", 0) if calibration else 0
        is_kept = config.calibration or settings.multi_span or (calibration and not lineage.trained_on)
        if held_out and not is_kept and len(exported.results.fitting.examples) >= fewest:
            calibration = exported.results.new_calibration(source.name, describe_set(config, set_name)) or calibration
        old_threshold = migrate.threshold_in_results(source.record)
        if old_threshold is not None and not (calibration and calibration.null_threshold is not None):
            calibration = replace(calibration or Calibration(task.name, {}), null_threshold=old_threshold)
        if calibration:
            calibration.write(staging / CALIBRATION)
        record |= onnx_record(source, saved_settings(settings), exported.figures) | lineage.to_record()
        write_text(staging / CARD, onnx_card(source, exported.figures))
    return {"output_dir": str(folder)} | exported.figures
