"""Carries messages between the launcher and each host, as lines of JSON over a pipe, ssh or a socket."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any

from squad_job.errors import Failure


@dataclass(frozen=True)
class Plan:
    """What one host is to run."""

    words: list[str]  # the arguments after `python`
    folder: str
    environment: dict[str, str]
    grace_seconds: float
    ranks_by_host: list[int] = field(default_factory=list)
    host: int = 0
    address: str = ""  # at which the other hosts reach this one
    rendezvous: tuple[str, int] | None = None  # None for the first host, which starts the rendezvous server


@dataclass(frozen=True)
class Ending:
    """How one host's ranks ended. A code below 0 is a signal."""

    codes: list[int]
    stdout: str = ""
    failures: list[Failure] = field(default_factory=list)

    @classmethod
    def from_json(cls, message: dict[str, Any]) -> "Ending":
        return cls(message["codes"], message["stdout"], [Failure(**each) for each in message["failures"]])


class Link:
    def __init__(self, name: str, reader: IO[bytes], writer: IO[bytes]) -> None:
        self.name, self._reader, self._writer = name, reader, writer

    def send(self, message: dict[str, Any]) -> None:
        with suppress(OSError):  # The other side has gone, which `receive` then shows.
            self._writer.write(b"\n" + json.dumps(message).encode() + b"\n")
            self._writer.flush()

    def receive(self) -> dict[str, Any] | None:
        """Returns the next message, or None once the other side has gone. It skips other lines, such as a login's."""
        with suppress(OSError):
            for line in self._reader:
                with suppress(ValueError):
                    if isinstance(message := json.loads(line), dict):
                        return message
        return None
