"""`predict`: answers one question or several, about one text or many, or a file of questions with their texts."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from squad_job.cli.program import model_or_ensemble, started_to_answer
from squad_job.config import Config
from squad_job.config.flags import Parser
from squad_job.config.groups import TRAINING_SETTINGS
from squad_job.errors import InputError
from squad_job.runs.own_files import is_own_output
from squad_job.runs.paths import results_folder
from squad_job.runtime.cluster import Cluster, watched
from squad_job.runtime.files import list_folder

_FLAG_SETS = ({"input"}, {"question", "context"}, {"question", "context_file"}, {"question_file", "context_file"})


def run(argv: list[str]) -> Any:
    usage = (
        "%(prog)s --model MODEL (--input FILE | --question TEXT (--context TEXT | --context_file FILE...) | "
        "--question_file FILE --context_file FILE...) [flags]"
    )
    parser = Parser("squad-job predict", usage, "Answer one question on stdout, or a file of them in --output_dir.")
    parser.add("--input", metavar="FILE", help="Questions in any format. Their answers are ignored.")
    parser.add("--question", metavar="TEXT", help="One question.")
    table_help = "Questions, one on each line. Each is put to each --context_file, for predict_table.csv."
    parser.add("--question_file", metavar="FILE", help=table_help)
    parser.add("--context", metavar="TEXT", help="The text that holds its answer.")
    files_help = "That text, as a plain file. Several files, or a folder, are searched together."
    parser.add("--context_file", metavar="FILE", nargs="+", action="extend", help=files_help)
    parser.add_settings(unlisted=TRAINING_SETTINGS)
    flags = parser.parse(argv)
    given = {name for names in _FLAG_SETS for name in names if flags[name] is not None}
    if given not in _FLAG_SETS:
        raise InputError(
            "Give --input FILE alone, or --question with one of --context and --context_file, or --question_file with "
            "--context_file."
        )
    config, cluster = started_to_answer(flags)
    with watched(config.stall_timeout):
        if "input" in given:
            return _answer_file(config, cluster, flags["input"])
        if "question_file" in given:
            return _make_table(config, cluster, flags["question_file"], flags["context_file"])
        return _answer_one(config, cluster, flags["question"], flags["context"], flags["context_file"])


def _answer_one(config: Config, cluster: Cluster, question: str, context: str | None, files: list[str] | None) -> Any:
    """Answers one question about one text or several, and writes no file."""
    from squad_job.data.reading.documents import read_documents
    from squad_job.inference.calls import checked_text
    from squad_job.inference.predictor import Predictor

    def read() -> tuple[dict[str, str], bool]:
        checked_text(question, "question", "--question")
        if not files:
            return {"--context": checked_text(context, "context", "--context")}, False
        documents = read_documents(files, config.encoding, lambda path: is_own_output(path, config))
        return documents, len(files) > 1 or Path(files[0]).expanduser().is_dir()

    documents, are_many = cluster.on_rank_zero(read)
    predictor = Predictor._around(model_or_ensemble(replace(config, disable_tqdm=True), cluster, predicting=True))
    best, settings = predictor._best_across(question, documents)
    answers = [answer.summary() | ({"document": answer.document} if are_many else {}) for answer in best]
    return answers if settings.top_k or settings.multi_span else answers[0]


def _answer_file(config: Config, cluster: Cluster, file: str) -> dict[str, Any]:
    from squad_job.inference.predictor import Predictor
    from squad_job.runs.outputs import publishing_results

    model = model_or_ensemble(config, cluster, predicting=True)
    folder = cluster.on_rank_zero(
        lambda: results_folder(replace(config, validation_file=(file,)), "predict", model.model_type)
    )
    results = Predictor._around(model)._results_for(file, limit=config.max_eval_samples, cached=True)

    def publish() -> dict[str, Any]:
        assert results
        with publishing_results(folder) as staging:
            results.write_predictions(staging, "predict")
            results.write_answers(staging / "predict_answers.jsonl", config.top_k)
            # In a folder with scores, prefix every new file with predict_, so that none replaces an evaluation's.
            for path in list_folder(staging) if (folder / "eval_results.json").exists() else ():
                path.rename(staging / f"predict_{path.name.removeprefix('predict_')}")
            model.write_own_files(staging, folder)
        return {"questions": len(results.examples), "output_dir": str(folder)}

    return cluster.on_rank_zero(publish)


def _make_table(config: Config, cluster: Cluster, question_file: str, files: list[str]) -> dict[str, Any]:
    from squad_job.data.reading.documents import read_documents, read_questions
    from squad_job.inference.predictor import Predictor
    from squad_job.inference.table import TABLE, every_pair, write_table
    from squad_job.runs.outputs import publishing_results

    def is_left_out(path: Path) -> bool:
        return is_own_output(path, config) or path.resolve() == Path(question_file).expanduser().resolve()

    questions = cluster.on_rank_zero(lambda: read_questions(question_file, config.encoding))
    documents = cluster.on_rank_zero(lambda: read_documents(files, config.encoding, is_left_out))
    model = model_or_ensemble(config, cluster, predicting=True)
    named_after = replace(config, validation_file=(question_file, *files))
    folder = cluster.on_rank_zero(lambda: results_folder(named_after, "predict", model.model_type))
    results = Predictor._around(model)._results_for(every_pair(documents, questions))

    def publish() -> dict[str, Any]:
        assert results
        with publishing_results(folder) as staging:
            write_table(staging / TABLE, results, config.top_k)
        return {"documents": len(documents), "questions": len(questions), "table": str(folder / TABLE)}

    return cluster.on_rank_zero(publish)
