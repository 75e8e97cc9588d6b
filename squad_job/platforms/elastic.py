"""The image's way to an elastic job: horovodrun in the launcher's pod, and by ssh a rank in each worker's slot.

horovodrun puts its whole environment on each ssh command line, where secrets would show. So it is given next to none,
and a rank takes its variables from its own pod.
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


def horovodrun(words: list[str]) -> NoReturn:
    if "--" not in words:
        raise InputError("After `elastic`, give horovodrun's flags, then --, and then the job's flags.")
    flags, job = words[: words.index("--")], words[words.index("--") + 1 :]
    rank = [sys.executable, "-m", "squad_job.platforms", "rank", *job]
    kept = {name: value for name, value in os.environ.items() if name in launcher.SEARCH_PATHS}
    os.execve(sys.executable, [sys.executable, "-m", "horovod.runner.launch", *flags, *rank], kept)


def keep_variables() -> str:
    """In a worker's first process. Returns the assignment by which a rank finds them."""
    folder = tempfile.mkdtemp()  # which only this user can read
    Path(folder, "variables.json").write_text(json.dumps(launcher.forwarded_environment()))
    return f"{_FOLDER_VARIABLE}={folder}"


def be_a_rank(words: list[str]) -> NoReturn:
    variables = json.loads(Path(os.environ[_FOLDER_VARIABLE], "variables.json").read_text())
    os.execve(sys.executable, [sys.executable, "-m", "squad_job", *words], os.environ | variables)
