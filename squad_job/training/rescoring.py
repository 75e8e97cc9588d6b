"""Keeps a run's record and card true when the evaluate command replaces the results in its output folder."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from squad_job.evaluation.results import Results, combined, warnings_of
from squad_job.files import fingerprint, read_json, write_text
from squad_job.places import RECORD
from squad_job.training.identity import content
from squad_job.training.model_card import CARD, with_new_scores
from squad_job.training.outputs import read_record, write_record

log = logging.getLogger(__name__)

_RESULTS_FILE = re.compile(r"eval(?:_(.+))?_results\.json")


def scored_otherwise(how: str | None) -> dict[str, Any]:
    """An entry that no run's own judging has, so that the run, if it is started again, scores its own model anew."""
    return {"scoring": content("model", f"by evaluate, with {how}", fingerprint(how))} if how else {}


def amend_run(folder: Path, by_set: Mapping[str, Results], judging: dict[str, Any]) -> None:
    """After the files are in place. A set that the run did not score leaves the run's own account as it is."""
    record = read_record(folder / RECORD)
    own_sets = {found[1] or "": found[0] for found in map(_RESULTS_FILE.fullmatch, record.get("files", ())) if found}
    replaced = [own_sets[name] for name in by_set if name in own_sets]
    if not replaced:
        return
    by_set = {name: results for name, results in by_set.items() if name in own_sets}
    scores = {name: read_json(folder / file) for name, file in own_sets.items() if (folder / file).is_file()}
    # The unnamed set gives the plain keys, and failing that the first one just scored.
    results = combined({name: scores[name] for name in ("", *by_set, *scores) if name in scores})
    # Only a set that allows "no answer" has odds.
    files = [name for name in record["files"] if (folder / name).exists() or not name.endswith("_null_odds.json")]
    amended = record | {
        "results": results,
        "judging": {name: value for name, value in record["judging"].items() if name != "scoring"} | judging,
        "score_warnings": record.get("score_warnings", {}) | warnings_of(by_set),
        "files": files,
    }
    if (card := folder / CARD).is_file():
        write_text(card, with_new_scores(card.read_text("utf-8", "replace"), amended))
    write_record(folder, amended)
    log.warning(
        "The run's own scores (F1 %.1f on %s) are replaced by these (F1 %.1f): in %s with the predictions and the "
        "report, in %s and in %s",
        *(record["results"]["f1"], record["judging"]["validation data"]["name"], results["f1"]),
        *(", ".join(replaced), CARD, RECORD),
    )
