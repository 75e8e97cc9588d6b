"""Runs a worker pod of the MPI Operator: an sshd, through which the launcher starts this pod's ranks."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from squad_job.errors import InputError
from squad_job.platforms import elastic, host, launcher
from squad_job.runtime.signals import on_stop_signals

PORT = 2222  # which any user may listen on


def serve() -> int:
    import psutil  # Horovod brings it.

    keys = Path(os.environ.get("SSH_KEYS", Path.home() / ".ssh"))
    if not (keys / "id_rsa").is_file():
        raise InputError(
            f"{keys} has no id_rsa. The image holds no key: mount the job's own there, as the operator does."
        )
    options = {
        "Port": PORT,
        "HostKey": keys / "id_rsa",
        "AuthorizedKeysFile": keys / "authorized_keys",
        "PasswordAuthentication": "no",
        "KbdInteractiveAuthentication": "no",
        "StrictModes": "no",  # A mounted secret is in a folder that all can write to.
        "PidFile": "none",
        "LogLevel": "ERROR",
        "SetEnv": elastic.save_environment(),
    }
    if os.geteuid() == 0:  # It drops its privileges into this folder.
        Path("/run/sshd").mkdir(exist_ok=True)
    program = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin") or "sshd"
    server = subprocess.Popen(
        [program, "-De", "-f", os.devnull, *(f'-o{key}="{value}"' for key, value in options.items())]
    )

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
