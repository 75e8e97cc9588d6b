"""Says in one sentence whether training helped, from the scores of the starting model and of the trained one."""

import logging
from collections.abc import Mapping
from typing import Any

from squad_job.errors import count_of
from squad_job.evaluation.score_sheet import (
    FEWEST_CONTEXTS,
    ScoreSheet,
    compare_sheets,
    direction_of,
    headline_of,
    on_model_labels,
)

log = logging.getLogger(__name__)

FAILED = "Training has failed"  # how a warning about the loss begins
_OPENINGS = {
    1: "Training made the model better",
    -1: "Training made the model worse",
    0: "There are too few questions to tell whether training helped",
}


def against_start(before: ScoreSheet, after: ScoreSheet) -> dict[str, Any]:
    """Compares the two as `compare` does, on the questions of `before`, which may be a sample of those of `after`."""
    comparison = compare_sheets(before, after.only({each.id for each in before.questions}))
    return comparison | {"verdict": _sentence(comparison, len(after.questions)) + on_model_labels(comparison)}


def log_by_set(verdicts: Mapping[str, str]) -> None:
    for name, verdict in verdicts.items():
        level = logging.WARNING if verdict.startswith(_OPENINGS[-1]) else logging.INFO
        log.log(level, "%s%s", f"{name}: " if name else "", verdict)


def _sentence(comparison: dict[str, Any], scored: int) -> str:
    fair = comparison.get("unseen", comparison)
    title, score = headline_of(fair)
    questions = f"{fair['questions']:,} of the " if fair["questions"] < scored else ""
    questions += count_of(scored, "question")
    questions += " (those that it was not trained on)" if "unseen" in comparison else ""
    figures = (
        f"on {questions}, {title} went from {score['a']:.1f} to {score['b']:.1f}, a change of "
        f"{score['difference']:+.1f} (95% interval {score['low']:+.1f} to {score['high']:+.1f})"
    )
    if comparison["all_seen"]:
        return f"No question can tell whether training helped, as the model was trained on them all: {figures}."
    if fair["contexts"] < FEWEST_CONTEXTS:
        figures += f", but that takes {FEWEST_CONTEXTS} contexts, and these have {fair['contexts']}"
    return f"{_OPENINGS[direction_of(comparison)]}: {figures}."
