"""Runs the web server: the answers, a page to try them on, and what an operator needs to know."""

import asyncio
import base64
import hashlib
import json
import logging
import queue
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from importlib.resources import files
from typing import Any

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
from squad_job.config.paths import without_folders
from squad_job.config.roles import require_one_model
from squad_job.data.documents.collection import Collection
from squad_job.data.documents.document import excerpt_around
from squad_job.errors import InputError, JobError, clipped, explaining_os_errors
from squad_job.inference.answering import AnsweringModel
from squad_job.inference.predictor import Call
from squad_job.inference.retrieval import collection_in
from squad_job.inference.run_windows import Workers
from squad_job.inference.serving.access import KEY_VARIABLE, Access, allowed_hosts, is_loopback, key_from_environment
from squad_job.inference.serving.batching import CallQueue, OverBudget
from squad_job.inference.serving.monitoring import HUNG_UP, Monitor
from squad_job.runtime.files import sha256_of
from squad_job.version import VERSION

log = logging.getLogger(__name__)

_IDLE_SECONDS = 10
_STOP_SECONDS = 20  # SageMaker and Kubernetes kill a server 30 s after they have asked it to stop.
_LAST_REPLY_SECONDS = 2
_SECONDS_FOR_A_BODY = 20  # A stop waits for it.
_MAX_QUESTIONS, _MAX_TOP_K = 1000, 100  # in one request
_EXCERPT_MARGIN = 400  # characters
_LIMIT_FLAGS = ("max_body_bytes", "max_tokens", "max_queue")
_FURTHER_SETTINGS = ("top_k", "retrieve", "min_confidence", "span_threshold", "null_score_diff_threshold", "multi_span")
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
        access = Access(allowed_hosts(flags["allowed_hosts"], host, address), key_from_environment())
        require_one_model(config := start())
        with explaining_os_errors():
            model = AnsweringModel.open(replace(config, disable_tqdm=True), Workers())
            collection = collection_in(flags["context_file"], config)
            calls = CallQueue(model, collection, max_waiting=flags["max_queue"], max_tokens=flags["max_tokens"])
            app = make_app(calls, _about(calls, flags), access)
        if collection and not (is_loopback(address) or access.key):
            log.warning("Anyone who can reach this server can read its documents. Set %s.", KEY_VARIABLE)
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


def make_app(calls: CallQueue, about: dict[str, Any], access: Access) -> Starlette:
    """Makes the application. Setting its `state.out_of_time` ends the requests that still wait for an answer."""
    page, limits = _page_for(about, access), about["limits"]
    page_headers = {"Content-Security-Policy": _content_security_policy(page), "X-Content-Type-Options": "nosniff"}

    async def ping(request: Request) -> Response:
        return _json({"status": "ok"})

    async def show_page(request: Request) -> Response:
        return HTMLResponse(page, headers=page_headers)

    async def info(request: Request) -> Response:
        return _json(about)

    async def invoke(request: Request) -> Response:
        inputs, parameters = _parse_body(await _body_of(request, limits["max_body_bytes"]))
        wants_excerpts = _pop_switch(parameters, "excerpt")
        call = Call.of(inputs, parameters, needs_context=calls.collection is None)
        request.state.questions = len(call.examples)
        _check_size(call, limits["max_body_bytes"])
        try:
            waiting = calls.submit(call)
        except queue.Full:
            raise HTTPException(503, "The queue is full (--max_queue). Try again.", _RETRY) from None
        reply = await _await_reply(asyncio.wrap_future(waiting), request)
        return _json(_with_excerpts(reply, calls.collection) if wants_excerpts and calls.collection else reply)

    def guarded(inner: ASGIApp) -> ASGIApp:
        async def guard(scope: Scope, receive: Receive, send: Send) -> None:
            refusal = access.refusal_of(request := Request(scope))
            await (await _error_response(request, refusal) if refusal else inner)(scope, receive, send)

        return guard

    routes = [Route("/", show_page), Route("/ping", ping), Route("/info", info)]
    routes.append(Route("/invocations", invoke, methods=["POST"]))
    monitor = Monitor([*(route.path for route in routes), "/metrics"], lambda: calls.length)
    app = Starlette(
        routes=[*routes, Route("/metrics", monitor.metrics)],
        middleware=[Middleware(monitor.watching), Middleware(guarded)],
        exception_handlers=dict.fromkeys([HTTPException, ClientDisconnect, JobError, Exception], _error_response),
    )
    app.state.out_of_time = asyncio.Event()
    return app


def _page_for(about: dict[str, Any], access: Access) -> str:
    """Fills in what the page must know of this server. Anyone may get the page, so that is nothing private."""
    facts = {
        "MIN_CONFIDENCE": about["settings"]["min_confidence"] or 0,
        "HAS_DOCUMENTS": "documents" in about,
        "HAS_KEY": access.key is not None,
    }
    page = (files(__package__) / "page.html").read_text("utf-8")
    return re.sub("|".join(facts), lambda found: json.dumps(facts[found[0]]), page)


def _about(calls: CallQueue, flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the reply to /info: the model, the settings that decide its answers, the limits and the documents."""
    source, task, collection = calls.model.source, calls.model.task_with(()), calls.collection
    of_task = (each for each in fields(Config) if each.metadata["task"] in ("", task.family))
    names = [each.name for each in of_task if each.metadata["inherited"] or each.name in _FURTHER_SETTINGS]
    about = {
        "model": without_folders(source.name),
        "digest": sha256_of(source.download_weights()[0]) if source.is_onnx else source.files and source.files.digest(),
        "task": task.name,
        "version": VERSION,
        "has_confidence": bool(calls.model.calibration and calls.model.calibration.weights),
        "settings": {name: getattr(task.settings, name) for name in names},
        "limits": {name: flags[name] for name in _LIMIT_FLAGS}
        | {"max_questions": _MAX_QUESTIONS, "max_top_k": _MAX_TOP_K},
    }
    return about | ({"documents": len(collection.documents), "left_out": collection.left_out} if collection else {})


def _with_excerpts(reply: Any, collection: Collection) -> Any:
    """Adds the text around each answer that comes from a document, and that text's offset."""
    if isinstance(reply, list):
        return [_with_excerpts(each, collection) for each in reply]
    if not reply.get("document") or reply["start"] is None:
        return reply
    text = collection.documents[reply["document"]].text
    start, excerpt = excerpt_around(text, reply["start"], reply["end"], _EXCERPT_MARGIN)
    return reply | {"excerpt": excerpt, "excerpt_start": start}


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
    if reply.cancelled() and not request.app.state.out_of_time.is_set():
        raise ClientDisconnect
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
    except asyncio.TimeoutError:
        raise HTTPException(408, f"The body did not arrive whole within {_SECONDS_FOR_A_BODY} s.", _CLOSING) from None


def _parse_body(body: bytes) -> tuple[Any, dict[str, Any]]:
    """Returns the inputs and the parameters."""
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
    return sent["inputs"], parameters


def _pop_switch(parameters: dict[str, Any], name: str) -> bool:
    if not isinstance(value := parameters.pop(name, None), bool | None):
        raise InputError(f"{name} must be true or false.")
    return bool(value)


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
    if isinstance(error, ClientDisconnect):
        return _json({"error": "The client has hung up."}, HUNG_UP)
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
