"""Does the work of the `draft` command, which turns documents into a sheet of labels for a person to correct."""

import logging
import os
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from squad_job.config import Config
from squad_job.data import s3
from squad_job.data.documents.collection import passages_of
from squad_job.data.documents.document import Document, Passage, excerpt_around
from squad_job.data.examples import BY_MODEL, LABELLED_BY, Example, Span
from squad_job.data.overlap import normalized
from squad_job.data.reading.question_list import read_questions
from squad_job.data.sheets import MODEL_ANSWER, as_csv, kept_as_text, label_cells, no_formula
from squad_job.errors import InputError
from squad_job.evaluation.predictions import Answer, has_words
from squad_job.inference.answering import AnsweringModel
from squad_job.inference.predictor import answer_examples, warm_up
from squad_job.inference.retrieval import documents_in, put_to_each
from squad_job.inference.run_windows import Workers
from squad_job.runs.outputs import publishing_results
from squad_job.runs.paths import DRAFT, DRAFT_DROPPED, results_folder
from squad_job.runs.sheets import place_sheet
from squad_job.runtime.files import write_text

log = logging.getLogger(__name__)

_GENERATOR_TEMPLATE = "{context}\n\n{question}"  # for a model that this job has not trained with another
_READERS_OWN = ("model_revision", "tokenizer_name", "task", "calibration", "min_confidence")
_SHORTEST_PASSAGE = 100  # characters. A heading or a page number is nothing to ask about.
_LEAST_SURE_OF_GENERATED = 0.2  # Below this, it is more often the question that is at fault than the reader.
_EXCERPT_MARGIN = 150


class _Row(NamedTuple):
    example: Example
    source: Passage  # whose text the answers' offsets count
    answers: list[Answer]

    @property
    def sureness(self) -> float:
        """Returns the confidence of the least sure answer or, from a model with no calibration, its score."""
        return min(each.probability if each.confidence is None else each.confidence for each in self.answers)


def draft(config: Config, flags: dict[str, Any], workers: Workers) -> dict[str, Any]:
    """Has the model answer questions about the documents, and writes those answers as labels."""
    question_file, are_generated = flags["question_file"], bool(flags["generator"])
    questions = read_questions(question_file, config.encoding) if question_file else []
    documents, left_out = documents_in(flags["context_file"], config, [*filter(None, [question_file])])
    if misnamed := [each.name for each in documents if each.name != each.name.encode(errors="ignore").decode()]:
        raise InputError(f"The name {misnamed[0]!r} is not in UTF-8, so no sheet can point at it. Rename that file.")
    reader = AnsweringModel.open(config, workers)
    folder = results_folder(config, "draft", reader.model_type)
    if are_generated:
        warm_up(reader)  # If it cannot answer, that shows before the generator's long pass.
        asked = _generated_questions(documents, config, flags, workers)
    else:
        examples = put_to_each(documents, questions, config.retrieve)
        asked = [(each, Passage.whole(each.passages[0].document)) for each in examples]

    given = answer_examples(reader, [example for example, _ in asked]).results[""].given
    rows = [_Row(*pair, answers) for pair, answers in zip(asked, given, strict=True)]
    times_written = Counter(row.example.question for row in rows if are_generated)
    faults = [(row, _fault_of(row, times_written[row.example.question])) for row in rows]
    kept = sorted((row for row, fault in faults if not fault), key=lambda row: row.sureness)
    dropped = [(name, "", cause) for name, cause in left_out.items()]
    dropped += [(row.source.document.name, row.example.question, why) for row, why in faults if why]

    with publishing_results(folder) as staging:
        listed = ((_path_from(folder, name), *rest) for name, *rest in dropped)
        write_text(staging / DRAFT_DROPPED, as_csv(["document", "question", "cause"], listed, no_formula))
        if kept:
            write_text(staging / DRAFT, _sheet(kept, folder, with_contexts=are_generated))
            sheet = place_sheet(staging / DRAFT, folder, ())
    if not kept:
        raise InputError(
            f"None of the {len(rows)} questions gave a row, and {folder / DRAFT_DROPPED} says why. Try another --model "
            "or other questions, or lower --min_confidence."
        )
    counts = {"documents": len(documents), "rows": len(kept), "dropped": len(rows) - len(kept)}
    return counts | {"sheet": str(sheet), "left_out": left_out}


def _generated_questions(
    documents: Sequence[Document], config: Config, flags: dict[str, Any], workers: Workers
) -> list[tuple[Example, Passage]]:
    """Has the generator write one question about each passage, or about a random sample of them."""
    generator = AnsweringModel.open(_for_the_generator(config, flags["generator"]), workers)
    if generator.task_with(()).family != "generative":
        raise InputError(f"--generator {flags['generator']} cannot write text. Give one such as google/flan-t5-base.")
    passages = [each for one in documents for each in passages_of(one) if len(each.text.strip()) >= _SHORTEST_PASSAGE]
    passages = list({each.text: each for each in passages}.values())
    if not passages:
        raise InputError(f"No document has a passage of {_SHORTEST_PASSAGE} characters to ask about. Add longer ones.")
    if len(passages) > (most := flags["max_questions"]):
        log.info("Questions are written about %d of the %d passages (--max_questions)", most, len(passages))
        passages = random.Random(config.seed).sample(passages, most)

    template = generator.source.trained_with.get("prompt_template") or _GENERATOR_TEMPLATE
    requests = [
        Example(str(n), flags["generator_prompt"], each.text, labelled=False) for n, each in enumerate(passages)
    ]
    written = answer_examples(generator, requests, (("prompt_template", template),)).results[""].texts
    # An empty question would be refused. This one is dropped later, with its cause.
    return [
        (replace(each, question=written[each.id] or "?"), own) for each, own in zip(requests, passages, strict=True)
    ]


def _for_the_generator(config: Config, name: str) -> Config:
    """Keeps the settings of the machine and its folders, and resets those that were given for the reader."""
    of_reader = (f for f in fields(config) if f.metadata["task"] or f.metadata["inherited"] or f.name in _READERS_OWN)
    defaults: dict[str, Any] = {each.name: each.default for each in of_reader}
    return replace(config, **defaults, model_name_or_path=name)


def _fault_of(row: _Row, times_written: int) -> str | None:
    """Says why a row is of no use as a label, if it is not. The generator has written a user's question 0 times."""
    question, is_generated = row.example.question, times_written > 0
    if is_generated and not (has_words(question) and question.rstrip().endswith(("?", "？", "؟"))):
        return "The generator wrote no question."
    if times_written > 1:  # such as "What is the main idea of the passage?"
        return "The generator wrote the same question for other passages."
    if not any(has_words(answer.text) for answer in row.answers):
        return "The model gave no answer."
    if is_generated and normalized(row.answers[0].text) in normalized(question):
        return "The question gives its answer away."
    if is_generated and row.sureness < _LEAST_SURE_OF_GENERATED:
        return "The model is too unsure of its answer."
    return None


def _sheet(rows: Sequence[_Row], folder: Path, *, with_contexts: bool) -> str:
    """Writes the CSV. A row's context is its whole document, unless it comes `with_contexts`."""
    header = [
        "document",
        "question",
        "answer",
        "answer_start",
        LABELLED_BY,
        "sureness",
        "page",
        "excerpt",
        MODEL_ANSWER,
    ]
    if with_contexts:
        header[header.index("excerpt")] = "context"

    def cells(row: _Row) -> Iterator[object]:
        example, source, answers = row
        yield from (_path_from(folder, source.document.name), example.question)
        yield from label_cells([Span(each.text, each.start) for each in answers])
        yield from (BY_MODEL, row.sureness, answers[0].located_in(source).page)
        yield source.text if with_contexts else " … ".join(_excerpt(source.text, each) for each in answers)
        yield " | ".join(each.text for each in answers)

    return as_csv(header, map(cells, rows), kept_as_text)


def _excerpt(text: str, answer: Answer) -> str:
    if answer.start is None or answer.end is None:
        return ""
    return " ".join(excerpt_around(text, answer.start, answer.end, _EXCERPT_MARGIN)[1].split())


def _path_from(folder: Path, name: str) -> str:
    """Returns a document's path as a sheet in that folder must give it."""
    path = Path(name).expanduser()
    return name if s3.is_url(name) else os.path.relpath(path.parent.resolve() / path.name, folder.resolve())
