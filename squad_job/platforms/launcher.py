"""Starts one rank for each GPU on all hosts, and exits with rank 0's outcome.

horovodrun and mpirun kill their ranks seconds after a signal, too soon to save. They also turn every exit code into 1,
and put the environment, secrets included, on remote command lines.
"""

import os
import queue
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from squad_job.errors import Failure, InputError, JobError
from squad_job.platforms import host
from squad_job.platforms.link import Ending, Link, Plan
from squad_job.runtime.plugins import plugin_names
from squad_job.runtime.signals import STOP_SIGNALS, on_stop_signals

# Each tracker's variables start with its name, as COMET_API_KEY does for comet_ml.
TRACKER_PREFIXES = [name.split("_")[0].upper() for name in plugin_names("tracking/services")]
_PREFIXES = "|".join(["NCCL", "FI", "HF", "HOROVOD", "TF", "XLA", "AWS", "SQUAD_JOB", *TRACKER_PREFIXES])
SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
_FORWARDED = re.compile(rf"({_PREFIXES})_\w+")


@dataclass(frozen=True)
class Host:
    link: Link
    gpus: int
    address: str
    ranks: int | None = None  # None is one for each GPU
    launcher_address: str | None = None  # as this host sees it


@dataclass(frozen=True)
class Outcome:
    code: int
    reason: str = ""  # of a failure


def number_from_environment(name: str, default: int | None) -> Any:
    text = os.environ.get(name)
    if text and not re.fullmatch(r"[1-9][0-9]*", text):
        raise InputError(f"{name} is {text!r}, but it must be a whole number above 0.")
    return int(text) if text else default


def forwarded_environment() -> dict[str, str]:
    named = (*SEARCH_PATHS, *os.environ.get("FORWARD", "").split())
    return {name: value for name, value in os.environ.items() if _FORWARDED.fullmatch(name) or name in named}


def this_host(ranks: int | None, address: str = "127.0.0.1") -> Host:
    found = _start_agent("this host", [sys.executable, *host.COMMAND, address], ranks)
    if found is None:
        raise JobError("Could not start this host's ranks.")
    return found


def hosts_by_ssh(listing: str, ranks: int | None) -> list[Host]:
    deadline = time.monotonic() + number_from_environment("START_SECONDS", 120)
    hosts = [_host_by_ssh(name, own or ranks, deadline) for name, own in read_hosts(listing).items()]
    # The launcher's own host often has a loopback address. Replace it by the one at which the others see that host.
    external = next((each.launcher_address for each in hosts if not each.address.startswith("127.")), None)
    return [replace(each, address=external) if external and each.address.startswith("127.") else each for each in hosts]


def _host_by_ssh(name: str, ranks: int | None, deadline: float) -> Host:
    """Starts a host's agent by ssh. It retries, as a cluster's hosts come up and get their names at different times."""
    remote = shlex.join([sys.executable, *host.COMMAND])
    ssh = [*shlex.split(os.environ.get("SSH", "ssh")), "-4", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=20"]
    while (found := _start_agent(name, [*ssh, "-o", "ServerAliveInterval=30", "--", name, remote], ranks)) is None:
        if time.monotonic() > deadline:
            raise JobError(
                f"Could not start ranks on {name}. Check that ssh logs in there with no password, and that it has "
                f"{sys.executable} with this package. START_SECONDS sets how long to try."
            )
        time.sleep(3)
    return found


def _start_agent(name: str, command: list[str], ranks: int | None) -> Host | None:
    """Starts `host.py` by this command, and returns the host that it describes, or None if it does not answer."""
    # In a session of its own, so that a terminal's Ctrl-C reaches the ranks through us, and does not end ssh.
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    assert process.stdin and process.stdout
    link = Link(name, process.stdout, process.stdin)
    greeting = link.receive()
    return Host(link, greeting["gpus"], greeting["address"], ranks, greeting["client"]) if greeting else None


def read_hosts(listing: str) -> dict[str, int | None]:
    """Parses `a:8,b:8`, or the lines of an MPI hostfile, into each host's number of ranks, which is optional."""
    hosts: dict[str, int | None] = {}
    for entry in filter(None, map(str.strip, re.split(r"[,\n]", re.sub(r"#.*", "", listing)))):
        if not (match := re.fullmatch(r"(\w[\w.@-]*)(?:(?::|\s+slots=)([1-9][0-9]*))?", entry)) or match[1] in hosts:
            raise InputError(
                f"Cannot read the host {entry!r}. Give each host once: NAME, NAME:RANKS or NAME slots=RANKS."
            )
        hosts[match[1]] = int(match[2]) if match[2] else None
    if not hosts:
        raise InputError("The list of hosts is empty. Name at least one.")
    return hosts


def launch(hosts: Sequence[Host], argv: list[str], *, folder: Path, environment: dict[str, str]) -> Outcome:
    """Runs `python ARGV` as every rank, and prints their stdout."""
    for each in hosts:
        if 0 < each.gpus < (each.ranks or 0):
            raise InputError(
                f"{each.link.name} has {each.gpus} GPUs for {each.ranks} ranks. Start one rank for each GPU."
            )
    counts = [each.ranks or each.gpus or 1 for each in hosts]
    plan = Plan(argv, str(folder), environment, number_from_environment("GRACE_SECONDS", 110), counts)
    events: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
    on_stop_signals(lambda number, _: events.put((-1, number)))

    for number, each in enumerate(hosts):
        each.link.send(asdict(replace(plan, host=number, address=each.address)))
        reply = each.link.receive()
        if not reply or "rendezvous" not in reply:
            failed = _ending(each, reply)
            _signal_all(hosts[:number], signal.SIGKILL)
            return Outcome(failed.codes[0], failed.failures[0].message)
        plan = replace(plan, rendezvous=reply["rendezvous"])
        threading.Thread(target=lambda n=number, h=each: events.put((n, h.link.receive())), daemon=True).start()
    return _outcome(_wait(hosts, events))


def _wait(hosts: Sequence[Host], events: queue.SimpleQueue) -> list[Ending]:
    """Collects how each host's ranks ended. An event is (host number, message), or (-1, a signal to pass on)."""
    endings: dict[int, Ending] = {}
    deadline = float("inf")
    while len(endings) < len(hosts):
        with suppress(queue.Empty):
            number, message = events.get(timeout=1)
            if number < 0:
                _signal_all(hosts, message)
                continue
            endings[number] = _ending(hosts[number], message)
            if any(endings[number].codes):
                deadline = min(deadline, time.monotonic() + host.LINGER_SECONDS)
        if time.monotonic() > deadline:
            _signal_all(hosts, signal.SIGKILL)
        if time.monotonic() > deadline + host.LINGER_SECONDS:  # A host that has vanished says nothing.
            break
    return [endings.get(number) or _ending(each, None) for number, each in enumerate(hosts)]


def _signal_all(hosts: Sequence[Host], number: int) -> None:
    for each in hosts:
        each.link.send({"signal": number})


def _ending(source: Host, message: dict[str, Any] | None) -> Ending:
    if message:
        return Ending.from_json(message)
    lost = f"The connection to {source.link.name} was lost. Run the same command again to resume."
    print(f"error: {lost}", file=sys.stderr, flush=True)
    return Ending([1], failures=[Failure(lost)])


def _outcome(endings: list[Ending]) -> Outcome:
    """Prints the ranks' stdout, and picks the job's exit code and the likeliest first cause of any failure."""
    sys.stdout.buffer.write("".join(ending.stdout for ending in endings).encode())
    sys.stdout.flush()
    codes = [code for ending in endings for code in ending.codes]
    # A rank that is still starting has nothing to save, and dies of the signal itself.
    stops = [128 - code for code in codes if -code in STOP_SIGNALS]
    if stops or codes[0] - 128 in STOP_SIGNALS or not any(codes):
        return Outcome([*stops, codes[0]][0])
    failures = [failure for ending in endings for failure in ending.failures]
    causes = [failure.message for failure in failures if not failure.follows_another]
    if min(codes) >= 0:  # No rank was killed, so the ranks that lost their peers may hold the real cause.
        causes += [failure.message for failure in failures]
    if not causes:
        rank = min(range(len(codes)), key=lambda rank: (codes[rank] == 0, codes[rank]))
        how = f"signal {-codes[rank]}" if codes[rank] < 0 else f"code {codes[rank]}"
        why = " Memory ran out, or it did not stop in time (GRACE_SECONDS)." if codes[rank] == -signal.SIGKILL else ""
        causes = [f"Rank {rank} ended with {how}.{why} Run the same command again."]
        if min(codes) < 0:
            print(f"error: {causes[0]}", file=sys.stderr, flush=True)
    return Outcome(2 if codes[0] == 2 else 1, causes[0])
