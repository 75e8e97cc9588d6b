"""Answers questions from Python. The `predict` and `serve` commands and `Trainer.predict` all come here."""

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
from squad_job.errors import InputError
from squad_job.evaluation.predictions import Answer
from squad_job.evaluation.results import Results
from squad_job.inference.calls import PARAMETERS, Call, changes_from, checked_text, in_callers_terms
from squad_job.inference.one_model import Answered, Changes, OneModel, Select
from squad_job.runtime.cluster import Cluster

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
        self._model: OneModel | Ensemble = OneModel.open(config, Cluster())
        self._lock = threading.Lock()
        self._warm_up()

    @classmethod
    def _around(cls, model: "OneModel | Ensemble") -> "Predictor":
        """For the package's own callers, whose model may be an ensemble, in training, or shared by several ranks."""
        predictor = cls.__new__(cls)
        predictor._model, predictor._lock = model, threading.Lock()
        return predictor

    def __call__(self, question: Any = None, context: Any = None, **parameters: Any) -> Any:
        """Returns `answer`, `score`, `start`, `end` and `confidence`, and a list of those for a list of questions.

        The parameters are `top_k`, `handle_impossible_answer`, `max_answer_len`, `max_seq_len`, `max_question_len`,
        `doc_stride`, `align_to_words`, `min_confidence` and `span_threshold`. With a `top_k` above 1, each question
        gets a list of answers. From a model trained with `multi_span`, it always does, and the list may be empty.
        """
        has_both = context is None and not isinstance(question, str | None)  # as dicts, with a context each
        call = Call.of(question if has_both else {"question": question, "context": context}, parameters)
        replies = self._replies(call.examples, call.changes)
        return replies if call.is_list else replies[0]

    def across_documents(self, question: str, documents: Mapping[str, str], **parameters: Any) -> Any:
        """Puts one question to texts by name, and ranks all their answers together. Each also has its `document`."""
        if not (isinstance(documents, Mapping) and documents):
            raise InputError("documents must be a dict from each document's name to its text, with one at least.")
        question = checked_text(question, "question", "question")
        texts = {name: checked_text(text, "context", f"documents[{name!r}]") for name, text in documents.items()}
        with in_callers_terms():
            best, settings = self._best_across(question, texts, changes_from(parameters))
        return _one_or_list([_as_pipeline(answer) | {"document": answer.document} for answer in best], settings)

    def _warm_up(self) -> None:
        """Loads the weights and traces the graph, so that a bad model shows now and the first question is quick."""
        self._answered(lambda _: Selection.to_answer([Example("1", "Who?", "We do.", labelled=False)]))

    def _replies(self, examples: list[Example], changes: Changes) -> list[Any]:
        if not examples:
            return []
        with in_callers_terms():
            answered = self._answered(lambda _: Selection.to_answer(examples), changes=changes)
        results, settings = answered.results[""], answered.settings
        best = (results.top(prediction, settings.top_k) for prediction in results.predictions)
        return [_one_or_list(list(map(_as_pipeline, own)), settings) for own in best]

    def _best_across(
        self, question: str, documents: Mapping[str, str], changes: Changes = ()
    ) -> tuple[list[Answer], Config]:
        """Also returns the settings that held."""
        examples = [Example(str(name), question, text, labelled=False) for name, text in documents.items()]
        answered = self._answered(lambda _: Selection.to_answer(examples), changes=changes)

        def best() -> list[Answer]:
            results = answered.results[""]
            pooled = results.pooled(dict(zip(documents, results.predictions, strict=True)))
            return results.top(pooled, answered.settings.top_k)

        return self._model.cluster.on_rank_zero(best), answered.settings

    def _results_for(self, source: Any, *, limit: int | None = None, cached: bool = False) -> Results | None:
        """For anything that `read_examples` takes. Rank 0 alone gets them."""
        answered = self._answered(lambda _: select_to_answer(self._model.asked, source, limit), cached=cached)
        return answered.results.get("")

    def _answered(self, select: Select, *, cached: bool = False, changes: Changes = ()) -> Answered:
        with self._lock:  # One call already uses the whole device.
            return self._model.answer(select, cached=cached, changes=changes)


def _as_pipeline(answer: Answer) -> dict[str, Any]:
    """There "no answer" lies at 0, so that `context[start:end]` is always a span's text."""
    return (answer if answer.text else replace(answer, start=0, end=0)).summary()


def _one_or_list(answers: list[dict[str, Any]], settings: Config) -> Any:
    return answers if settings.multi_span or (settings.top_k or 1) > 1 else answers[0]
