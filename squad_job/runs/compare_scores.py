"""Compares the scores in two output folders."""

import math
import shlex
from collections import Counter
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.config.given import config_of_names
from squad_job.config.groups import TRAINING_SETTINGS, WindowSettings
from squad_job.config.paths import FOLDER_SETTINGS
from squad_job.config.roles import saved_settings
from squad_job.data.overlap import trained_contexts
from squad_job.data.reading.reader import Labels
from squad_job.data.selection import describe_set, select_examples
from squad_job.errors import InputError, clipped
from squad_job.evaluation.results import RESULTS_FILE, file_prefix
from squad_job.evaluation.score_sheet import Origin, ScoreSheet, compare_sheets
from squad_job.evaluation.scoring import Rules, SpanCounts, score_answer, summarise
from squad_job.model.files.record import RECORD, RUN_CONFIG, read_record
from squad_job.runs.migrate import LATER_SETTINGS
from squad_job.runtime.files import fingerprint, list_folder, read_json

_WINDOW_SETTINGS = {declared.name for declared in fields(WindowSettings)}


def compare_folders(a: Path, b: Path, set_name: str | None) -> dict[str, Any]:
    first, second = (
        _with_seen(_sheet_in(folder, name), folder)
        for folder, name in zip((a, b), _sets_of(a, b, set_name), strict=True)
    )
    _require_same_questions((a, first), (b, second))
    if first.language != second.language:
        raise InputError(
            f"{a} was scored by the rules of --language {first.language}, and {b} by those of {second.language}. "
            "Evaluate both with one of them."
        )
    defaults = saved_settings(Config()) | LATER_SETTINGS  # for those that an old run lacks
    ours, theirs = (defaults | sheet.origin.settings for sheet in (first, second))
    settings = {
        name: {"a": ours.get(name), "b": theirs.get(name)}
        for name in ours | theirs
        if name not in (*FOLDER_SETTINGS, "run_name") and fingerprint(ours.get(name)) != fingerprint(theirs.get(name))
    }
    comparison = compare_sheets(first, second)
    of_answers = _answer_settings(ours, theirs)
    if unlike := [name for name in settings if name in of_answers]:
        listed = ", and ".join(f"--{name} is {ours[name]} in A and {theirs[name]} in B" for name in unlike)
        comparison["verdict"] += (
            f" But {listed}, which changes the answers of the same weights. To compare the training, "
            "evaluate both alike."
        )
    return comparison | {"settings": settings}


def _answer_settings(ours: dict[str, Any], theirs: dict[str, Any]) -> set[str]:
    """Names the settings that both tasks have, and that change a model's scores without changing the model."""
    tasks = {"generative" if each.get("prompt_template") else "extractive" for each in (ours, theirs)}
    of_both = {"", *tasks} if len(tasks) == 1 else {""}
    judging = {f.name for f in fields(Config) if f.metadata["role"] == "judging" and f.metadata["task"] in of_both}
    return judging - TRAINING_SETTINGS | {"min_confidence"} | (_WINDOW_SETTINGS if tasks == {"extractive"} else set())


def _with_seen(sheet: ScoreSheet, folder: Path) -> ScoreSheet:
    """Marks the questions that the model was trained on, from its record, if the saved scores are too old to say."""
    if sheet.questions[0].seen is not None:
        return sheet
    trained = trained_contexts(read_record(folder / RECORD) or read_record(Path(sheet.origin.model, RECORD)))
    return replace(sheet, questions=[each._replace(seen=each.context in trained) for each in sheet.questions])


def _sets_of(a: Path, b: Path, asked: str | None) -> list[str]:
    found = {each: [m[1] or "" for p in list_folder(each) if (m := RESULTS_FILE.fullmatch(p.name))] for each in (a, b)}
    for folder, names in found.items():
        if not names or (asked and asked not in names):
            raise InputError(
                f"{folder} has no {file_prefix(asked or '')}_results.json. Give an output folder of train or evaluate"
                + (f", or one of its sets: {', '.join(filter(None, names))}." if any(names) else ".")
            )
    shared = [name for name in found[a] if name in found[b]]
    if asked or "" in shared or len(shared) == 1:
        return [asked or min(shared)] * 2
    if len(found[a]) == len(found[b]) == 1:
        return [*found[a], *found[b]]
    sets = ", ".join(filter(None, dict.fromkeys(shared or [*found[a], *found[b]])))
    raise InputError(f"{a} and {b} have several sets of scores. Choose one that both have with --set: {sets}.")


def _sheet_in(folder: Path, set_name: str) -> ScoreSheet:
    path = folder / f"{file_prefix(set_name)}_marks.json"
    if path.exists():
        return ScoreSheet.read(path)
    try:
        return _scored_again(folder, set_name)
    except (InputError, AttributeError, KeyError, TypeError) as error:
        reason = error if isinstance(error, InputError) else "Its data or its predictions have changed since."
        raise InputError(
            f"{folder} has no {path.name}, and its predictions cannot be scored again. {reason} Score the model once "
            f"more, with: squad-job evaluate --output_dir {shlex.quote(str(folder))} --model … --validation_file …"
        ) from None


def _scored_again(folder: Path, set_name: str) -> ScoreSheet:
    """Rebuilds an old run's per-question scores from its predictions and its data. They must give the saved F1."""
    prefix, settings = file_prefix(set_name), read_json(folder / RUN_CONFIG)
    config = config_of_names(settings, str(folder / RUN_CONFIG))
    labels = Labels.GENERATIVE if config.prompt_template else Labels.TRAINING
    examples = select_examples(config, training=False, labels=labels).held_out[set_name]
    texts, scores = (read_json(folder / f"{prefix}_{part}.json") for part in ("predictions", "results"))
    rules = Rules.of(examples, bool(config.version_2_with_negative), config.language)
    answer_scores = [score_answer(example, texts[example.id], rules) for example in examples]
    if len(examples) != scores["total"] or not math.isclose(
        summarise(examples, answer_scores, rules)["f1"], scores["f1"]
    ):
        raise InputError("Its data no longer gives the scores that it saved.")
    counts = [SpanCounts.of(example, filter(None, [texts[example.id]]), rules.language) for example in examples]
    origin = Origin(str(folder), describe_set(config, set_name), settings)
    return ScoreSheet.of(origin, examples, answer_scores, counts, rules.language)


def _require_same_questions(*sides: tuple[Path, ScoreSheet]) -> None:
    """Refuses scores of different questions. It goes by content, as two files may number them differently."""
    counts = [Counter((each.context, each.question) for each in sheet.questions) for _, sheet in sides]
    for (folder, sheet), own, others in zip(sides, counts, reversed(counts), strict=True):
        if extra := own - others:
            example = next(each.id for each in sheet.questions if (each.context, each.question) in extra)
            described = " and ".join(f"{at} on {len(its.questions)} from {its.origin.data}" for at, its in sides)
            raise InputError(
                f"The two were scored on different questions: {described}. Only {folder} has {extra.total()} of them, "
                f"or these answers to them, such as {clipped(example)}. Evaluate both on one --validation_file."
            )
