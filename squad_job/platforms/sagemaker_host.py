"""Runs on each of a SageMaker job's hosts.

SageMaker starts the image on all of them, so none needs ssh or a key: each starts its own ranks, once it has connected
to the first host.
"""

import json
import os
import shutil
import socket
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from squad_job.config.flags import Parser
from squad_job.config.given import make_config, require_training
from squad_job.config.paths import sagemaker_root
from squad_job.errors import InputError, JobError
from squad_job.platforms import host, launcher
from squad_job.platforms.launcher import Host, Outcome
from squad_job.platforms.link import Link
from squad_job.platforms.submission import check_job, flags_from
from squad_job.runtime.files import list_folder, read_json, require_writable, write_text
from squad_job.runtime.secrets import is_secret

ROOT = sagemaker_root()
MEETING_PORT = 29471
_CONFIG = ROOT / "input" / "config"
_REASON_CHARACTERS = 1024
_NETWORK_ADVICE = "The job's security group must allow all traffic between its own members."


def is_here() -> bool:
    return (_CONFIG / "resourceconfig.json").is_file()


def train() -> int:
    failure = ROOT / "output" / "failure"
    failure.unlink(missing_ok=True)
    workers: list[Host] = []
    try:
        resources = read_json(_CONFIG / "resourceconfig.json")
        # algo-10 comes after algo-9.
        names = sorted(resources["hosts"], key=lambda name: (len(name), name))
        deadline = time.monotonic() + launcher.number_from_environment("START_SECONDS", 1200)
        channel = _data_channel()
        os.chdir(channel)
        _download_to_the_volume()
        argv = _job_args(channel)  # On every host, so that a bad one ends them all at once.
        interface = resources.get("network_interface_name")
        if resources["current_host"] == names[0]:
            ranks = launcher.number_from_environment("RANKS", None)
            workers, address = _accept_workers(names[1:], ranks, deadline)
            outcome = _launch_as_leader([launcher.this_host(ranks, address), *workers], argv, interface)
        else:
            outcome = _serve_the_leader(resources["current_host"], names[0], interface, deadline)
    except JobError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        outcome = Outcome(error.exit_code, str(error))
    for worker in workers:
        worker.link.send(asdict(outcome))
    if outcome.reason:
        write_text(failure, _shortened(outcome.reason))
    for results in (ROOT / "model").glob("*_results.json"):  # So that the scores can be read without the model.
        (ROOT / "output" / "data").mkdir(parents=True, exist_ok=True)
        shutil.copy(results, ROOT / "output" / "data")
    return outcome.code


def hyperparameter_args(hyperparameters: dict[str, Any]) -> list[str]:
    """Turns JSON-encoded hyperparameters into flags. Numbers stay text, so a run named 1e3 keeps its name."""
    settings = {}
    for name, value in hyperparameters.items():
        with suppress(ValueError, TypeError):
            if isinstance(decoded := json.loads(value), str | list | None):
                value = decoded
        if value not in ("", None) and not name.startswith(("sagemaker_", "_tuning_")) and name != "model_dir":
            settings[name] = value
    return flags_from(settings)


def _data_channel() -> Path:
    channels = {path.name: path for path in list_folder(ROOT / "input" / "data") if path.is_dir()}
    return channels.get("training") or channels.get("train") or next(iter(channels.values()), None) or _scratch()


def _scratch() -> Path:
    folder = Path(tempfile.gettempdir()) / "squad_job"
    folder.mkdir(exist_ok=True)
    return folder


def _download_to_the_volume() -> None:
    """Moves the Hub's caches to /tmp, which is on the job's volume. The home folder is on a small system disk."""
    if not os.environ.get("HF_HOME"):  # HF_HOME itself stays unset: moving it would hide a token that the image holds.
        os.environ.setdefault("HF_HUB_CACHE", str(_scratch() / "huggingface" / "hub"))
        os.environ.setdefault("HF_XET_CACHE", str(_scratch() / "huggingface" / "xet"))


def _job_args(channel: Path) -> list[str]:
    path = _CONFIG / "hyperparameters.json"
    argv = hyperparameter_args(read_json(path) if path.exists() else {})
    parser = Parser("squad-job")
    parser.add_settings()
    try:
        require_training(flags := parser.parse(argv))
        config = make_config(flags)
        check_job(config)
    except InputError as error:
        raise InputError(f"Bad hyperparameter: {error}") from None
    places = {
        "fsx_prefix": channel,
        "output_dir": ROOT / "model",
        "checkpoint_dir": ROOT / "checkpoints",
        "logging_dir": ROOT / "output" / "tensorboard",
    }
    try:
        require_writable(Path(config.fsx_prefix or channel) / "cache", "")
    except InputError:  # What `prepare` put there is still read.
        places["cache_dir"] = _scratch() / "cache"
    unset = {name: place for name, place in places.items() if getattr(config, name) is None}
    return ["-m", "squad_job", *argv, *flags_from(unset | {"disable_tqdm": True})]


def _launch_as_leader(hosts: list[Host], argv: list[str], interface: str | None) -> Outcome:
    if interface:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    # The links are not encrypted. SageMaker gives every host the job's environment, secrets included, itself.
    environment = {name: value for name, value in launcher.forwarded_environment().items() if not is_secret(name)}
    return launcher.launch(hosts, argv, folder=Path.cwd(), environment=environment)


def _accept_workers(names: list[str], ranks: int | None, deadline: float) -> tuple[list[Host], str]:
    """Waits for the other hosts to connect. Returns them, and the address at which they reached this host."""
    met: dict[str, Host] = {}
    address = "127.0.0.1"
    if not names:
        return [], address
    with socket.create_server(("", MEETING_PORT), backlog=len(names)) as server:
        server.settimeout(1)
        while missing := [name for name in names if name not in met]:
            if time.monotonic() > deadline:
                raise JobError(f"{', '.join(missing)} did not reach this host. {_NETWORK_ADVICE}")
            with suppress(TimeoutError):
                connection, _ = server.accept()
                connection.settimeout(30)
                link = _link_over(connection, "a host")
                name = (link.receive() or {}).get("name")
                if name in missing and (greeting := link.receive()):
                    connection.settimeout(None)
                    link.name, address = name, connection.getsockname()[0]
                    met[name] = Host(link, greeting["gpus"], greeting["address"], ranks)
    return [met[name] for name in names], address


def _serve_the_leader(name: str, leader: str, interface: str | None, deadline: float) -> Outcome:
    while True:
        try:
            connection = socket.create_connection((socket.gethostbyname(leader), MEETING_PORT), timeout=10)
            break
        except OSError as error:  # The leader's name may not resolve at first.
            if time.monotonic() > deadline:
                raise JobError(f"Cannot reach {leader} ({error}). {_NETWORK_ADVICE}") from None
            time.sleep(1)
    connection.settimeout(None)
    link = _link_over(connection, leader)
    link.send({"name": name})
    final_message = host.serve(link, connection.getsockname()[0], interface)
    return Outcome(**final_message) if final_message else Outcome(1, f"The first host, {leader}, has gone.")


def _link_over(connection: socket.socket, name: str) -> Link:
    """Wraps a connection with TCP keepalive, which notices within a minute that a reclaimed host has gone."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 20), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 4)):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return Link(name, connection.makefile("rb"), connection.makefile("wb"))


def _shortened(reason: str) -> str:
    """Cuts the middle out of a long reason. SageMaker shows only the start, but a traceback ends with its cause."""
    half = _REASON_CHARACTERS // 2 - 3
    return reason if len(reason) <= _REASON_CHARACTERS else f"{reason[:half]}\n...\n{reason[-half:]}"
