"""Admission control before a request's body is read: authentication, the size limit and the bounded queue."""

import asyncio
import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forgedeploy.errors import UsageError
from forgedeploy.serving.metrics import Metrics
from forgedeploy.utils.validation import validate_range

PUBLIC_PATHS = ("/", "/healthz", "/readyz", "/openapi.json")
UPLOAD_TIMEOUT_SECONDS = 120
READ_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class ServerConfig:
    """The server's API key and limits. The fields are keyword arguments of `serve`."""

    api_key: str | None = None
    """Surrounding whitespace and a byte order mark are removed: a key from a file has them, and a header cannot."""
    max_upload_mb: int = 64
    queue: int = 64
    """The maximum number of uploads that are waiting or running."""

    def __post_init__(self) -> None:
        validate_range("--max-upload-mb", self.max_upload_mb, 1, 2048, integer=True)
        validate_range("--queue", self.queue, 1, 100_000, integer=True)
        if self.api_key:
            if not (key := self.api_key.removeprefix("\ufeff").strip()) or not key.isprintable():
                raise UsageError(
                    "The API key is blank or contains a control character, so no client could send it. "
                    "Set FORGEDEPLOY_API_KEY to one line of text."
                )
            object.__setattr__(self, "api_key", key)


@dataclass(eq=False)
class _UploadState:
    received_bytes: int = 0
    queued: bool = False


@dataclass
class AdmissionQueue:
    """The queue occupancy, shared by the middleware and the readiness endpoint."""

    request_count: int = 0
    """The number of fully received requests that are waiting or running."""


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class AdmissionMiddleware:
    """ASGI middleware that enforces a `ServerConfig`.

    A request occupies a queue slot only once its body is fully received, so a stalled upload blocks no other.
    """

    def __init__(self, app: ASGIApp, config: ServerConfig, metrics: Metrics, queue: AdmissionQueue) -> None:
        self._app, self._config, self._metrics, self._queue = app, config, metrics, queue
        self._total_received_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in PUBLIC_PATHS:
            return await self._app(scope, receive, send)
        is_upload = scope["method"] == "POST"
        if is_upload:
            send = self._metrics.wrap_send(send)
        if error := self._get_admission_error(Headers(scope=scope), is_upload):
            return await JSONResponse({"detail": error.detail}, error.status_code, error.headers)(scope, receive, send)
        upload = _UploadState()
        self._metrics.in_flight.inc(is_upload)
        try:
            await self._app(scope, self._wrap_receive(receive, upload), send)
        except Exception:
            self._metrics.requests.labels(500).inc()  # The outer `RequestLog` middleware sends the response.
            raise
        finally:
            self._metrics.in_flight.dec(is_upload)
            self._queue.request_count -= upload.queued
            self._total_received_bytes -= upload.received_bytes

    def _make_too_large_error(self) -> HTTPException:
        limit = self._config.max_upload_mb
        return HTTPException(413, f"The upload exceeds {limit} MB. Send a smaller file, or raise --max-upload-mb.")

    def _get_admission_error(self, headers: Headers, is_upload: bool) -> HTTPException | None:
        if key := self._config.api_key:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            client_key = token.lstrip(" ") if scheme.lower() == "bearer" else headers.get("x-api-key", "")
            if not hmac.compare_digest(client_key.encode("latin-1"), key.encode()):
                return HTTPException(
                    401,
                    "The API key is missing or invalid. Send `Authorization: Bearer KEY`.",
                    {"WWW-Authenticate": "Bearer"},
                )
        elif not _is_loopback_host_header(headers.get("host", "")):
            # Prevent DNS rebinding, where a web page resolves its domain to 127.0.0.1.
            return HTTPException(
                403, "Without an API key, only loopback host names are served. Set FORGEDEPLOY_API_KEY."
            )
        if int(headers.get("content-length", 0)) > self._config.max_upload_mb << 20:
            return self._make_too_large_error()
        return _make_queue_full_error() if is_upload and self._queue.request_count >= self._config.queue else None

    def _wrap_receive(self, receive: Receive, upload: _UploadState) -> Receive:
        """Return a wrapper of `receive` that enforces the timeouts, the size limits and the queue limit.

        It counts the bytes in `upload`, because a chunked upload has no Content-Length.
        """
        loop, limit = asyncio.get_running_loop(), self._config.max_upload_mb << 20
        deadline = loop.time() + UPLOAD_TIMEOUT_SECONDS

        async def receive_with_limits() -> Message:
            try:
                async with asyncio.timeout_at(min(deadline, loop.time() + READ_TIMEOUT_SECONDS)):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(
                    408,
                    f"Upload stalled for {READ_TIMEOUT_SECONDS} s or exceeded {UPLOAD_TIMEOUT_SECONDS} s. Retry it.",
                ) from None
            upload.received_bytes += (size := len(message.get("body", b"")))
            self._total_received_bytes += size
            if upload.received_bytes > limit:
                raise self._make_too_large_error()
            # Bound the total disk space of all concurrent uploads.
            if self._total_received_bytes > limit * (self._config.queue + 1):
                raise _make_queue_full_error()
            if message["type"] == "http.request" and not message.get("more_body"):
                if self._queue.request_count >= self._config.queue:
                    raise _make_queue_full_error()
                upload.queued, self._queue.request_count = True, self._queue.request_count + 1
            return message

        return receive_with_limits


def _make_queue_full_error() -> HTTPException:
    return HTTPException(429, "The queue is full. Try again shortly.", {"Retry-After": "1"})


def _is_loopback_host_header(host_header: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False
