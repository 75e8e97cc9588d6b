"""The command line: flags in, results on stdout, an exit code out. Each command's file has a `run(words)`.

They import TensorFlow only once their flags have been checked, so --help and a typo take no time.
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


def dispatch(words: list[str]) -> Any:
    command, *rest = ["train", *words] if not words or words[0].startswith("-") else words
    if command not in _COMMANDS:
        nearest = difflib.get_close_matches(command, _COMMANDS, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"The commands are {', '.join(_COMMANDS)}."
        raise InputError(f"Unknown command {command!r}. {hint}")
    return importlib.import_module(f"{__name__}.{command}").run(rest)
