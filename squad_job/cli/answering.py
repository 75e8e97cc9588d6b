"""Does the work of `evaluate`, `predict` and `compare`. It runs on rank 0 alone, with other ranks as `Workers`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.config.paths import identity_of
from squad_job.data.documents.collection import Collection
from squad_job.data.examples import Example
from squad_job.data.reading.content import checked_text
from squad_job.data.reading.question_list import read_questions
from squad_job.data.reading.reader import Labels
from squad_job.data.selection import Selection, data_files, select_examples, select_to_answer
from squad_job.data.sheets import as_csv, no_formula
from squad_job.errors import InputError, count_of
from squad_job.evaluation.results import NO_ANSWER, Results, fit_calibration, log_scores, summary_of, write_sets
from squad_job.inference.answering import AnsweringModel
from squad_job.inference.ensembles.ensemble import Ensemble
from squad_job.inference.predictor import answer_examples
from squad_job.inference.retrieval import (
    answer_with_passages,
    collection_in,
    documents_in,
    from_collection,
    put_to,
    put_to_each,
    require_self_contained,
)
from squad_job.inference.run_windows import Workers
from squad_job.model.files.record import CALIBRATION, RECORD
from squad_job.model.source import open_source
from squad_job.runs import scoring
from squad_job.runs.compare_scores import compare_folders
from squad_job.runs.outputs import publishing_results
from squad_job.runs.paths import results_folder
from squad_job.runtime.files import fingerprint, list_folder, write_text

log = logging.getLogger(__name__)

_TABLE = "predict_table.csv"
_ANSWER_COLUMNS = ("answer", "score", "confidence", "start", "end", "page")


def evaluate(config: Config, context_files: Sequence[str] | None, workers: Workers) -> dict[str, Any]:
    """Scores the model, writes the eval_* files, and updates the record and card of a run in the same folder."""
    return _evaluate(config, workers, context_files or ())[0]


def _evaluate(
    config: Config, workers: Workers, context_files: Sequence[str] = (), *, as_sets: bool = False
) -> tuple[dict[str, Any], Path]:
    model = _model_or_ensemble(config, workers)
    folder = results_folder(config, _named_for("evaluate", context_files), model.model_type)
    if context_files and (folder / RECORD).exists():
        raise InputError(
            f"{folder} holds a model, whose own scores and confidence are for questions with their contexts. With "
            "--context_file, choose another --output_dir, and give the calibration.json there as --calibration."
        )
    guest = scoring.guest_in(folder, config)
    collection = collection_in(context_files, config, data_files(config))

    def select(labels: Labels) -> Selection:
        labels = Labels.EVERY_SPAN if as_sets else labels
        reading: dict[str, Any] = {"labels": labels, "trained_on": model.trained_on, "needs_contexts": not collection}
        selection = select_examples(config, training=False, **reading)
        for examples in selection.held_out.values() if collection else ():
            require_self_contained(examples)
        return from_collection(collection, selection, config.retrieve)

    answered = answer_with_passages(model, select)
    caveats = [f"These scores are of {guest}, not of the model in this folder."] if guest else []
    if collection:
        caveats.append(
            f"Each question was answered from {count_of(len(collection.documents), 'document')}, not from its context."
        )
        caveats += [f"{name} was left out: {cause}" for name, cause in collection.left_out.items()]
    if config.min_confidence:
        caveats.append(f"Answers with a confidence below {config.min_confidence} were withheld from these scores.")

    is_own = scoring.is_own_folder(folder, config)
    # The model's own calibration is for questions with their contexts, and must not pass for a collection's.
    in_use = None if collection and not config.calibration else model.calibration
    first_set, first = next(iter(answered.results.items()))
    fate = scoring.calibration_fate(folder, config, first_set, replace(first, calibration=in_use))
    origin_of = scoring.origins_in_evaluate(answered.settings, answered.trained_with, in_own_folder=is_own)
    now = answered.calibrated(None) if fate is scoring.Fate.FIT and (is_own or collection) else answered
    results = {name: replace(each, caveats=[*caveats, *each.caveats]) for name, each in now.results.items()}
    log_scores(results)
    fitted = fit_calibration(results, origin_of) if fate is scoring.Fate.FIT else None
    with publishing_results(folder, data_files(config)) as staging:
        write_sets(results, staging, origin_of, fitted)
        if fate is not scoring.Fate.KEEP and (calibration := fitted or in_use):
            if is_own and (folder / CALIBRATION).exists() and (fitted or config.calibration):
                log.warning("The model's %s is replaced, so check any --min_confidence again", CALIBRATION)
            calibration.write(staging / CALIBRATION)
        model.write_own_files(staging, folder)
    judging = scoring.judging_of(answered.settings, answered.questions, answered.trained_with, guest)
    scoring.update_run(folder, results, judging, answered.raised_limits if is_own else {})
    return replace(answered, results=results).scores | _left_out_of(collection), folder


def compare_models(configs: Sequence[Config], set_name: str | None, workers: Workers) -> dict[str, Any]:
    """Evaluates two models, each into a folder of its own, and compares those."""
    sources = [open_source(config, allow_onnx=True) for config in configs]  # A wrong name shows before a long pass.
    as_sets = any(source.is_multi_span for source in sources)  # Both must then take a question's rows together.
    first, second = (_evaluate(config, workers, as_sets=as_sets)[1] for config in configs)
    return compare_folders(first, second, set_name)


def answer_one(config: Config, flags: dict[str, Any], workers: Workers) -> Any:
    """Answers one question about a text or about documents, and writes no file of results."""
    question = checked_text(flags["question"], "question", "--question")
    if collection := collection_in(flags["context_file"], config):
        example = put_to(collection, Example("1", question, "", labelled=False), config.retrieve)
    else:
        example = Example("1", question, checked_text(flags["context"], "context", "--context"), labelled=False)
    model = _model_or_ensemble(replace(config, disable_tqdm=True), workers, predicting=True)
    answered = answer_examples(model, [example])
    results, settings = answered.results[""], answered.settings
    best = results.top(results.predictions[0], settings.top_k)
    if not best and _left_out_of(collection):  # An empty list would not say that some files were never read.
        best = [NO_ANSWER]
    answers = [summary_of(answer, example) | _left_out_of(collection) for answer in best]
    return answers if settings.top_k or settings.multi_span else answers[0]


def answer_file(config: Config, flags: dict[str, Any], workers: Workers) -> dict[str, Any]:
    """Answers the questions of --input, and writes the predict_* files."""
    model = _model_or_ensemble(config, workers, predicting=True)
    file, command = flags["input"], _named_for("predict", flags["context_file"])
    folder = results_folder(replace(config, validation_file=(file,)), command, model.model_type)
    collection = collection_in(flags["context_file"], config, [file])
    questions = select_to_answer(config, file, config.max_eval_samples, needs_contexts=not collection)
    results = answer_with_passages(model, lambda _: from_collection(collection, questions, config.retrieve)).results[""]
    with publishing_results(folder) as staging:
        results.write_predictions(staging, "predict")
        results.write_answers(staging / "predict_answers.jsonl", config.top_k)
        # In a folder with scores, prefix every new file with predict_, so that none replaces an evaluation's.
        for path in list_folder(staging) if (folder / "eval_results.json").exists() else ():
            path.rename(staging / f"predict_{path.name.removeprefix('predict_')}")
        model.write_own_files(staging, folder)
    return {"questions": len(results.examples), "output_dir": str(folder)} | _left_out_of(collection)


def make_table(config: Config, flags: dict[str, Any], workers: Workers) -> dict[str, Any]:
    """Puts each question of --question_file to each document, and writes the table of answers."""
    question_file, files = flags["question_file"], flags["context_file"]
    questions = read_questions(question_file, config.encoding)
    documents, left_out = documents_in(files, config, [question_file])
    model = _model_or_ensemble(config, workers, predicting=True)
    folder = results_folder(replace(config, validation_file=(question_file, *files)), "predict", model.model_type)
    results = answer_examples(model, put_to_each(documents, questions, config.retrieve)).results[""]
    with publishing_results(folder) as staging:
        write_text(staging / _TABLE, _as_csv(results, config.top_k, left_out))
        model.write_own_files(staging, folder)
    counts = {"documents": len(documents), "questions": len(questions)}
    return counts | {"table": str(folder / _TABLE)} | ({"left_out": left_out} if left_out else {})


def _model_or_ensemble(config: Config, workers: Workers, *, predicting: bool = False) -> AnsweringModel | Ensemble:
    return Ensemble(config, workers, predicting=predicting) if config.ensemble else AnsweringModel.open(config, workers)


def _left_out_of(collection: Collection | None) -> dict[str, Any]:
    return {"left_out": collection.left_out} if collection and collection.left_out else {}


def _named_for(command: str, context_files: Sequence[str] | None) -> str:
    """Returns the start of the default folder's name, so that answers from each collection are kept apart."""
    return f"{command}-from-{fingerprint(list(map(identity_of, context_files)))[:6]}" if context_files else command


def _as_csv(results: Results, top_k: int | None, left_out: dict[str, str]) -> str:
    """Makes the table, with a row for each answer, an empty one where there is none, and one for each unread file."""
    rows: list[list[object]] = []
    for example, prediction in zip(results.examples, results.predictions, strict=True):
        answers = [summary_of(answer, example) for answer in results.top(prediction, top_k) if answer.text]
        for answer in answers or [{}]:
            rows.append([example.passages[0].document.name, example.question, *map(answer.get, _ANSWER_COLUMNS), None])
    rows += [[name, None, *[None] * len(_ANSWER_COLUMNS), cause] for name, cause in left_out.items()]
    return as_csv(["document", "question", *_ANSWER_COLUMNS, "left_out"], rows, no_formula)
