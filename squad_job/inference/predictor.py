"""Gives answers in the form of transformers' pipeline, for `Predictor` and the `predict` and `serve` commands."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING, Any

from squad_job.config import Config
from squad_job.config.given import config_of_names
from squad_job.config.roles import require_one_model
from squad_job.data.examples import Example
from squad_job.data.selection import Selection, select_to_answer
from squad_job.errors import InputError, explaining_os_errors
from squad_job.evaluation.predictions import Answer
from squad_job.evaluation.results import Results
from squad_job.inference.answering import Answered, AnsweringModel, Changes
from squad_job.inference.calls import PARAMETERS, Call, changes_from, checked_text, in_callers_terms
from squad_job.inference.run_windows import Workers

if TYPE_CHECKING:
    from squad_job.inference.ensembles.ensemble import Ensemble


class Predictor:
    """Loads a model once, and is then called as transformers' question-answering pipeline was, from any thread.

    `model` is a folder, a name on the Hugging Face Hub, or an ONNX export. `calibration` is a `calibration.json` to use
    in place of the model's own. `settings` are defaults for a call's parameters, or flags of the predict command.
    """

    def __init__(
        self, model: str | PathLike[str], *, calibration: str | PathLike[str] | None = None, **settings: Any
    ) -> None:
        parameters = {name: settings.pop(name) for name in PARAMETERS if name in settings}
        given = {"disable_tqdm": True} | settings | dict(changes_from(parameters))
        given |= {"model_name_or_path": model, "calibration": calibration}
        require_one_model(config := config_of_names(given, "Predictor"))
        with explaining_os_errors():
            self._model = AnsweringModel.open(config, Workers())
            warm_up(self._model)
        self._lock = threading.Lock()  # One call already uses the whole device.

    def __call__(self, question: Any = None, context: Any = None, **parameters: Any) -> Any:
        """Returns `answer`, `score`, `start`, `end` and `confidence`, and a list of those for a list of questions.

        The parameters are `top_k`, `handle_impossible_answer`, `max_answer_len`, `max_seq_len`, `max_question_len`,
        `doc_stride`, `align_to_words`, `min_confidence` and `span_threshold`. With a `top_k` above 1, each question
        gets a list of answers. From a model trained with `multi_span`, it always does, and the list may be empty.
        """
        has_both = context is None and not isinstance(question, str | None)  # as dicts, with a context each
        call = Call.of(question if has_both else {"question": question, "context": context}, parameters)
        with self._lock:
            replies = replies_to(self._model, call.examples, call.changes)
        return replies if call.is_list else replies[0]

    def across_documents(self, question: str, documents: Mapping[str, str], **parameters: Any) -> Any:
        """Puts one question to texts by name, and ranks all their answers together. Each also has its `document`."""
        if not (isinstance(documents, Mapping) and documents):
            raise InputError("documents must be a dict from each document's name to its text, with one at least.")
        question = checked_text(question, "question", "question")
        texts = {name: checked_text(text, "context", f"documents[{name!r}]") for name, text in documents.items()}
        with self._lock, in_callers_terms():
            best, settings = best_across(self._model, question, texts, changes_from(parameters))
        return _one_or_list([_as_pipeline(answer) | {"document": answer.document} for answer in best], settings)


def warm_up(model: AnsweringModel) -> None:
    """Loads the weights and traces the graph, so that a bad model shows now and the first question is quick."""
    _answer(model, [Example("1", "Who?", "We do.", labelled=False)])


def replies_to(model: AnsweringModel, examples: list[Example], changes: Changes) -> list[Any]:
    """Returns each question's answer as a dict, or its list of answers."""
    if not examples:
        return []
    with in_callers_terms():
        answered = _answer(model, examples, changes)
    results, settings = answered.results[""], answered.settings
    best = (results.top(prediction, settings.top_k) for prediction in results.predictions)
    return [_one_or_list(list(map(_as_pipeline, own)), settings) for own in best]


def best_across(
    model: "AnsweringModel | Ensemble", question: str, documents: Mapping[str, str], changes: Changes = ()
) -> tuple[list[Answer], Config]:
    """Ranks one question's answers from all the documents together. It also returns the resolved settings."""
    examples = [Example(str(name), question, text, labelled=False) for name, text in documents.items()]
    answered = _answer(model, examples, changes)
    results = answered.results[""]
    pooled = results.pooled(dict(zip(documents, results.predictions, strict=True)))
    return results.top(pooled, answered.settings.top_k), answered.settings


def answer_all(
    model: "AnsweringModel | Ensemble", source: Any, *, limit: int | None = None, cached: bool = False
) -> Results:
    """Answers the questions in anything that `read_examples` takes."""
    return model.answer(lambda _: select_to_answer(model.asked, source, limit), cached=cached).results[""]


def _answer(model: "AnsweringModel | Ensemble", examples: list[Example], changes: Changes = ()) -> Answered:
    return model.answer(lambda _: Selection.to_answer(examples), cached=False, changes=changes)


def _as_pipeline(answer: Answer) -> dict[str, Any]:
    """Returns the pipeline's dict. "No answer" lies at 0, so `context[start:end]` is always a span's text."""
    return (answer if answer.text else replace(answer, start=0, end=0)).summary()


def _one_or_list(answers: list[dict[str, Any]], settings: Config) -> Any:
    return answers if settings.multi_span or (settings.top_k or 1) > 1 else answers[0]
