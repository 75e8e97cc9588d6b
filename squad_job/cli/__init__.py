"""Runs the command that the arguments name. Each command's file has a `run(argv)`.

Commands import TensorFlow only once their flags have been checked, so --help and a typo take no time.
"""

import difflib
import importlib
import sys
from typing import Any, NoReturn

from squad_job.cli.program import run_as_program
from squad_job.errors import InputError

_COMMANDS = (
    *("train", "evaluate", "compare", "predict", "serve", "export"),
    *("inspect", "score", "search", "prepare", "submit", "doctor"),
)


def main() -> NoReturn:
    run_as_program(lambda: dispatch(sys.argv[1:]))


def dispatch(argv: list[str]) -> Any:
    command, *rest = ["train", *argv] if not argv or argv[0].startswith("-") else argv
    if command not in _COMMANDS:
        nearest = difflib.get_close_matches(command, _COMMANDS, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"The commands are {', '.join(_COMMANDS)}."
        raise InputError(f"Unknown command {command!r}. {hint}")
    return importlib.import_module(f"{__name__}.{command}").run(rest)
