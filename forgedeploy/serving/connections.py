"""Connection limits and timeouts, which stop idle or stalled clients from exhausting the server's connections."""

import asyncio
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_TIMEOUT_SECONDS = 10
"""The time that a client has to send the headers of a request."""
SHUTDOWN_UPLOAD_TIMEOUT_SECONDS = 5
"""The time that a client has to finish an upload after shutdown begins."""
MAX_CONNECTIONS = 1000
BACKLOG = 2048

_SHUTDOWN_TIMEOUT_SECONDS = 60
_ACCEPT_BATCH_SIZE = 16
_RESERVED_FILE_DESCRIPTORS = 64 + 4 * _ACCEPT_BATCH_SIZE


def _configure_connection_limit() -> int:
    """Raise the soft RLIMIT_NOFILE where possible, and return the number of connections that it allows.

    Each connection may need two file descriptors: its socket, and a temporary file for its upload.
    """
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    required = 2 * MAX_CONNECTIONS + _RESERVED_FILE_DESCRIPTORS
    soft_limit, hard_limit = (
        required if limit == resource.RLIM_INFINITY else limit for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if soft_limit < min(required, hard_limit):
        with suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (min(required, hard_limit), resource.getrlimit(resource.RLIMIT_NOFILE)[1])
            )
            soft_limit = min(required, hard_limit)
    return max(1, (min(soft_limit, required) - _RESERVED_FILE_DESCRIPTORS) // 2)


class _Connection(H11Protocol):
    """An HTTP connection. Above `max_connections`, the least recently active idle or uploading one is aborted."""

    max_connections = MAX_CONNECTIONS

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._last_activity_time = self.loop.time()
        self._idle_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self._close_if_idle)
        if len(self.connections) > self.max_connections:
            open_connections = [
                connection
                for connection in self.connections
                if isinstance(connection, _Connection) and not connection.transport.is_closing()
            ]
            if len(open_connections) > self.max_connections:
                min(
                    (
                        connection
                        for connection in open_connections
                        if connection._is_idle() or connection._is_uploading()
                    ),
                    key=lambda connection: connection._last_activity_time,
                ).transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._last_activity_time = self.loop.time()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._last_activity_time = self.loop.time()
        self._idle_timer.cancel()
        self._idle_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self._close_if_idle)
        super().on_response_complete()

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(SHUTDOWN_UPLOAD_TIMEOUT_SECONDS, self._abort_if_uploading)

    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _is_uploading(self) -> bool:
        return not self._is_idle() and self.cycle.more_body

    def _close_if_idle(self) -> None:
        if self._is_idle():
            self.transport.close()  # Unlike abort(), close() flushes the buffered response.

    def _abort_if_uploading(self) -> None:
        if self._is_uploading():
            self.transport.abort()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, on_shutdown: Callable[[], None]) -> None:
        super().__init__(config)
        self._on_shutdown = on_shutdown

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        self._on_shutdown()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start the server, then raise the listen backlog of `sockets` to `BACKLOG`.

        asyncio uses one value both as the kernel's backlog and as the number of connections that it accepts per
        event loop iteration, before any can be evicted.
        """
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(BACKLOG)


def run_server(app: Any, listener: socket.socket, on_shutdown: Callable[[], None] = lambda: None) -> None:
    """Serve `app` on `listener` until SIGINT or SIGTERM, then finish the in-flight requests and call `on_shutdown`.

    After SIGTERM this function does not return, because uvicorn raises the signal again with its default handler.
    """
    config = uvicorn.Config(
        app,
        loop="asyncio",
        http=type("Connection", (_Connection,), {"max_connections": _configure_connection_limit()}),
        ws="none",
        backlog=_ACCEPT_BATCH_SIZE,
        log_level="error",
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    _Server(config, on_shutdown).run([listener])
