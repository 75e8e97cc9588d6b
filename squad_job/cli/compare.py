"""`compare`: tests whether one run's scores beat another's by more than noise."""

import logging
from pathlib import Path
from typing import Any

from squad_job.config.flags import Parser

log = logging.getLogger(__name__)


def run(argv: list[str]) -> dict[str, Any]:
    description = "Print B's EM and F1 minus A's, with 95% intervals, and the settings in which the two differ."
    parser = Parser("squad-job compare", "%(prog)s A B [--set NAME]", description)
    parser.add("a", metavar="A", type=Path, help="An output folder of train or evaluate.")
    parser.add("b", metavar="B", type=Path, help="Another, scored on the same questions.")
    parser.add("--set", metavar="NAME", help="Which set to compare, of those that were given as NAME=FILE.")
    flags = parser.parse(argv)
    from squad_job.runs.compare_scores import compare_folders

    comparison = compare_folders(flags["a"].expanduser(), flags["b"].expanduser(), flags["set"])
    log.info("%s", comparison["verdict"])
    return comparison
