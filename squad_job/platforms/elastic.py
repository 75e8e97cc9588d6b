"""Runs an elastic job in the image: horovodrun in the launcher's pod, which starts each worker's ranks by ssh.

horovodrun puts its whole environment on each ssh command line, where secrets would show. So it gets only the search
paths, and a rank takes its variables from its own pod.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from squad_job.errors import InputError
from squad_job.platforms import launcher

_FOLDER_VARIABLE = "SQUAD_JOB_POD_FOLDER"


def horovodrun(argv: list[str]) -> NoReturn:
    if "--" not in argv:
        raise InputError("After `elastic`, give horovodrun's flags, then --, and then the job's flags.")
    flags, job = argv[: argv.index("--")], argv[argv.index("--") + 1 :]
    rank = [sys.executable, "-m", "squad_job.platforms", "rank", *job]
    kept = {name: value for name, value in os.environ.items() if name in launcher.SEARCH_PATHS}
    os.execve(sys.executable, [sys.executable, "-m", "horovod.runner.launch", *flags, *rank], kept)


def save_environment() -> str:
    """Saves a worker pod's variables for its ranks, and returns the NAME=VALUE by which a rank finds them."""
    folder = tempfile.mkdtemp()  # which only this user can read
    Path(folder, "variables.json").write_text(json.dumps(launcher.forwarded_environment()))
    return f"{_FOLDER_VARIABLE}={folder}"


def exec_rank(argv: list[str]) -> NoReturn:
    variables = json.loads(Path(os.environ[_FOLDER_VARIABLE], "variables.json").read_text())
    os.execve(sys.executable, [sys.executable, "-m", "squad_job", *argv], os.environ | variables)
