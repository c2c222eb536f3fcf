"""The request log: one JSON line per request, without image data, filenames or API keys."""

import json
import logging
import re
import time
import uuid
from datetime import UTC, datetime
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forgedeploy.utils.progress import log

request_logger = logging.getLogger("forgedeploy.requests")
LOG_ENTRY_KEY = "forgedeploy.entry"
"""The ASGI scope key of the request's log entry, a dict to which the endpoint adds fields."""

_REQUEST_ID_PATTERN = re.compile(r"[ -~]{1,200}")
_MAX_PATH_LENGTH = 200


class RequestLog:
    """ASGI middleware that logs each request, sets X-Request-ID, and converts unhandled exceptions to HTTP 500."""

    def __init__(self, app: ASGIApp, model: str) -> None:
        self._app, self._model = app, model

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        client_request_id, start_time = Headers(scope=scope).get("x-request-id", ""), time.perf_counter()
        entry: dict[str, Any] = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": client_request_id if _REQUEST_ID_PATTERN.fullmatch(client_request_id) else uuid.uuid4().hex,
            "method": scope["method"],
            "path": scope["path"][:_MAX_PATH_LENGTH],
            "status": None,
            "model": self._model,
        }

        async def send_with_request_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry["status"] = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", entry["request_id"].encode())]
            await send(message)

        try:
            await self._app({**scope, LOG_ENTRY_KEY: entry}, receive, send_with_request_id)
        except Exception:
            log.exception("Request %s failed.", entry["request_id"])
            if entry["status"] is None:
                await JSONResponse({"detail": "Internal server error. See the server's log."}, 500)(
                    scope, receive, send_with_request_id
                )
        finally:
            request_logger.info(
                "%s", json.dumps(entry | {"duration_ms": round(1000 * (time.perf_counter() - start_time), 1)})
            )
