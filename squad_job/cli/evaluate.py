"""`evaluate`: scores a model or an ensemble."""

from dataclasses import replace

from squad_job.cli.program import started
from squad_job.config import Config
from squad_job.config.flags import Parser
from squad_job.config.given import require_model_to_answer
from squad_job.config.groups import TRAINING_SETTINGS
from squad_job.runs.paths import results_folder
from squad_job.runtime import devices
from squad_job.runtime.cluster import watched


def run(words: list[str]) -> dict[str, float]:
    description = "Score a model, and write the eval_* files to --output_dir."
    parser = Parser("squad-job evaluate", "%(prog)s --model MODEL --validation_file FILE [flags]", description)
    parser.add_settings(unlisted=TRAINING_SETTINGS)
    require_model_to_answer(flags := parser.parse(words))
    return evaluate(started(flags))


def evaluate(config: Config) -> dict[str, float]:
    """Writes the `eval_*` files, and returns the scores on every rank."""
    from squad_job.data.selection import select_examples
    from squad_job.evaluation.results import log_baselines, write_sets
    from squad_job.inference.ensemble import model_or_ensemble
    from squad_job.runs.outputs import publishing_results
    from squad_job.runs.rescoring import amend_run, guest_in, judging_of

    cluster = devices.start()
    with watched(config.stall_timeout):
        model = model_or_ensemble(config, cluster)
        folder = cluster.on_rank_zero(lambda: results_folder(config, "evaluate", model.model_type))
        guest = cluster.on_rank_zero(lambda: guest_in(folder, config))
        answered = model.answer(
            lambda labels: select_examples(config, training=False, labels=labels, keep_unlabelled=bool(config.teacher))
        )
        caveats = [f"These scores are of {guest}, not of the model in this folder."] if guest else []
        results = {name: replace(each, caveats=[*caveats, *each.caveats]) for name, each in answered.results.items()}
        log_baselines(results)

        def publish() -> dict[str, float]:
            with publishing_results(folder) as staging:
                write_sets(results, staging)
                model.write_own_files(staging, folder)
            amend_run(folder, results, judging_of(answered.settings, answered.questions, answered.trained_with, guest))
            return replace(answered, results=results).scores

        return cluster.on_rank_zero(publish)
