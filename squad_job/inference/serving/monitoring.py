"""Logs a line for each request, and counts them for Prometheus. Neither holds anything that a client has typed."""

import logging
import time
from collections.abc import Callable, Collection

import prometheus_client as prometheus
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger(__name__)

HUNG_UP = 499  # as nginx logs a request whose client has gone
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Monitor:
    def __init__(self, paths: Collection[str], queue_length: Callable[[], int]) -> None:
        """Any path but these `paths` is shown as "other"."""
        self._paths, self._registry = paths, prometheus.CollectorRegistry()
        own: dict = {"namespace": "squad_job", "registry": self._registry}
        self._requests = prometheus.Counter("requests", "Requests that have ended.", ["path", "status"], **own)
        self._errors = prometheus.Counter("errors", "Requests that have ended with a status of 400 or more.", **own)
        self._questions = prometheus.Counter("questions", "Questions that have been answered.", **own)
        latency = "The time from a request's headers to its reply."
        self._latency = prometheus.Histogram("request_seconds", latency, ["path"], buckets=_SECONDS, **own)
        queued = prometheus.Gauge("queue_length", "Requests that wait for the model, or are being answered.", **own)
        queued.set_function(queue_length)

    async def metrics(self, request: Request) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    def watching(self, inner: ASGIApp) -> ASGIApp:
        """Wraps the application. A handler may leave the number of its `questions` in the request's state."""

        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            began, status = time.perf_counter(), 500

            async def noting_status(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            try:
                await inner(scope, receive, noting_status)
            finally:
                self._record(scope, status, time.perf_counter() - began)

        return watched

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        method = scope["method"] if scope["method"] in _METHODS else "other"
        path = scope["path"] if scope["path"] in self._paths else "other"
        questions = scope.get("state", {}).get("questions", 0)
        self._requests.labels(path, status).inc()
        self._latency.labels(path).observe(seconds)
        self._errors.inc(status >= 400)
        self._questions.inc(questions * (status == 200))
        line = f"{method} {path} status={status} ms={1000 * seconds:.0f} questions={questions}"
        log.info("%s %s", time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), line)
