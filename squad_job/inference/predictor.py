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
from squad_job.data.documents.collection import Collection
from squad_job.data.examples import Example
from squad_job.data.reading.content import checked_text, described
from squad_job.data.selection import Selection
from squad_job.errors import InputError, clipped, explaining_os_errors
from squad_job.evaluation.predictions import Answer
from squad_job.evaluation.results import summary_of
from squad_job.inference.answering import Answered, AnsweringModel, Changes
from squad_job.inference.retrieval import answer_with_passages, put_to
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
    "retrieve": ("retrieve", Integral),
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
        # As a change for each call, a short window lowers the stride with it.
        is_alone = "max_seq_len" in parameters and "max_seq_length" in given and "doc_stride" not in given
        self._window: Changes = (("max_seq_length", given.pop("max_seq_length")),) if is_alone else ()
        given |= {"model_name_or_path": model, "calibration": calibration}
        require_one_model(config := config_of_names(given, "Predictor"))
        with explaining_os_errors():
            self._model = AnsweringModel.open(config, Workers())
            warm_up(self._model, self._window)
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
            replies = replies_to(self._model, call.examples, self._window + call.changes)
        return replies if call.is_list else replies[0]

    def across_documents(self, question: str, documents: Collection | Mapping[str, str], **parameters: Any) -> Any:
        """Puts one question to a `Collection`, or to texts by name. Each answer also has its `document` and `page`.

        `retrieve` is the number of passages to read. With 0 all is read, as a small collection is by default.
        """
        if not (isinstance(documents, Collection | Mapping) and documents):
            raise InputError(
                "documents must be a Collection, or a dict from each document's name to its text, with one at least."
            )
        collection = documents if isinstance(documents, Collection) else Collection(documents)
        call = Call.of({"question": checked_text(question, "question", "question")}, parameters, needs_context=False)
        asked = put_to(collection, call.examples[0], call.passages_to_read(self._model.asked))
        with self._lock:
            return replies_to(self._model, [asked], self._window + call.changes)[0]


def warm_up(model: AnsweringModel, changes: Changes = ()) -> None:
    """Loads the weights and traces the graph, so that a bad model shows now and the first question is quick."""
    answer_examples(model, [Example("1", "Who?", "We do.", labelled=False)], changes)


def replies_to(model: AnsweringModel, examples: list[Example], changes: Changes) -> list[Any]:
    """Returns each question's answer as a dict, or its list of answers."""
    if not examples:
        return []
    with in_callers_terms():
        answered = answer_examples(model, examples, changes)
    results, settings = answered.results[""], answered.settings
    return [
        _one_or_list([_as_pipeline(answer, example) for answer in results.top(prediction, settings.top_k)], settings)
        for example, prediction in zip(examples, results.predictions, strict=True)
    ]


def answer_examples(model: "AnsweringModel | Ensemble", examples: list[Example], changes: Changes = ()) -> Answered:
    """Answers questions without scoring them, and keeps nothing on the disk."""
    return answer_with_passages(model, lambda _: Selection.to_answer(examples), cached=False, changes=changes)


def _as_pipeline(answer: Answer, example: Example) -> dict[str, Any]:
    """Returns the pipeline's dict. "No answer" lies at 0, so `context[start:end]` is always a span's text."""
    return summary_of(answer if answer.text else replace(answer, start=0, end=0), example)


def _one_or_list(answers: list[dict[str, Any]], settings: Config) -> Any:
    return answers if settings.multi_span or (settings.top_k or 1) > 1 else answers[0]


@dataclass(frozen=True)
class Call:
    """The checked questions and parameters of one call to a `Predictor`, or of one request to the server."""

    examples: list[Example]  # One that is to be put to a collection has an empty context.
    is_list: bool
    changes: Changes

    @classmethod
    def of(cls, inputs: Any, parameters: Mapping[str, Any], *, needs_context: bool = True) -> "Call":
        """Reads `inputs`: a dict of a `question` and a `context`, either of which may be a list, or a list of pairs."""
        if isinstance(inputs, Mapping):
            question, context = inputs.get("question"), inputs.get("context")
            pairs, is_list = _paired(question, context, needs_context), _is_list(question) or _is_list(context)
        elif _is_list(inputs):
            pairs, is_list = [_pair(item, f"inputs[{n}]", needs_context) for n, item in enumerate(inputs)], True
        else:
            raise InputError(f"inputs is {described(inputs)}, but it must have a question and a context.")
        examples = [Example(str(number), *pair, labelled=False) for number, pair in enumerate(pairs)]
        return cls(examples, is_list, _changes_from(parameters))

    @property
    def characters(self) -> int:
        return sum(map(characters_of, self.examples))

    def passages_to_read(self, defaults: Config) -> int | None:
        return dict(self.changes).get("retrieve", defaults.retrieve)


def characters_of(example: Example) -> int:
    """Counts the characters that the model would read for a question."""
    sizes = [each.end - each.start for each in example.passages] or [len(example.context)]
    return sum(sizes) + len(sizes) * len(example.question)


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
            raise InputError(f"{name} is {described(value)}, but it must be {_EXPECTED[kind]}.")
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


def _paired(question: Any, context: Any, needs_context: bool) -> list[tuple[str, str]]:
    """Pairs questions with contexts. A single one of either goes with all of the others."""
    questions = _texts(question, "question")
    contexts = _texts(context, "context") if needs_context or context is not None else [""]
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


def _pair(item: Any, name: str, needs_context: bool) -> tuple[str, str]:
    if not isinstance(item, Mapping):
        raise InputError(f"{name} is {described(item)}, but it must have a question and a context.")
    question, context = checked_text(item.get("question"), "question", f"{name}.question"), item.get("context")
    return question, checked_text(context, "context", f"{name}.context") if needs_context or context is not None else ""


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
