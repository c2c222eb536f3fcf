"""The `serve` command, which serves a model over HTTP."""

import logging
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any

from forgedeploy.errors import ForgedeployError, UsageError
from forgedeploy.loading import load
from forgedeploy.serving import connections
from forgedeploy.serving.app import create_app
from forgedeploy.serving.log_stream import LogStream
from forgedeploy.serving.middleware import ServerConfig, is_loopback
from forgedeploy.serving.request_log import request_logger
from forgedeploy.utils.files import StrPath
from forgedeploy.utils.progress import log
from forgedeploy.utils.validation import validate_range


def serve(
    model: StrPath,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    backend: str | None = None,
    device: int = 0,
    **config_options: Any,
) -> None:
    """Serve `model` on `host` and `port` until SIGINT or SIGTERM, then finish the in-flight requests.

    `config_options` are fields of `ServerConfig`: `api_key`, `max_upload_mb` and `queue`.
    """
    config = ServerConfig(**config_options)
    validate_range("--port", port, 0, 65535, integer=True)
    if not config.api_key and not is_loopback(host):
        raise UsageError(
            f"--host {host!r} is not a loopback address, so it requires an API key. Set FORGEDEPLOY_API_KEY."
        )
    with load(model, backend, device) as localizer:
        localizer.warm_up()
        with _create_listener(host, port) as listener:
            log.info(
                "Serving on http://%s:%d with %s (%s).",
                f"[{host}]" if ":" in host else host,
                listener.getsockname()[1],
                localizer.backend.name,
                localizer.backend.precision,
            )
            with _configure_logging() as drain_logs:
                connections.run_server(create_app(localizer, config), listener, drain_logs)


@contextmanager
def _configure_logging() -> Iterator[Callable[[], None]]:
    """Log requests to stdout, and make stdout and stderr non-blocking. Yield a function that drains them.

    A request log handler or a stream that an embedding application has installed is used unchanged.
    """
    streams: list[LogStream] = []

    def wrap_stream(stream: Any) -> Any:
        if stream is None or stream not in (sys.__stdout__, sys.__stderr__):
            return stream
        streams.append(LogStream(stream))
        return streams[-1]

    def drain_logs() -> None:
        while streams:  # stdout comes first, because its unwritten lines are reported on stderr.
            streams.pop(0).drain()

    with ExitStack() as stack:
        if not request_logger.handlers:
            request_logger.addHandler(handler := logging.StreamHandler(wrap_stream(sys.stdout)))
            request_logger.setLevel(logging.INFO)
            request_logger.propagate = False
            stack.callback(request_logger.removeHandler, handler)
        stack.enter_context(redirect_stderr(wrap_stream(sys.stderr)))
        stack.callback(drain_logs)
        yield drain_logs


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=connections.BACKLOG)
    except OSError as error:
        raise ForgedeployError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
