"""Serves `sitecustomize.py`: runs the programs that launchers start in forks of the tests' preloaded process."""

import atexit
import json
import os
import runpy
import signal
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

FOLDER = Path(__file__).parent


def serve(start_fork):
    """Listens for new Pythons, and returns the variables that lead them here. `start_fork` starts a process."""
    folder = tempfile.TemporaryDirectory()
    server = socket.create_server(address := f"{folder.name}/socket", family=socket.AF_UNIX)
    atexit.register(folder.cleanup)

    def run(connection):
        with connection, suppress(OSError):
            fork = start_fork(_be_python, connection)
            connection.sendall(b"%d\n" % fork.pid)
            fork.join()
            connection.sendall(b"%d\n" % fork.exitcode)

    def accept():
        while True:
            threading.Thread(target=run, args=[server.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return {"SQUAD_JOB_TEST_FORKS": address, "PYTHONPATH": os.pathsep.join([str(FOLDER), str(FOLDER.parents[1])])}


def _be_python(connection):
    """Takes the caller's streams, variables and folder, and runs its program. It is killed if the caller is."""
    for number, descriptor in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    words, environment, folder = json.loads(connection.makefile().readline())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    threading.Thread(target=lambda: connection.recv(1) or os.kill(os.getpid(), signal.SIGKILL), daemon=True).start()
    try:
        if words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = words
            runpy.run_path(words[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing skips them, and Horovod shuts down in one.
