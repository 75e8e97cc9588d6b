"""Compares the scores in two output folders."""

import shlex
from collections import Counter
from dataclasses import fields
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.config.groups import TRAINING_SETTINGS, WindowSettings
from squad_job.config.paths import FOLDER_SETTINGS
from squad_job.config.roles import family_in, saved_settings
from squad_job.errors import InputError, clipped
from squad_job.evaluation.results import RESULTS_FILE, file_prefix
from squad_job.evaluation.score_sheet import ScoreSheet, changed_questions, compare_sheets
from squad_job.runs import migrate
from squad_job.runtime.files import fingerprint, list_folder

_WINDOW_SETTINGS = {declared.name for declared in fields(WindowSettings)}


def compare_folders(a: Path, b: Path, set_name: str | None) -> dict[str, Any]:
    """Compares the per-question scores of one set in each folder, and lists the settings that differ."""
    set_a, set_b = _sets_of(a, b, set_name)
    first = migrate.upgraded_score_sheet(_sheet_in(a, set_a), a)
    second = migrate.upgraded_score_sheet(_sheet_in(b, set_b), b)
    _require_same_questions((a, first), (b, second))
    if first.language != second.language:
        raise InputError(
            f"{a} was scored by the rules of --language {first.language}, and {b} by those of {second.language}. "
            "Evaluate both with one of them."
        )
    ours, theirs = (saved_settings(Config()) | sheet.origin.settings for sheet in (first, second))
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
    return comparison | {"settings": settings} | changed_questions(first, second)


def _answer_settings(ours: dict[str, Any], theirs: dict[str, Any]) -> set[str]:
    """Names the settings that both tasks have, and that change a model's scores without changing the model."""
    tasks = {family_in(ours), family_in(theirs)}
    of_both = {"", *tasks} if len(tasks) == 1 else {""}
    scoring = {f.name for f in fields(Config) if f.metadata["role"] == "judging" and f.metadata["task"] in of_both}
    return scoring - TRAINING_SETTINGS | {"min_confidence"} | (_WINDOW_SETTINGS if tasks == {"extractive"} else set())


def _sets_of(a: Path, b: Path, asked: str | None) -> list[str]:
    """Chooses the evaluation set to compare in each folder. The unnamed one has an empty name."""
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
        return migrate.rebuilt_score_sheet(folder, set_name)
    except (InputError, AttributeError, KeyError, TypeError) as error:
        reason = error if isinstance(error, InputError) else "Its data or its predictions have changed since."
        raise InputError(
            f"{folder} has no {path.name}, and its predictions cannot be scored again. {reason} Score the model once "
            f"more, with: squad-job evaluate --output_dir {shlex.quote(str(folder))} --model … --validation_file …"
        ) from None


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
