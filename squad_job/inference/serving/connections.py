"""Runs the application in uvicorn, with a limit on how long a client or a stop can keep it waiting."""

import asyncio
import socket

import uvicorn
from starlette.applications import Starlette
from uvicorn.protocols.http.h11_impl import H11Protocol

_IDLE_SECONDS = 10
_STOP_SECONDS = 20  # SageMaker and Kubernetes kill a server 30 s after they have asked it to stop.
_LAST_REPLY_SECONDS = 2


def serve(app: Starlette, listener: socket.socket) -> None:
    """Serves until a signal comes, finishes the requests that it can, and passes the signal on to the job's handler."""
    config = uvicorn.Config(
        app,
        http=_Connection,
        ws="none",
        lifespan="off",
        log_level="error",
        timeout_graceful_shutdown=_STOP_SECONDS + _LAST_REPLY_SECONDS,
    )
    _Server(config).run([listener])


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
