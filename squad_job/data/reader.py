"""Reads questions from a SQuAD v1.1 or v2.0 file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from squad_job.data.examples import Example, Span
from squad_job.errors import InputError
from squad_job.files import read_json


def read_examples(path: str | Path) -> list[Example]:
    path = Path(path).expanduser()
    examples = list(_squad_examples(read_json(path), str(path)))
    if not examples:
        raise InputError(f"{path} holds no questions. Check that it is the right file.")
    seen: dict[str, Example] = {}
    for example in examples:
        if seen.setdefault(example.id, example) != example:
            raise InputError(f"{path} has two different questions with the id {example.id}. Make the ids unique.")
    return list(seen.values())


def _squad_examples(document: Any, name: str) -> Iterator[Example]:
    for number, article in enumerate(_field(document, "data", list, name), 1):
        where = f"{name}, article {number}"
        for paragraph in _field(article, "paragraphs", list, where):
            context = _field(paragraph, "context", str, where)
            for qa in _field(paragraph, "qas", list, where):
                question_id = str(_field(qa, "id", str | int, where))
                record = f"{name}, question {question_id}"
                answers = tuple(_span(answer, context, record) for answer in _field(qa, "answers", list, record))
                yield Example(question_id, _field(qa, "question", str, record), context, answers)


def _span(answer: Any, context: str, record: str) -> Span:
    text, start = _field(answer, "text", str, record), _field(answer, "answer_start", int, record)
    if start < 0 or not context.startswith(text, start):
        raise InputError(f"{record}: the answer {text!r} is not at character {start}. Correct its answer_start.")
    return Span(text, start)


def _field(record: Any, name: str, kind: Any, where: str) -> Any:
    if not isinstance(record, dict) or not isinstance(record.get(name), kind):
        raise InputError(f"{where}: '{name}' is missing or of the wrong type. The file must have SQuAD's layout.")
    return record[name]
