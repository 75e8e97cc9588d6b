"""Does the work of the `evaluate` and `predict` commands. It runs on rank 0 alone, with other ranks as `Workers`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.data.examples import Example
from squad_job.data.reading.documents import read_documents, read_questions
from squad_job.data.selection import data_files, select_examples
from squad_job.data.sheets import as_csv, no_formula
from squad_job.evaluation.results import Results, fit_calibration, log_scores, write_sets
from squad_job.inference.answering import AnsweringModel
from squad_job.inference.ensembles.ensemble import Ensemble
from squad_job.inference.predictor import answer_all, best_across, checked_text
from squad_job.inference.run_windows import Workers
from squad_job.model.files.record import CALIBRATION
from squad_job.model.source import find_model
from squad_job.runs import scoring
from squad_job.runs.compare_scores import compare_folders
from squad_job.runs.outputs import publishing_results
from squad_job.runs.paths import is_own_output, results_folder
from squad_job.runtime.files import list_folder, write_text

log = logging.getLogger(__name__)

_TABLE = "predict_table.csv"
_ANSWER_COLUMNS = ("answer", "score", "confidence", "start", "end")


def evaluate(config: Config, workers: Workers) -> dict[str, float]:
    """Scores the model, writes the eval_* files, and updates the record and card of a run in the same folder."""
    return _evaluate(config, workers)[0]


def _evaluate(config: Config, workers: Workers) -> tuple[dict[str, float], Path]:
    model = _model_or_ensemble(config, workers)
    folder = results_folder(config, "evaluate", model.model_type)
    guest = scoring.guest_in(folder, config)
    answered = model.answer(
        lambda labels: select_examples(config, training=False, labels=labels, trained_on=model.trained_on)
    )
    caveats = [f"These scores are of {guest}, not of the model in this folder."] if guest else []
    if config.min_confidence:
        caveats.append(f"Answers with a confidence below {config.min_confidence} were withheld from these scores.")

    is_own = scoring.is_own_folder(folder, config)
    fate = scoring.calibration_fate(folder, config, *next(iter(answered.results.items())))
    origin_of = scoring.origins_in_evaluate(answered.settings, answered.trained_with, in_own_folder=is_own)
    now = answered.calibrated(None) if fate is scoring.Fate.FIT and is_own else answered
    results = {name: replace(each, caveats=[*caveats, *each.caveats]) for name, each in now.results.items()}
    log_scores(results)
    fitted = fit_calibration(results, origin_of) if fate is scoring.Fate.FIT else None
    with publishing_results(folder, data_files(config)) as staging:
        write_sets(results, staging, origin_of, fitted)
        if fate is not scoring.Fate.KEEP and (calibration := fitted or model.calibration):
            if is_own and (folder / CALIBRATION).exists() and (fitted or config.calibration):
                log.warning("The model's %s is replaced, so check any --min_confidence again", CALIBRATION)
            calibration.write(staging / CALIBRATION)
        model.write_own_files(staging, folder)
    judging = scoring.judging_of(answered.settings, answered.questions, answered.trained_with, guest)
    scoring.update_run(folder, results, judging, answered.raised_limits if is_own else {})
    return replace(answered, results=results).scores, folder


def compare_models(configs: Sequence[Config], set_name: str | None, workers: Workers) -> dict[str, Any]:
    """Evaluates two models, each into a folder of its own, and compares those."""
    find_model(configs[1])  # A wrong name is found before the first model's long pass.
    first, second = (_evaluate(config, workers)[1] for config in configs)
    return compare_folders(first, second, set_name)


def answer_one(config: Config, flags: dict[str, Any], workers: Workers) -> Any:
    """Answers one question about one text or several, and writes no file."""
    question, files = checked_text(flags["question"], "question", "--question"), flags["context_file"]
    if files:
        documents = read_documents(files, config.encoding, lambda path: is_own_output(path, config))
    else:
        documents = {"--context": checked_text(flags["context"], "context", "--context")}
    are_many = files and (len(files) > 1 or Path(files[0]).expanduser().is_dir())
    model = _model_or_ensemble(replace(config, disable_tqdm=True), workers, predicting=True)
    best, settings = best_across(model, question, documents)
    answers = [answer.summary() | ({"document": answer.document} if are_many else {}) for answer in best]
    return answers if settings.top_k or settings.multi_span else answers[0]


def answer_file(config: Config, flags: dict[str, Any], workers: Workers) -> dict[str, Any]:
    """Answers the questions of --input, and writes the predict_* files."""
    model = _model_or_ensemble(config, workers, predicting=True)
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


def make_table(config: Config, flags: dict[str, Any], workers: Workers) -> dict[str, Any]:
    """Puts each question of --question_file to each document, and writes the table of answers."""
    question_file, files = flags["question_file"], flags["context_file"]

    def is_left_out(path: Path) -> bool:
        return is_own_output(path, config) or path.resolve() == Path(question_file).expanduser().resolve()

    questions = read_questions(question_file, config.encoding)
    documents = read_documents(files, config.encoding, is_left_out)
    model = _model_or_ensemble(config, workers, predicting=True)
    folder = results_folder(replace(config, validation_file=(question_file, *files)), "predict", model.model_type)
    pairs = [
        Example(f"{number}:{name}", question, text, labelled=False)
        for name, text in documents.items()
        for number, question in enumerate(questions)
    ]
    results = answer_all(model, pairs)
    with publishing_results(folder) as staging:
        write_text(staging / _TABLE, _as_csv(results, config.top_k))
    return {"documents": len(documents), "questions": len(questions), "table": str(folder / _TABLE)}


def _model_or_ensemble(config: Config, workers: Workers, *, predicting: bool = False) -> AnsweringModel | Ensemble:
    return Ensemble(config, workers, predicting=predicting) if config.ensemble else AnsweringModel.open(config, workers)


def _as_csv(results: Results, top_k: int | None) -> str:
    """Makes the table, with a row for each answer, and an empty one where a document has none."""
    rows = []
    for example, prediction in zip(results.examples, results.predictions, strict=True):
        answers = [answer.summary() for answer in results.top(prediction, top_k) if answer.text]
        for answer in answers or [{}]:
            rows.append([example.id.partition(":")[2], example.question, *map(answer.get, _ANSWER_COLUMNS)])
    return as_csv(["document", "question", *_ANSWER_COLUMNS], rows, no_formula)
