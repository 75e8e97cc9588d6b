"""Runs in the pods of the MPI Operator: a worker's sshd, and an elastic job's horovodrun and ranks.

horovodrun puts its whole environment on each ssh command line, where secrets would show. So it gets only the search
paths, and an elastic rank takes its variables from a file that its own pod has saved.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from squad_job.errors import InputError
from squad_job.platforms import host, launcher
from squad_job.runtime.signals import on_stop_signals

SSH_PORT = 2222  # which any user may listen on
_FOLDER_VARIABLE = "SQUAD_JOB_POD_FOLDER"


def run_worker() -> int:
    """Runs the sshd through which the launcher starts this pod's ranks."""
    import psutil  # Horovod brings it.

    keys = Path(os.environ.get("SSH_KEYS", Path.home() / ".ssh"))
    if not (keys / "id_rsa").is_file():
        raise InputError(
            f"{keys} has no id_rsa. The image holds no key: mount the job's own there, as the operator does."
        )
    folder = tempfile.mkdtemp()  # which only this user can read
    Path(folder, "variables.json").write_text(json.dumps(launcher.forwarded_environment()))
    options = {
        "Port": SSH_PORT,
        "HostKey": keys / "id_rsa",
        "AuthorizedKeysFile": keys / "authorized_keys",
        "PasswordAuthentication": "no",
        "KbdInteractiveAuthentication": "no",
        "StrictModes": "no",  # A mounted secret is in a folder that all can write to.
        "PidFile": "none",
        "LogLevel": "ERROR",
        "SetEnv": f"{_FOLDER_VARIABLE}={folder}",
    }
    if os.geteuid() == 0:  # It drops its privileges into this folder.
        Path("/run/sshd").mkdir(exist_ok=True)
    program = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin") or "sshd"
    settings = [f'-o{key}="{value}"' for key, value in options.items()]
    server = subprocess.Popen([program, "-De", "-f", os.devnull, *settings])

    def stop(number: int, frame: object) -> None:
        """Stops the ranks and waits for them to save, since all of the pod's processes die with this one."""
        stopping = []
        for process in psutil.Process(server.pid).children(recursive=True):
            with suppress(psutil.Error):
                if tuple(process.cmdline()[1:3]) in (host.COMMAND, ("-m", "squad_job")):
                    process.terminate()
                    stopping.append(process)
        psutil.wait_procs(stopping, launcher.number_from_environment("GRACE_SECONDS", 110))
        server.terminate()
        os._exit(128 + number)

    on_stop_signals(stop)
    return server.wait()


def exec_horovodrun(argv: list[str]) -> NoReturn:
    if "--" not in argv:
        raise InputError("After `elastic`, give horovodrun's flags, then --, and then the job's flags.")
    flags, job = argv[: argv.index("--")], argv[argv.index("--") + 1 :]
    rank = [sys.executable, "-m", "squad_job.platforms", "rank", *job]
    kept = {name: value for name, value in os.environ.items() if name in launcher.SEARCH_PATHS}
    os.execve(sys.executable, [sys.executable, "-m", "horovod.runner.launch", *flags, *rank], kept)


def exec_rank(argv: list[str]) -> NoReturn:
    variables = json.loads(Path(os.environ[_FOLDER_VARIABLE], "variables.json").read_text())
    os.execve(sys.executable, [sys.executable, "-m", "squad_job", *argv], os.environ | variables)
