"""Keeps two jobs off one run, one search or one trial, by a file lock with a heartbeat.

A process id means nothing in another container, `flock` needs a mount option on Lustre, and hosts' clocks differ. So
the holder keeps rewriting a file, and a newcomer watches whether it changes.
"""

import json
import logging
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from squad_job.errors import InputError, JobError
from squad_job.runtime import watchdog

log = logging.getLogger(__name__)

SECONDS_VARIABLE = "SQUAD_JOB_LEASE_SECONDS"
_HEARTBEATS = 20  # in one lease
_MAX_MISSED = 5  # Then the holder must check the file again, as a newcomer may have a shorter lease.


class Lease:
    def __init__(self, path: Path, advice: str | None) -> None:
        """If the lease is taken, `acquire` raises an error that ends with `advice`, or waits if that is None."""
        self._path, self._advice = path, advice
        self._seconds = float(os.environ.get(SECONDS_VARIABLE, 20))
        self.job = uuid.uuid4().hex  # The ranks of an elastic job share one, and inherit the lease without waiting.
        self._holder = {
            "token": uuid.uuid4().hex,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "space": _pid_space(),
        }
        self._released = threading.Event()
        self._released.set()
        self._last_beat = 0.0
        self._last_seen: tuple[bytes | None, float] | None = None
        self._was_replaced = self._has_waited = False

    def acquire(self) -> None:
        self._holder["job"], self._was_replaced = self.job, False
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            while (descriptor := self._create()) is None:
                self._wait_for_holder()
            self._beat(descriptor, 0)
        except OSError as error:
            raise JobError(f"Could not write {self._path}: {error.strerror}. Free some space there.") from error
        if self._released.is_set():
            self._released = threading.Event()
        arguments = [descriptor, self._released]
        threading.Thread(target=self._run_heartbeat, args=arguments, name="lease", daemon=True).start()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def require_held(self) -> None:
        """Raises if another job has taken the lease, as it may while this one is frozen for longer than a lease."""
        if self._read() is None and not self.is_in_doubt:  # The folder was cleared, and nobody else has had the run.
            self.acquire()
        elif not self.is_ours():
            raise JobError(f"Another job has taken this run over ({self._path}), so this one stops without saving.")

    @property
    def is_acquired(self) -> bool:
        return not self._released.is_set()

    @property
    def is_in_doubt(self) -> bool:
        """Tells, without touching the disk, whether the lease may have been lost."""
        return self.is_acquired and (self._has_missed_beats() or self._was_replaced)

    def is_abandoned(self) -> bool:
        """Tells, without waiting, whether the lock is gone, its process is dead, or calls saw no beat for a lease."""
        content, now = self._read(), time.monotonic()
        if self._last_seen is None or self._last_seen[0] != content:
            self._last_seen = content, now
        return content is None or _is_known_dead(_holder_in(content)) or now - self._last_seen[1] > self._seconds

    def is_ours(self) -> bool:
        return _holder_in(self._read()).get("token") == self._holder["token"]

    def release(self) -> None:
        self._released.set()
        self._last_beat = 0.0
        with suppress(OSError):
            if self.is_ours():
                self._path.unlink()

    def _create(self) -> int | None:
        try:
            return os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            return None

    def _wait_for_holder(self) -> None:
        """Deletes the lock file if its heartbeat has stopped. If another job is alive, raises, or returns to retry."""
        first = self._read()
        if not (_is_known_dead(_holder_in(first)) or _holder_in(first).get("job") == self.job):
            if not self._has_waited:
                log.info("The run is locked. Waiting up to %g s to see whether its job is alive", self._seconds)
            self._has_waited = True
            deadline = time.monotonic() + self._seconds
            while time.monotonic() < deadline and self._read() == first:
                time.sleep(self._seconds / _HEARTBEATS)
                watchdog.progress()
        latest = self._read()
        if latest == first:
            self._path.unlink(missing_ok=True)
        elif latest is not None and self._advice and _holder_in(latest).get("job") != self.job:
            holder = _holder_in(latest)
            raise InputError(
                f"Another job (process {holder.get('pid')} on {holder.get('host')}) is running this run, and holds "
                f"{self._path}. {self._advice}"
            )

    def _run_heartbeat(self, descriptor: int, released: threading.Event) -> None:
        beat = 0
        while not released.wait(self._seconds / _HEARTBEATS):
            beat += 1
            with suppress(OSError):
                self._beat(descriptor, beat)
        os.close(descriptor)

    def _beat(self, descriptor: int, beat: int) -> None:
        """Notes any takeover after a heartbeat, written in place: safe on a full disk and for a successor's file."""
        os.pwrite(descriptor, json.dumps(self._holder | {"beat": beat}).encode(), 0)
        os.fsync(descriptor)
        began, missed_beats, content = time.time(), self._has_missed_beats(), self._read()
        if _holder_in(content).get("token") != self._holder["token"] and (content or missed_beats):
            self._was_replaced = True
        self._last_beat = began

    def _has_missed_beats(self) -> bool:
        """Tells whether heartbeats were missed, by the wall clock, which also runs while the machine sleeps."""
        return 0 < self._last_beat < time.time() - self._seconds * _MAX_MISSED / _HEARTBEATS

    def _read(self) -> bytes | None:
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return None


def _holder_in(content: bytes | None) -> dict[str, Any]:
    try:
        return dict(json.loads(content or b"{}"))
    except (ValueError, TypeError):
        return {}


def _pid_space() -> str | None:
    """Identifies this kernel and PID namespace. Process ids can be compared only within one."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + str(Path("/proc/self/ns/pid").readlink())
    except OSError:
        return None


def _is_known_dead(holder: dict[str, Any]) -> bool:
    """Tells whether the holder was a local process that has ended, so that a restart here need not wait."""
    if holder.get("space") and holder["space"] == _pid_space():
        try:
            os.kill(holder["pid"], 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False
