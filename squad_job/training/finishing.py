"""All that comes after the last step: the best model, its scores and the output folder."""

import logging
from typing import Any

from squad_job.evaluation.results import log_baselines, warnings_of
from squad_job.files import write_json, write_text
from squad_job.model.export import Exporter
from squad_job.training.caveats import loss_warning
from squad_job.training.held_out import HeldOut
from squad_job.training.model_card import CARD, model_card
from squad_job.training.preparation import Prepared
from squad_job.training.publishing import with_settings
from squad_job.training.throughput import Throughput

log = logging.getLogger(__name__)


def finish_run(prepared: Prepared, held_out: HeldOut, throughput: Throughput, exporter: Exporter) -> dict[str, float]:
    bench, run, progress, execution = prepared.bench, prepared.run, prepared.progress, prepared.execution
    with throughput.held_up_by("saving"):
        bench.cluster.from_first(lambda: run.rotate(progress))
        bench.cluster.from_first(run.finish_saving)
    exported_step = _load_best(prepared, held_out) if bench.config.load_best_model_at_end else progress.step
    scores, results = held_out.scores(), held_out.results()
    log_baselines(results)
    if failure := _loss_warning(prepared, held_out):
        log.warning("%s", failure)
    facts: dict[str, Any] = {"global_batch": progress.global_batch, "precision": execution.precision}
    training = {
        "steps": progress.step,
        "exported_step": exported_step,
        "train_loss": progress.loss_sum / max(progress.loss_terms, 1),
        "train_runtime": progress.runtime,
        **throughput.summary(),
        "ranks": bench.cluster.size,
        "batching": execution.batching,
        **facts,
    }
    facts |= {
        "results": scores,
        "score_warnings": warnings_of(results),
        "training_warnings": [*filter(None, [failure]), *prepared.train.caveats],
        "trained_contexts": prepared.trained_contexts,
    }

    def publish() -> None:
        with run.publishing(facts) as folder:
            with_settings(exporter.snapshot(), prepared.record["settings"])(folder)
            prepared.learning.trainable.write_extras(folder)
            held_out.write_results(folder)
            write_json(folder / "train_results.json", training)
            write_text(folder / CARD, model_card(prepared.record | facts, training, bench.task))

    bench.cluster.from_first(publish)
    log.info("The model and its results are in %s", prepared.places.output_dir)
    return scores


def _loss_warning(prepared: Prepared, held_out: HeldOut) -> str | None:
    """A caller's own loss has no known scale."""
    loss = None if prepared.bench.parts.compute_loss else held_out.validation_tags().get("val_loss")
    blind_loss = prepared.bench.task.blind_loss(prepared.held_out[0].windows)
    return None if loss is None else loss_warning(loss, prepared.progress.history, blind_loss)


def _load_best(prepared: Prepared, held_out: HeldOut) -> int:
    """Returns the step whose weights the model then has."""
    best, last, cluster = prepared.progress.best_step, prepared.progress.step, prepared.bench.cluster
    if best is None or best == last or (folder := cluster.from_first(lambda: prepared.run.best_folder(best))) is None:
        return last
    log.info("Loading the best model, from step %d", best)
    prepared.learning.trainable.load(folder)
    held_out.model_changed()
    return best
