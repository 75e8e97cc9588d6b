"""Runs one host's ranks for the launcher: starts them, passes signals on, and reports how they ended."""

import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from squad_job.errors import FAILURE_FILE_VARIABLE, Failure, JobError
from squad_job.platforms.link import Ending, Link, Plan
from squad_job.platforms.rendezvous import rank_environments, rendezvous_server
from squad_job.runtime.gpus import count_gpus
from squad_job.runtime.signals import on_stop_signals

COMMAND = ("-m", "squad_job.platforms.host")
# Ranks normally exit together. One that outlives a failed rank by this long is stuck waiting for it, and is killed.
LINGER_SECONDS = 20


def serve(link: Link, address: str, interface: str | None = None, client: str | None = None) -> dict[str, Any] | None:
    """Runs this host's ranks, which others reach at `address`, and returns the launcher's final message, if any."""
    link.send({"gpus": count_gpus(), "address": address, "client": client})
    if (message := link.receive()) is None or "words" not in message:
        return message
    plan = Plan(**message)
    final_message: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
    try:
        with ExitStack() as cleanup:
            environments: list[dict[str, str]] = [{}]
            rendezvous = plan.rendezvous
            if sum(plan.ranks_by_host) > 1:
                rendezvous = rendezvous or (plan.address, cleanup.enter_context(rendezvous_server(plan.ranks_by_host)))
                interface = interface or _interface_with(plan.address)
                environments = rank_environments(plan.ranks_by_host, plan.host, rendezvous, interface)
            ranks = _Ranks(plan, environments, Path(cleanup.enter_context(tempfile.TemporaryDirectory())))
            link.send({"rendezvous": rendezvous})
            _start_thread(ranks.forward_signals, link, final_message)
            ending = ranks.wait()
    except (JobError, OSError) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        link.send(asdict(Ending([getattr(error, "exit_code", 1)], failures=[Failure(str(error))])))
        return link.receive()
    link.send(asdict(ending))
    on_stop_signals(lambda number, _: os._exit(128 + number if any(ending.codes) else 0))
    return final_message.get()


class _Ranks:
    def __init__(self, plan: Plan, environments: list[dict[str, str]], scratch: Path) -> None:
        self._grace_seconds = plan.grace_seconds
        self._deadline = float("inf")
        self._stdout = tempfile.TemporaryFile()  # noqa: SIM115
        self._processes: list[subprocess.Popen] = []
        self._failure_files = [scratch / f"{rank}.json" for rank in range(len(environments))]
        on_stop_signals(lambda number, _: self._stop(number))
        for environment, failure_file in zip(environments, self._failure_files, strict=True):
            horovod_variables = {name: value for name, value in environment.items() if name.startswith("HOROVOD_")}
            self._processes.append(
                subprocess.Popen(
                    [sys.executable, *plan.words],
                    cwd=plan.folder,
                    env=environment
                    | os.environ
                    | plan.environment
                    | horovod_variables
                    | {FAILURE_FILE_VARIABLE: str(failure_file)},
                    stdin=subprocess.DEVNULL,
                    stdout=self._stdout,
                    stderr=None if sys.stderr.isatty() else subprocess.PIPE,  # A terminal keeps its progress bar.
                )
            )

    def wait(self) -> Ending:
        """Waits for all the ranks to exit. Kills those that outlast a failed rank, or a stop signal's grace period."""
        copiers = [_start_thread(_copy_to_stderr, process.stderr) for process in self._processes if process.stderr]
        while None in (codes := [process.poll() for process in self._processes]):
            if any(codes):
                self._deadline = min(self._deadline, time.monotonic() + LINGER_SECONDS)
            if time.monotonic() > self._deadline:
                self._send(signal.SIGKILL)
            time.sleep(0.1)
        for copier in copiers:
            copier.join(2)
        self._stdout.seek(0)
        return Ending(
            [process.returncode for process in self._processes],
            self._stdout.read().decode(errors="replace"),
            list(filter(None, map(Failure.read, self._failure_files))),
        )

    def forward_signals(self, link: Link, final_message: queue.SimpleQueue) -> None:
        while (message := link.receive()) and "signal" in message:
            self._stop(message["signal"])
        self._stop(signal.SIGTERM)  # With the launcher gone, the ranks save and exit.
        final_message.put(message)

    def _stop(self, number: int) -> None:
        self._deadline = min(self._deadline, time.monotonic() + self._grace_seconds)
        self._send(number)

    def _send(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)


def _start_thread(work: Any, *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _copy_to_stderr(stream: IO[bytes]) -> None:
    """Relays a rank's stderr. Writing to ssh directly would fail once that has gone, just when the rank must save."""
    while chunk := os.read(stream.fileno(), 1 << 16):
        with suppress(OSError):
            sys.stderr.buffer.write(chunk)
            sys.stderr.flush()


def _interface_with(address: str) -> str:
    import psutil  # Horovod brings it.

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    raise JobError(f"No network interface of this host has the address {address}.")


if __name__ == "__main__":
    launcher = Link("launcher", sys.stdin.buffer, sys.stdout.buffer)
    if sys.argv[1:]:
        serve(launcher, sys.argv[1])
    else:
        ssh_client, _, ssh_server, _ = os.environ["SSH_CONNECTION"].split()
        serve(launcher, ssh_server, client=ssh_client)
