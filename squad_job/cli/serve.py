"""`serve`: answers questions over HTTP until it is told to stop."""

import logging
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


def run(words: list[str]) -> None:
    description = "Serve GET /ping, POST /invocations, and a page at /. It has no passwords and no TLS."
    parser = Parser("squad-job serve", "%(prog)s --model MODEL [flags]", description)
    parser.add("--host", default="127.0.0.1", help="The address to listen on. (default: %(default)s)")
    for flag, default, meaning in (
        ("port", 8080, "The port to listen on; 0 takes a free one."),
        ("max_body_bytes", 1_000_000, "A larger request is refused with 413."),
        ("max_queue", 64, "Requests that may wait for the model. A further one gets 503 at once."),
    ):
        parser.add(f"--{flag}", metavar="N", type=int, default=default, help=f"{meaning} (default: {default})")
    parser.add_settings(unlisted=TRAINING_SETTINGS)
    flags = parser.parse(words)
    for flag in ("max_body_bytes", "max_queue"):
        if flags[flag] < 1:
            raise InputError(f"--{flag} is {flags[flag]}, but it must be above 0.")
    require_one_process("serve")
    _, uvicorn = (import_extra(module, "serve", "The serve command") for module in ("starlette", "uvicorn"))

    with _bound(flags["host"], flags["port"]) as listener:
        config, cluster = started_to_answer(flags)
        require_one_model(config)
        from squad_job.inference.one_model import OneModel
        from squad_job.inference.predictor import Predictor
        from squad_job.inference.serving.app import make_app
        from squad_job.inference.serving.batching import CallQueue

        predictor = Predictor._around(OneModel.open(replace(config, disable_tqdm=True), cluster))
        predictor._warm_up()
        calls = CallQueue(predictor, most_waiting=flags["max_queue"], batch_size=config.per_device_eval_batch_size)
        app = make_app(calls, flags["max_body_bytes"])
        with _naming_a_bad_address(flags["host"], flags["port"]):  # Another server may have come meanwhile.
            listener.listen(socket.SOMAXCONN)
        host, port = listener.getsockname()[:2]
        log.info("Serving %s at http://%s:%d", config.model_name_or_path, f"[{host}]" if ":" in host else host, port)
        # On a signal, it finishes the requests that it has taken, and then hands the signal on to our own handler.
        uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off", ws="none")).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    """It is bound before the model loads, so that a taken port shows at once, and listens only afterwards."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    with _naming_a_bad_address(host, port):
        if not host:  # as from an unset variable, and it would mean every address
            raise OSError("the host is empty")
        listener.bind((host, port))
    return listener


@contextmanager
def _naming_a_bad_address(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, TypeError) as error:
        raise InputError(f"Cannot listen on {host} port {port} ({error}). Choose another --host or --port.") from None
