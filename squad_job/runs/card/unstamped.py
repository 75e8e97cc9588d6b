"""Recognises what releases 1.0.0 and 1.1.0 wrote in a card, as they left no stamp."""

import re
from collections.abc import Iterator
from dataclasses import fields
from difflib import SequenceMatcher
from importlib.resources import files
from typing import Any

from squad_job.config import Config
from squad_job.runs.card.head import INDEX, Stamp, dicts_in, hash_of, items_of, lines_of, part_hashes, results_in

_TITLE = re.compile(r"# (?:[\w-]+ question-answering model|Question-answering model in ONNX)")
_WARNING = re.compile(
    r"> \*\*Warning\.\*\* (?:Among the \S+ questions, |F1 is \S+ which|These scores (?:are of .*, not of|follow the)"
    r"|This text has no spaces|SQuAD's scoring rules|Answers with a confidence below|Training has failed)"
)
_TRAINING = (
    r"steps|exported_step|train_(?:loss|runtime)|\w+_seconds?|padding_share|ranks?(?:_changes|_left|_joined)?"
    r"|global_batch|" + "|".join(declared.name for declared in fields(Config))
)
# Lists of varying length, as {the text before the list: one of its lines}. The user may have renamed the headings.
_LISTED = {
    r"squad_job (?:exported it in \w+ )?from:": r" {4}(?:name|revision|model): .*",
    r"(?= {4}training: (?:.|\n {6})*, \d+\s+questions)": r" {4}(?:training|validation): .*",
    r"(?:On the validation data, in percent\.|## Scores)(?s:.*?)\n\| ?:?---.*": r"\| `[^`]+` +\| +[-+\d.einfa]+ +\|",
    r"(?= {4}steps: \d+\n)": rf" {{4}}(?:{_TRAINING}): .*",
    r"has them all\):": rf" {{4}}(?:{_TRAINING}):(?: .*)?",
    r"Any scores are in percent\.": r" {4}(?:precision|megabytes|float32_\w+|questions|same_answers|exact|f1):(?: .*)?",
}
_HEADINGS = {  # each with what comes before it
    "## Data\n": r"^(?= {4}training: )",
    "## Scores\n": r"^## Data\n(?: {4}.*\n)+",
    "## Training\n": r"(?:^\|.*\n)+",
}
_END_IN_1_0 = 'tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")'  # and a fence
_CONTINUED = re.compile(r" {4}[- ] ")  # an item of a list in YAML, or the rest of a value
_METADATA = {
    "library_name": ["transformers"],
    "pipeline_tag": ["question-answering", "text-generation"],
    "tags": ["squad_job", "onnx"],
    "datasets": ["rajpurkar/squad", "rajpurkar/squad_v2"],
}


def stamp_for(metadata: dict[str, Any], text: str) -> Stamp:
    """Hashes the parts of a card that release 1.0 or 1.1 wrote, as those left no stamp. Another's card has none."""
    if "squad_job" not in items_of("tags", metadata.get("tags")) and not re.search(r"squad_job (from:|exported)", text):
        return Stamp([], [], [])
    lines = [line.text for line in lines_of(text)]
    warnings = [number for number, line in enumerate(lines) if _WARNING.match(line)]
    ours = "".join(f"{lines[n]}\n" for n in sorted({*_fixed_lines(lines), *_listed_lines(lines), *warnings}))
    known = _METADATA | {"base_model": re.findall(r"^ {4}(?:name|model): (.+)", text, re.MULTILINE)}
    items = [
        hash_of(key, item) for key, own in known.items() for item in items_of(key, metadata.get(key)) if item in own
    ]
    return Stamp([line.hash for line in lines_of(_with_headings(ours))], items, list(_score_hashes(metadata)))


def _fixed_lines(lines: list[str]) -> Iterator[int]:
    """Yields the numbers of the lines that match unstamped.md, the old releases' card with … for what varies."""
    released = [line.text for line in lines_of((files(__package__) / "unstamped.md").read_text("utf-8"))]
    patterns = {text: re.compile(re.escape(text).replace("…", ".*")) for text in released if "…" in text}
    forms = [next((t for t, p in patterns.items() if p.fullmatch(line)), line) for line in lines]
    if _END_IN_1_0 in forms:
        forms = forms[: forms.index(_END_IN_1_0) + 2]
    for _, first, size in SequenceMatcher(None, released, forms, autojunk=False).get_matching_blocks():
        yield from range(first, first + size)
    yield from [number for number, line in enumerate(lines) if _TITLE.fullmatch(line)][:1]


def _listed_lines(lines: list[str]) -> Iterator[int]:
    """Yields the numbers of the lines that releases 1.0 and 1.1 wrote in a card's lists, such as scores or settings."""
    text = "\n".join(lines)
    for lead, pattern in _LISTED.items():
        if not (found := re.search(lead, text)):
            continue
        first = text.count("\n", 0, found.end()) + bool(found[0])
        is_ours = False
        for number, line in enumerate(lines[first:], first):
            if re.match(r"#+ ", line):
                break
            if is_ours := bool(re.fullmatch(pattern, line) or (is_ours and _CONTINUED.match(line))):
                yield number


def _with_headings(ours: str) -> str:
    """Puts back any heading around the data and the scores that the user has renamed."""
    for heading, place in _HEADINGS.items():
        if heading not in ours:
            ours = re.sub(place, rf"\g<0>{heading}", ours, count=1, flags=re.MULTILINE)
    return ours


def _score_hashes(metadata: dict[str, Any]) -> Iterator[str]:
    """Yields the hashes of the model-index result that an old release wrote, known by its "(N questions)" name."""
    for result in results_in(metadata):
        dataset = result.get("dataset")
        if isinstance(dataset, dict) and re.search(r" \(\d+ questions\)$", str(dataset.get("name"))):
            yield from (hash_of(dicts_in(metadata[INDEX])[0].get("name")), *part_hashes(result))
            kinds = [metric.get("type") for metric in dicts_in(result.get("metrics"))]
            if result.keys() == {"task", "dataset", "metrics"} and kinds == ["exact_match", "f1"]:
                yield hash_of(result)
            return
