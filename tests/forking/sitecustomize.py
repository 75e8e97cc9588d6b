"""Hands a new Python's work to a fork of the tests' preloaded process, which saves it the import of TensorFlow.

It acts only under `harness.forking()`. This process stays, to pass signals on and to end as the fork does.
"""

import json
import os
import signal
import socket
import sys

_PROGRAMS = ("squad_job", "squad_job.cli.trial", "tests.elastic.rank", "horovodrun", "program.py")


def _hand_over(address, words):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"\n"], [0, 1, 2])
    connection.sendall(json.dumps([words, dict(os.environ), os.getcwd()]).encode() + b"\n")  # noqa: PTH109
    replies = connection.makefile()
    fork = int(replies.readline())
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: os.kill(fork, number))
    code = int(replies.readline() or 1)
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


if _address := os.environ.get("SQUAD_JOB_TEST_FORKS"):
    _words = sys.orig_argv[1:]
    _program = _words[1] if _words[:1] == ["-m"] else "".join(_words[:1]).rpartition("/")[2]
    if _program in _PROGRAMS:
        _hand_over(_address, _words)
