"""Answers as transformers' question-answering pipeline did, for `Predictor` and the `predict` and `serve` commands."""

import difflib
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from os import PathLike
from typing import TYPE_CHECKING, Any

from squad_job.config import Config
from squad_job.config.declaration import checked
from squad_job.config.given import config_of_names
from squad_job.config.roles import require_one_model
from squad_job.data.examples import Example
from squad_job.data.reading.reader import MOST_CHARACTERS
from squad_job.data.selection import Selection, select_to_answer
from squad_job.errors import InputError, clipped, explaining_os_errors
from squad_job.evaluation.predictions import Answer
from squad_job.evaluation.results import Results
from squad_job.inference.answering import Answered, AnsweringModel, Changes
from squad_job.inference.run_windows import Workers

if TYPE_CHECKING:
    from squad_job.inference.ensembles.ensemble import Ensemble


# The pipeline's parameters, each with our setting and its type.
_PARAMETERS: dict[str, tuple[str, type]] = {
    "top_k": ("top_k", Integral),
    "handle_impossible_answer": ("version_2_with_negative", bool),
    "max_answer_len": ("max_answer_length", Integral),
    "max_seq_len": ("max_seq_length", Integral),
    "max_question_len": ("max_query_length", Integral),
    "doc_stride": ("doc_stride", Integral),
    "align_to_words": ("align_to_words", bool),
    "min_confidence": ("min_confidence", Real),
    "span_threshold": ("span_threshold", Real),
}
_NAME_OF_FLAG = {f"--{setting}": name for name, (setting, _) in _PARAMETERS.items()}
_EXPECTED = {Integral: "a whole number", Real: "a number", bool: "true or false"}
_DECLARED = {each.name: each for each in fields(Config)}


class Predictor:
    """Loads a model once, and is then called as transformers' question-answering pipeline was, from any thread.

    `model` is a folder, a name on the Hugging Face Hub, or an ONNX export. `calibration` is a `calibration.json` to use
    in place of the model's own. `settings` are defaults for a call's parameters, or flags of the predict command.
    """

    def __init__(
        self, model: str | PathLike[str], *, calibration: str | PathLike[str] | None = None, **settings: Any
    ) -> None:
        parameters = {name: settings.pop(name) for name in _PARAMETERS if name in settings}
        given = {"disable_tqdm": True} | settings | dict(_changes_from(parameters))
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
            best, settings = best_across(self._model, question, texts, _changes_from(parameters))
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


@dataclass(frozen=True)
class Call:
    """The checked questions and parameters of one call to a `Predictor`, or of one request to the server."""

    examples: list[Example]
    is_list: bool
    changes: Changes

    @classmethod
    def of(cls, inputs: Any, parameters: Mapping[str, Any]) -> "Call":
        """Reads `inputs`: a dict of a `question` and a `context`, either of which may be a list, or a list of pairs."""
        if isinstance(inputs, Mapping):
            question, context = inputs.get("question"), inputs.get("context")
            pairs, is_list = _paired(question, context), _is_list(question) or _is_list(context)
        elif _is_list(inputs):
            pairs, is_list = [_pair(item, f"inputs[{number}]") for number, item in enumerate(inputs)], True
        else:
            raise InputError(f"inputs is {_described(inputs)}, but it must have a question and a context.")
        examples = [Example(str(number), *pair, labelled=False) for number, pair in enumerate(pairs)]
        return cls(examples, is_list, _changes_from(parameters))

    @property
    def characters(self) -> int:
        return sum(len(each.question) + len(each.context) for each in self.examples)


def _changes_from(parameters: Mapping[str, Any]) -> Changes:
    """Checks the pipeline's parameters, and turns them into settings."""
    changes = {}
    for name, value in parameters.items():
        if name == "batch_size":  # The pipeline needed it for speed. Batches are made here anyway.
            continue
        if name not in _PARAMETERS:
            nearest = difflib.get_close_matches(clipped(name), _PARAMETERS, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"The parameters are {', '.join(_PARAMETERS)}."
            raise InputError(f"Unknown parameter {clipped(name)!r}. {hint}")
        setting, kind = _PARAMETERS[name]
        if value is None:
            continue
        if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
            raise InputError(f"{name} is {_described(value)}, but it must be {_EXPECTED[kind]}.")
        with in_callers_terms():
            changes[setting] = checked(_DECLARED[setting], value)
    return tuple(sorted(changes.items()))


@contextmanager
def in_callers_terms() -> Iterator[None]:
    """Rewrites the flags in an error's message as the pipeline's parameters, which are what the caller gave."""
    try:
        yield
    except InputError as error:
        raise InputError(re.sub(r"--\w+", lambda flag: _NAME_OF_FLAG.get(flag[0], flag[0]), str(error))) from None


def checked_text(value: Any, part: str, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} is {_described(value)}, but it must be text.")
    if not value or value.isspace():
        raise InputError(f"{name} is empty. Fill it in.")
    if len(value) > MOST_CHARACTERS[part]:
        raise InputError(f"{name} has {len(value):,} characters, past the limit of {MOST_CHARACTERS[part]:,}.")
    return value


def _paired(question: Any, context: Any) -> list[tuple[str, str]]:
    """Pairs questions with contexts. A single one of either goes with all of the others."""
    questions, contexts = _texts(question, "question"), _texts(context, "context")
    if not _is_list(question):
        questions *= len(contexts)
    elif not _is_list(context):
        contexts *= len(questions)
    if len(questions) != len(contexts):
        raise InputError(f"question has {len(questions)} items and context has {len(contexts)}. Give as many of each.")
    return list(zip(questions, contexts, strict=True))


def _texts(value: Any, part: str) -> list[str]:
    if _is_list(value):
        return [checked_text(item, part, f"{part}[{number}]") for number, item in enumerate(value)]
    return [checked_text(value, part, part)]


def _pair(item: Any, name: str) -> tuple[str, str]:
    if not isinstance(item, Mapping):
        raise InputError(f"{name} is {_described(item)}, but it must have a question and a context.")
    question, context = (checked_text(item.get(part), part, f"{name}.{part}") for part in ("question", "context"))
    return question, context


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _described(value: Any) -> str:
    return "missing" if value is None else f"of the type {type(value).__name__}"
