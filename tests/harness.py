"""Runs the job as real processes.

`Job.start` forks real Horovod ranks from a process that has already imported TensorFlow, which saves seconds a test
and shows each rank's own exit code. `horovodrun` and `python` start them as a user does.
"""

import atexit
import json
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
from safetensors.numpy import load_file

from squad_job.platforms.rendezvous import rank_environments, rendezvous_server
from tests import forking as forks
from tests import tiny

ROOT = Path(__file__).parent.parent
COMPILED = ROOT / "build" / "tests"  # XLA's programs, which are safe to delete
TIMEOUT = 600

_forking = multiprocessing.get_context("forkserver")
_forking.set_forkserver_preload(["tests.preload"])
_started = []


def keep_track_of(process):
    _started.append(process)
    return process


def _start_fork(target, *arguments):
    process = _forking.Process(target=target, args=arguments)
    process.start()
    return keep_track_of(process)


@cache
def forking():
    """Returns variables under which horovodrun, and the ranks and trials that any launcher starts, are forks too.

    Each saves the seconds that TensorFlow's import takes. A test of what happens before that must do without.
    """
    sys.path.append(str(forks.FOLDER))  # Forks get this path, and a search gives it to its trials.
    return forks.serve(_start_fork)


def kill_leftovers():
    while _started:
        _started.pop().kill()


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_until(condition, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def without_timings(tags):
    return {tag: value for tag, value in tags.items() if "second" not in tag}


def assert_same_tensors(path, other):
    ours, theirs = ({name: value.tobytes() for name, value in load_file(each).items()} for each in (path, other))
    assert ours == theirs


@dataclass
class Outcome:
    codes: list[int]
    stdout: str
    stderrs: list[str]

    @property
    def stderr(self):
        return "".join(self.stderrs)

    def succeeded(self):
        assert set(self.codes) == {0}, self.stderr
        return self

    @property
    def json(self):
        return json.loads(self.succeeded().stdout)

    def refused(self, *phrases, code=2):
        """Every rank exits with `code`, and there is one message, which has all the phrases."""
        assert set(self.codes) == {code}, self.stderr
        assert self.stderr.count("error: ") == 1, self.stderr
        assert "Traceback" not in self.stderr
        message = self.stderr.split("error: ")[1]
        assert all(str(phrase) in message for phrase in phrases), message
        return message


def _use_one_thread():
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)


def _be_a_rank(words, environment, folder, log, prepare):
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(log.with_suffix(suffix), os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.update(environment)
    os.chdir(folder)
    sys.argv = ["squad-job", *words]
    from squad_job import cli

    for step in prepare:
        step()
    try:
        cli.main()
    finally:
        atexit._run_exitfuncs()  # multiprocessing skips them, and Horovod shuts down in one.


class Ranks:
    def __init__(self, words, *, ranks, folders, logs, environment, prepare):
        self._cleanup = ExitStack()
        environments = [{}]
        if ranks > 1:
            # With a folder each, the ranks stand for hosts with no shared disk.
            hosts = [1] * ranks if len(folders) > 1 else [ranks]
            meeting = ("127.0.0.1", self._cleanup.enter_context(rendezvous_server(hosts)))
            environments = [e for host in range(len(hosts)) for e in rank_environments(hosts, host, meeting, "lo")]
        self._logs = [logs / f"{time.time_ns()}-{rank}" for rank in range(ranks)]
        self.processes = []
        for rank, log in enumerate(self._logs):
            for suffix in (".out", ".err"):
                log.with_suffix(suffix).touch()
            arguments = (words, environments[rank] | environment, folders[rank % len(folders)], log, prepare)
            self.processes.append(_start_fork(_be_a_rank, *arguments))

    def _read(self, suffix):
        return [log.with_suffix(suffix).read_text() for log in self._logs]

    def wait_for(self, phrase):
        wait_until(lambda: phrase in self._read(".err")[0] or not self.processes[0].is_alive())
        assert phrase in self._read(".err")[0], self._read(".err")

    def wait_until_frozen(self):
        """Returns the ranks' processes, for the test to resume."""
        processes = [psutil.Process(each.pid) for each in self.processes]
        wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in processes))
        return processes

    def wait(self):
        wait_until(lambda: not any(process.is_alive() for process in self.processes))
        self._cleanup.close()
        return Outcome([p.exitcode for p in self.processes], "".join(self._read(".out")), self._read(".err"))


class Job:
    """A small run named `run`, under its own prefix. A flag given as None is left out.

    Half of a tiny run's time goes on what only speeds a large one up: XLA, and a second thread with its own half of
    each batch. So a job does without both, unless it is `tuned` or names its `batching`.
    """

    runner = ()  # what comes before a launcher's command

    def __init__(self, prefix, *, tuned=False, **flags):
        self.prefix, self._tuned, self.environment = prefix, tuned, {}
        self.flags = {
            "train_file": tiny.TRAIN,
            "validation_file": tiny.DEV,
            "fsx_prefix": prefix,
            "run_name": "run",
            "max_seq_length": 96,
            "doc_stride": 32,
            "total_steps": 8,
            "learning_rate": 1e-3,
            "logging_steps": 1,
            "precision": "fp32",
            "disable_tqdm": True,
        } | flags
        self.stderr_folder = prefix / "stderr"
        self.output = prefix / "models" / "bert-squad" / "run"
        self.checkpoints = prefix / "checkpoints" / "bert-squad"
        self.logs = prefix / "logs" / "bert-squad" / "run"

    def with_berts_folders(self):
        """For another type of model, whose folders would be named after it."""
        self.flags |= {"output_dir": self.output, "checkpoint_dir": self.checkpoints, "logging_dir": self.logs}
        return self

    def words(self, **flags):
        flags = self.flags | flags
        plain = {"skip_xla": True} if "total_steps" in self.flags and not (self._tuned or "batching" in flags) else {}
        given = {name: value for name, value in (plain | flags).items() if value is not None}
        listed = {name: value if isinstance(value, list) else [value] for name, value in given.items()}
        return [str(word) for name, values in listed.items() for word in (f"--{name}", *values)]

    def start(self, command="train", *, ranks=1, folders=None, environment=None, prepare=(), **flags):
        self.stderr_folder.mkdir(exist_ok=True)
        return Ranks(
            [command, *self.words(**flags)],
            ranks=ranks,
            folders=folders or [self.prefix],
            logs=self.stderr_folder,
            environment=self.environment | (environment or {}),
            prepare=prepare if self._tuned else [_use_one_thread, *prepare],
        )

    def run(self, *arguments, **options):
        return self.start(*arguments, **options).wait()

    def metrics(self):
        return [json.loads(line) for line in (self.logs / "metrics.jsonl").read_text().splitlines()]

    def series(self, tag):
        return {line["step"]: line[tag] for line in self.metrics() if tag in line}

    def result(self, name):
        return json.loads((self.output / name).read_text())

    def checkpoint(self, step):
        return self.checkpoints / f"run-step{step}.ckpt"

    def saved_steps(self):
        return sorted(int(path.stem.removeprefix("run-step")) for path in self.checkpoints.glob("run-step*.ckpt"))


def python(*words, timeout=TIMEOUT, **options):
    done = subprocess.run(
        [sys.executable, *map(str, words)], capture_output=True, text=True, timeout=timeout, **options
    )
    return Outcome([done.returncode], done.stdout, [done.stderr])


def horovodrun(ranks, *words, controller="gloo", **options):
    launcher = Path(sys.executable).with_name("horovodrun")
    outcome = python(launcher, f"--{controller}", "-np", ranks, sys.executable, *words, **options)
    outcome.stdout = re.sub(r"\[(\d+,)?0\]<stdout>:", "", outcome.stdout)
    return outcome
