"""`predict`: answers one question or several, about one text or many, or a file of questions with their texts."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from squad_job.cli.program import model_or_ensemble, on_rank_zero_with_workers, started_to_answer
from squad_job.config import Config
from squad_job.config.flags import Parser
from squad_job.config.groups import TRAINING_SETTINGS
from squad_job.errors import InputError
from squad_job.runs.paths import is_own_output, results_folder
from squad_job.runtime.files import list_folder

if TYPE_CHECKING:
    from squad_job.inference.run_windows import Workers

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
    config = started_to_answer(flags)
    answer = _answer_file if "input" in given else _make_table if "question_file" in given else _answer_one
    return on_rank_zero_with_workers(config, lambda workers: answer(config, flags, workers))


def _answer_one(config: Config, flags: dict[str, Any], workers: "Workers") -> Any:
    """Answers one question about one text or several, and writes no file."""
    from squad_job.data.reading.documents import read_documents
    from squad_job.inference.predictor import best_across, checked_text

    question, files = checked_text(flags["question"], "question", "--question"), flags["context_file"]
    if files:
        documents = read_documents(files, config.encoding, lambda path: is_own_output(path, config))
    else:
        documents = {"--context": checked_text(flags["context"], "context", "--context")}
    are_many = files and (len(files) > 1 or Path(files[0]).expanduser().is_dir())
    model = model_or_ensemble(replace(config, disable_tqdm=True), workers, predicting=True)
    best, settings = best_across(model, question, documents)
    answers = [answer.summary() | ({"document": answer.document} if are_many else {}) for answer in best]
    return answers if settings.top_k or settings.multi_span else answers[0]


def _answer_file(config: Config, flags: dict[str, Any], workers: "Workers") -> dict[str, Any]:
    """Answers the questions of --input, and writes the predict_* files."""
    from squad_job.inference.predictor import answer_all
    from squad_job.runs.outputs import publishing_results

    model = model_or_ensemble(config, workers, predicting=True)
    folder = results_folder(replace(config, validation_file=(flags["input"],)), "predict", model.model_type)
    results = answer_all(model, flags["input"], limit=config.max_eval_samples, cached=True)
    with publishing_results(folder) as staging:
        results.write_predictions(staging, "predict")
        results.write_answers(staging / "predict_answers.jsonl", config.top_k)
        # In a folder with scores, prefix every new file with predict_, so that none replaces an evaluation's.
        for path in list_folder(staging) if (folder / "eval_results.json").exists() else ():
            path.rename(staging / f"predict_{path.name.removeprefix('predict_')}")
        model.write_own_files(staging, folder)
    return {"questions": len(results.examples), "output_dir": str(folder)}


def _make_table(config: Config, flags: dict[str, Any], workers: "Workers") -> dict[str, Any]:
    """Puts each question of --question_file to each document, and writes the table of answers."""
    from squad_job.data.reading.documents import read_documents, read_questions
    from squad_job.inference.predictor import answer_all
    from squad_job.inference.table import TABLE, every_pair, write_table
    from squad_job.runs.outputs import publishing_results

    question_file, files = flags["question_file"], flags["context_file"]

    def is_left_out(path: Path) -> bool:
        return is_own_output(path, config) or path.resolve() == Path(question_file).expanduser().resolve()

    questions = read_questions(question_file, config.encoding)
    documents = read_documents(files, config.encoding, is_left_out)
    model = model_or_ensemble(config, workers, predicting=True)
    folder = results_folder(replace(config, validation_file=(question_file, *files)), "predict", model.model_type)
    results = answer_all(model, every_pair(documents, questions))
    with publishing_results(folder) as staging:
        write_table(staging / TABLE, results, config.top_k)
    return {"documents": len(documents), "questions": len(questions), "table": str(folder / TABLE)}
