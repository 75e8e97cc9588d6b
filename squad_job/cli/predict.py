"""`predict`: answers one question, or a file of them."""

from dataclasses import replace
from typing import Any

from squad_job.cli.program import started
from squad_job.config import Config
from squad_job.config.flags import Parser
from squad_job.config.given import require_model_to_answer
from squad_job.config.groups import TRAINING_SETTINGS
from squad_job.errors import InputError
from squad_job.runs.paths import results_folder
from squad_job.runtime import devices
from squad_job.runtime.cluster import watched
from squad_job.runtime.files import list_folder


def run(words: list[str]) -> dict[str, Any]:
    usage = "%(prog)s --model MODEL (--input FILE | --question TEXT (--context TEXT | --context_file FILE)) [flags]"
    parser = Parser("squad-job predict", usage, "Answer one question on stdout, or a file of them in --output_dir.")
    parser.add("--input", metavar="FILE", help="Questions in any format. Their answers are ignored.")
    parser.add("--question", metavar="TEXT", help="One question.")
    parser.add("--context", metavar="TEXT", help="The text that holds its answer.")
    parser.add("--context_file", metavar="FILE", help="That text, as a plain file.")
    parser.add_settings(unlisted=TRAINING_SETTINGS)
    flags = parser.parse(words)
    given = {name for name in ("input", "question", "context", "context_file") if flags[name] is not None}
    if given not in ({"input"}, {"question", "context"}, {"question", "context_file"}):
        raise InputError("Give --input FILE alone, or --question with one of --context and --context_file.")
    require_model_to_answer(flags)
    config = started(flags)
    with watched(config.stall_timeout):
        return _answer_file(config, flags["input"]) if "input" in given else _answer_one(config, flags)


def _answer_one(config: Config, flags: dict[str, Any]) -> dict[str, Any]:
    """Touches no disk but to read."""
    from squad_job.data.reading.reader import read_one_question
    from squad_job.data.selection import Selection
    from squad_job.inference.ensemble import model_or_ensemble

    cluster, asked = devices.start(), (flags["question"], flags["context"], flags["context_file"])
    model = model_or_ensemble(replace(config, disable_tqdm=True), cluster, predicting=True)
    answered = model.answer(lambda _: Selection.to_answer([read_one_question(*asked, config.encoding)]), cached=False)
    return cluster.on_rank_zero(lambda: answered.results[""].answers[0].summary())


def _answer_file(config: Config, file: str) -> dict[str, Any]:
    from squad_job.data.selection import select_to_answer
    from squad_job.inference.ensemble import model_or_ensemble
    from squad_job.runs.outputs import publishing_results

    cluster = devices.start()
    model = model_or_ensemble(config, cluster, predicting=True)
    folder = cluster.on_rank_zero(
        lambda: results_folder(replace(config, validation_file=(file,)), "predict", model.model_type)
    )
    answered = model.answer(lambda _: select_to_answer(config, file, config.max_eval_samples))

    def publish() -> dict[str, Any]:
        results = answered.results[""]
        with publishing_results(folder) as staging:
            results.write_predictions(staging, "predict")
            results.write_answers(staging / "predict_answers.jsonl")
            # The files that go with a folder's scores must stay, so there every name of ours starts with predict_.
            for path in list_folder(staging) if (folder / "eval_results.json").exists() else ():
                path.rename(staging / f"predict_{path.name.removeprefix('predict_')}")
            model.write_own_files(staging, folder)
        return {"questions": len(results.examples), "output_dir": str(folder)}

    return cluster.on_rank_zero(publish)
