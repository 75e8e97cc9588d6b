"""Runs the command that the arguments name."""

import difflib
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from squad_job.cli import commands, doctor
from squad_job.cli.program import run_as_program
from squad_job.errors import InputError

_COMMANDS: dict[str, Callable[[list[str]], Any]] = {
    "train": commands.train,
    "evaluate": commands.evaluate,
    "compare": commands.compare,
    "predict": commands.predict,
    "draft": commands.draft,
    "serve": commands.serve,
    "export": commands.export,
    "inspect": commands.inspect,
    "score": commands.score,
    "search": commands.search,
    "prepare": commands.prepare,
    "submit": commands.submit,
    "doctor": doctor.run,
}


def main() -> NoReturn:
    run_as_program(lambda: dispatch(sys.argv[1:]))


def dispatch(argv: list[str]) -> Any:
    """Runs a command, by default `train`, and returns what it would print as JSON."""
    command, *rest = ["train", *argv] if not argv or argv[0].startswith("-") else argv
    if command not in _COMMANDS:
        nearest = difflib.get_close_matches(command, _COMMANDS, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"The commands are {', '.join(_COMMANDS)}."
        raise InputError(f"Unknown command {command!r}. {hint}")
    return _COMMANDS[command](rest)
