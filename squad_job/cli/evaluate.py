"""`evaluate`: scores a model or an ensemble."""

import logging
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from squad_job.cli.program import model_or_ensemble, on_rank_zero_with_workers, started_to_answer
from squad_job.config import Config
from squad_job.config.flags import Parser
from squad_job.config.groups import TRAINING_SETTINGS
from squad_job.runs.paths import results_folder

if TYPE_CHECKING:
    from squad_job.inference.run_windows import Workers

log = logging.getLogger(__name__)


def run(argv: list[str]) -> dict[str, float]:
    description = "Score a model, and write the eval_* files and calibration.json to --output_dir."
    parser = Parser("squad-job evaluate", "%(prog)s --model MODEL --validation_file FILE [flags]", description)
    parser.add_settings(unlisted=TRAINING_SETTINGS | {"top_k"})
    config = replace(started_to_answer(parser.parse(argv)), top_k=None)
    return on_rank_zero_with_workers(config, partial(_evaluate, config))


def _evaluate(config: Config, workers: "Workers") -> dict[str, float]:
    from squad_job.data.selection import select_examples
    from squad_job.evaluation.results import fit_calibration, log_baselines, write_sets
    from squad_job.model.files.record import CALIBRATION
    from squad_job.runs.outputs import publishing_results
    from squad_job.runs.scoring import (
        Fate,
        calibration_fate,
        guest_in,
        is_own_folder,
        judging_of,
        origins_in_evaluate,
        update_run,
    )

    model = model_or_ensemble(config, workers)
    folder = results_folder(config, "evaluate", model.model_type)
    guest = guest_in(folder, config)
    answered = model.answer(
        lambda labels: select_examples(config, training=False, labels=labels, trained_on=model.trained_on)
    )
    caveats = [f"These scores are of {guest}, not of the model in this folder."] if guest else []
    if config.min_confidence:
        caveats.append(f"Answers with a confidence below {config.min_confidence} were withheld from these scores.")

    is_own = is_own_folder(folder, config)
    fate = calibration_fate(folder, config, *next(iter(answered.results.items())))
    origin_of = origins_in_evaluate(answered.settings, answered.trained_with, in_own_folder=is_own)
    now = answered.calibrated(None) if fate is Fate.FIT and is_own else answered
    results = {name: replace(each, caveats=[*caveats, *each.caveats]) for name, each in now.results.items()}
    log_baselines(results)
    fitted = fit_calibration(results, origin_of) if fate is Fate.FIT else None
    with publishing_results(folder) as staging:
        write_sets(results, staging, origin_of, fitted)
        if fate is not Fate.KEEP and (calibration := fitted or model.calibration):
            if is_own and (folder / CALIBRATION).exists() and (fitted or config.calibration):
                log.warning("The model's %s is replaced, so check any --min_confidence again", CALIBRATION)
            calibration.write(staging / CALIBRATION)
        model.write_own_files(staging, folder)
    judging = judging_of(answered.settings, answered.questions, answered.trained_with, guest)
    update_run(folder, results, judging, answered.raised_limits if is_own else {})
    return replace(answered, results=results).scores
