"""`serve`: answers questions over HTTP until it is told to stop."""

import logging
import os
import shlex
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from squad_job.cli.program import require_one_process, started_to_answer
from squad_job.config.flags import Parser
from squad_job.config.groups import TRAINING_SETTINGS
from squad_job.config.roles import require_one_model
from squad_job.errors import InputError
from squad_job.runtime.plugins import import_extra

log = logging.getLogger(__name__)

_FLAGS_VARIABLE = "SQUAD_JOB_SERVE_FLAGS"  # A SageMaker endpoint's container gets an environment, but no arguments.


def run(argv: list[str]) -> None:
    description = (
        "Serve GET /ping, POST /invocations, and a page at /. It has no passwords and no TLS.\n"
        f"The variable {_FLAGS_VARIABLE} may hold further flags, which those given here override."
    )
    parser = Parser("squad-job serve", "%(prog)s --model MODEL [flags]", description)
    parser.add("--host", default="127.0.0.1", help="The address to listen on. (default: %(default)s)")
    parser.add(
        "--allowed_hosts",
        metavar="NAME",
        nargs="+",
        help="Names that a request's Host may have beside localhost, such as a proxy's. (default: any, unless --host "
        "is a loopback address)",
    )
    for flag, default, meaning in (
        ("port", 8080, "The port to listen on; 0 takes a free one."),
        ("max_body_bytes", 1_000_000, "A larger request is refused with 413."),
        ("max_tokens", 500_000, "A request that would have the model process more tokens is refused with 413."),
        ("max_queue", 64, "Requests that may wait for the model. A further one gets 503 at once."),
    ):
        parser.add(f"--{flag}", metavar="N", type=int, default=default, help=f"{meaning} (default: {default})")
    parser.add_settings(unlisted=TRAINING_SETTINGS)
    flags = parser.parse([*_flags_in_environment(), *argv])
    for flag in ("max_body_bytes", "max_tokens", "max_queue"):
        if flags[flag] < 1:
            raise InputError(f"--{flag} is {flags[flag]}, but it must be above 0.")
    require_one_process("serve")
    for module in ("starlette", "uvicorn"):
        import_extra(module, "serve", "The serve command")

    with _bind(flags["host"], flags["port"]) as listener:
        host, port = listener.getsockname()[:2]
        allowed_hosts = _allowed_hosts(flags["allowed_hosts"], flags["host"], host)
        config = started_to_answer(flags)
        require_one_model(config)
        from squad_job.inference.answering import AnsweringModel
        from squad_job.inference.run_windows import Workers
        from squad_job.inference.serving.app import make_app
        from squad_job.inference.serving.batching import CallQueue
        from squad_job.inference.serving.connections import serve

        model = AnsweringModel.open(replace(config, disable_tqdm=True), Workers())
        batch_size = config.per_device_eval_batch_size
        calls = CallQueue(model, max_waiting=flags["max_queue"], batch_size=batch_size, max_tokens=flags["max_tokens"])
        app = make_app(
            calls,
            max_body_bytes=flags["max_body_bytes"],
            allowed_hosts=allowed_hosts,
            min_confidence=config.min_confidence,
        )
        with _explaining_address_errors(flags["host"], flags["port"]):  # Another server may be listening by now.
            listener.listen(socket.SOMAXCONN)
        log.info("Serving %s at http://%s:%d", config.model_name_or_path, f"[{host}]" if ":" in host else host, port)
        serve(app, listener)


def _flags_in_environment() -> list[str]:
    try:
        return shlex.split(os.environ.get(_FLAGS_VARIABLE, ""))
    except ValueError as error:
        raise InputError(f"Cannot read {_FLAGS_VARIABLE} ({error}). Quote its flags as a shell would.") from None


def _allowed_hosts(given: list[str] | None, host_flag: str, address: str) -> set[str] | None:
    """Gives the names that may reach the server. None means any, as a server on a network cannot know its names."""
    from squad_job.inference.serving.app import host_name, is_loopback

    if given is None and not is_loopback(address):
        return None
    for name in given or ():
        if not host_name(name) or "*" in name or "," in name:
            raise InputError(f"--allowed_hosts has {name!r}, which is no host's name. Give one such as qa.example.com.")
    return {host_name(name) for name in (host_flag, *(given or ()))} - {""}


def _bind(host: str, port: int) -> socket.socket:
    """Binds a socket, but does not listen yet. That is done before the model loads, so a taken port fails at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    with _explaining_address_errors(host, port):
        if not host:  # as from an unset variable, and it would mean every address
            raise OSError("the host is empty")
        listener.bind((host, port))
    return listener


@contextmanager
def _explaining_address_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, TypeError) as error:
        raise InputError(f"Cannot listen on {host} port {port} ({error}). Choose another --host or --port.") from None
