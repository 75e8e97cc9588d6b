"""Runs the web server: a health check, the answers, and a page to try them on."""

import asyncio
import base64
import hashlib
import ipaddress
import json
import logging
import queue
import re
import socket
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from squad_job.config import Config
from squad_job.config.roles import require_one_model
from squad_job.errors import InputError, JobError, clipped, explaining_os_errors
from squad_job.inference.answering import AnsweringModel
from squad_job.inference.predictor import Call
from squad_job.inference.run_windows import Workers
from squad_job.inference.serving.batching import CallQueue, OverBudget

log = logging.getLogger(__name__)

_IDLE_SECONDS = 10
_STOP_SECONDS = 20  # SageMaker and Kubernetes kill a server 30 s after they have asked it to stop.
_LAST_REPLY_SECONDS = 2
_SECONDS_FOR_A_BODY = 20  # A stop waits for it.
_MAX_QUESTIONS, _MAX_TOP_K = 1000, 100  # in one request
_SHAPE = 'Send {"inputs": {"question": "…", "context": "…"}, "parameters": {…}}.'
_CLOSING = {"Connection": "close"}  # The rest of the body is never read.
_RETRY = {"Retry-After": "1"}


def run_server(flags: dict[str, Any], start: Callable[[], Config]) -> None:
    """Serves until a signal comes, finishes the requests that it can, and passes the signal on to the job's handler.

    `start` starts TensorFlow and gives the settings. The port is bound before that, so that a taken one fails at once.
    """
    host, port = flags["host"], flags["port"]
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with _explaining_address_errors(host, port):
            if not host:  # as from an unset variable, and it would mean every address
                raise OSError("the host is empty")
            listener.bind((host, port))
        address, bound_port = listener.getsockname()[:2]
        hosts = _allowed_hosts(flags["allowed_hosts"], host, address)
        require_one_model(config := start())
        with explaining_os_errors():
            model = AnsweringModel.open(replace(config, disable_tqdm=True), Workers())
            calls = CallQueue(model, max_waiting=flags["max_queue"], max_tokens=flags["max_tokens"])
        app = make_app(calls, flags["max_body_bytes"], hosts, config.min_confidence)
        with _explaining_address_errors(host, port):  # Another server may be listening by now.
            listener.listen(socket.SOMAXCONN)
        shown = f"[{address}]" if ":" in address else address
        log.info("Serving %s at http://%s:%d", config.model_name_or_path, shown, bound_port)
        options = uvicorn.Config(app, http=_Connection, ws="none", lifespan="off", log_level="error")
        options.timeout_graceful_shutdown = _STOP_SECONDS + _LAST_REPLY_SECONDS
        _Server(options).run([listener])


@contextmanager
def _explaining_address_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, TypeError) as error:
        raise InputError(f"Cannot listen on {host} port {port} ({error}). Choose another --host or --port.") from None


def _allowed_hosts(given: list[str] | None, host_flag: str, address: str) -> set[str] | None:
    """Gives the names that may reach the server. None means any, as a server on a network cannot know its names."""
    if given is None and not _is_loopback(address):
        return None
    for name in given or ():
        if not _host_name(name) or "*" in name or "," in name:
            raise InputError(f"--allowed_hosts has {name!r}, which is no host's name. Give one such as qa.example.com.")
    return {_host_name(name) for name in (host_flag, *(given or ()))} - {""}


def make_app(
    calls: CallQueue, max_body_bytes: int, allowed_hosts: Collection[str] | None, min_confidence: float | None
) -> Starlette:
    """Makes the application. Setting its `state.out_of_time` ends the requests that still wait for an answer."""
    page = (files(__package__) / "page.html").read_text("utf-8").replace("MIN_CONFIDENCE", str(min_confidence or 0))
    page_headers = {"Content-Security-Policy": _content_security_policy(page), "X-Content-Type-Options": "nosniff"}

    async def ping(request: Request) -> Response:
        return _json({"status": "ok"})

    async def show_page(request: Request) -> Response:
        return HTMLResponse(page, headers=page_headers)

    async def invoke(request: Request) -> Response:
        call = _parse_call(await _body_of(request, max_body_bytes))
        _check_size(call, max_body_bytes)
        try:
            reply = calls.submit(call)
        except queue.Full:
            raise HTTPException(503, "The queue is full (--max_queue). Try again.", _RETRY) from None
        return _json(await _await_reply(asyncio.wrap_future(reply), request))

    def guarded(inner: ASGIApp) -> ASGIApp:
        async def guard(scope: Scope, receive: Receive, send: Send) -> None:
            refusal = _refusal_of(Request(scope), allowed_hosts)
            await (_json({"error": refusal}, 403) if refusal else inner)(scope, receive, send)

        return guard

    app = Starlette(
        routes=[Route("/", show_page), Route("/ping", ping), Route("/invocations", invoke, methods=["POST"])],
        middleware=[Middleware(guarded)],
        exception_handlers=dict.fromkeys([HTTPException, JobError, Exception], _error_response),
    )
    app.state.out_of_time = asyncio.Event()
    return app


async def _await_reply(reply: asyncio.Future[Any], request: Request) -> Any:
    """Waits for the reply, and cancels it if the client hangs up or a stopping server runs out of time."""

    async def hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    events = [reply, asyncio.create_task(hang_up()), asyncio.create_task(request.app.state.out_of_time.wait())]
    try:
        await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for each in events:
            each.cancel()
    if reply.cancelled():
        raise HTTPException(503, "The server is stopping. Try again.", _RETRY)
    return reply.result()


async def _body_of(request: Request, limit: int) -> bytes:
    too_large = HTTPException(413, f"The body is past the limit of {limit:,} bytes (--max_body_bytes).", _CLOSING)
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large

    async def read() -> bytes:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:  # A chunked body states no length.
                raise too_large
        return bytes(body)

    try:
        return await asyncio.wait_for(read(), _SECONDS_FOR_A_BODY)
    except (asyncio.TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The body did not arrive whole within {_SECONDS_FOR_A_BODY} s.", _CLOSING) from None


def _parse_call(body: bytes) -> Call:
    try:
        sent = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not valid JSON ({error}). {_SHAPE}") from None
    if not isinstance(sent, dict) or "inputs" not in sent:
        raise InputError(f"The body has no inputs. {_SHAPE}")
    # Clients of Hugging Face's own servers send options, which have no meaning here.
    if unknown := sent.keys() - {"inputs", "parameters", "options"}:
        raise InputError(f"The body has the unknown field {clipped(min(unknown))!r}. {_SHAPE}")
    parameters = {} if sent.get("parameters") is None else sent["parameters"]
    if not isinstance(parameters, dict):
        raise InputError(f"parameters must be an object. {_SHAPE}")
    return Call.of(sent["inputs"], parameters)


def _check_size(call: Call, limit: int) -> None:
    """Limits the parsed request. One context may go with many questions, so a small body can ask for a lot of work."""
    if dict(call.changes).get("top_k", 1) > _MAX_TOP_K:
        raise InputError(f"top_k is past the limit of {_MAX_TOP_K}.")
    if len(call.examples) > _MAX_QUESTIONS:
        raise HTTPException(413, f"inputs has {len(call.examples):,} questions, past the limit of {_MAX_QUESTIONS:,}.")
    if (size := call.characters) > limit:
        raise HTTPException(
            413, f"With a context for each question, inputs has {size:,} characters, past {limit:,} (--max_body_bytes)."
        )


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _json({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, InputError):
        return _json({"error": str(error)}, 413 if isinstance(error, OverBudget) else 400)
    if isinstance(error, JobError):
        log.error("%s", error)
        return _json({"error": str(error)}, 500)
    return _json({"error": "The server failed. Its log has the cause."}, 500)


def _json(value: Any, status: int = 200, headers: Any = None) -> Response:
    """Makes a JSON response in ASCII, as a client's text may hold half of a surrogate pair."""
    return Response(json.dumps(value), status, headers, "application/json")


def _content_security_policy(page: str) -> str:
    """Returns a policy that lets the page run only its own script, and connect only to this server."""
    (script,) = re.findall("<script>(.*)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'; connect-src 'self'"


def _refusal_of(request: Request, allowed_hosts: Collection[str] | None) -> str | None:
    """Says why the request is refused, if it is. Any `Host` passes if `allowed_hosts` is None.

    A site can point its own name at this machine, and its requests then look like those of our own page. Only their
    `Host` gives them away.
    """
    host, origin, site = (request.headers.get(name) for name in ("host", "origin", "sec-fetch-site"))
    if host is not None and allowed_hosts is not None:
        name = _host_name(host)
        if not (_is_loopback(name) or name in allowed_hosts):
            return f"The Host {clipped(host)!r} is not this server's. If it should be, name it in --allowed_hosts."
    if request.method == "GET" and request.headers.get("sec-fetch-dest") == "document":
        return None  # A link from elsewhere opens the page.
    if site is not None:
        is_ours = site in ("same-origin", "none")
    elif origin is not None:  # Browsers send Sec-Fetch-Site only over HTTPS and to loopback.
        source = origin.partition("://")[2].lower()
        is_a_proxy = _host_name(source) in (allowed_hosts or ()) and not _is_loopback(_host_name(source))
        is_ours = source == (host or "").lower() or is_a_proxy
    else:
        is_ours = True
    return None if is_ours else "The request comes from another site's page. Only this server's own page may ask."


def _host_name(host: str) -> str:
    """Gives a `Host` in lower case, without its port or brackets. It is empty for a malformed one."""
    with suppress(ValueError):
        parts = urlsplit(f"//{host}")
        if parts.netloc == host and parts.username is None:
            return (parts.hostname or "").removesuffix(".")
    return ""


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return name.rpartition(".")[2] == "localhost"


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        assert isinstance(self.config.app, Starlette)
        asyncio.get_running_loop().call_later(_STOP_SECONDS, self.config.app.state.out_of_time.set)
        await super().shutdown(sockets)


class _Connection(H11Protocol):
    """Drops a client that neither completes a request's headers nor reads its reply.

    uvicorn's own timeout starts only after a reply, any byte cancels it, and it then waits for the reply to be read.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watching = self.loop.create_task(self._drop_once_idle())

    def connection_lost(self, exc: Exception | None) -> None:
        self._watching.cancel()
        super().connection_lost(exc)

    async def _drop_once_idle(self) -> None:
        idle_seconds = 0
        while idle_seconds < _IDLE_SECONDS:
            cycle, unsent = self.cycle, self.transport.get_write_buffer_size()
            await asyncio.sleep(1)
            has_moved_on = self.cycle is not cycle or self.transport.get_write_buffer_size() != unsent
            is_being_answered = self.cycle and not self.cycle.response_complete and not self.flow.write_paused
            idle_seconds = 0 if has_moved_on or is_being_answered else idle_seconds + 1
        self.transport.abort()
