"""Responses to invalid requests and to a temporary directory that cannot store uploads."""

import tempfile
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartParser

from forgedeploy.serving.schema import MAX_BATCH_IMAGES
from forgedeploy.utils.progress import log

_MAX_REPORTED_ERRORS = 5
_MAX_QUOTED_LENGTH = 60


def add_error_handlers(app: FastAPI) -> None:
    """Replace the default exception handlers of `app`."""
    app.exception_handler(RequestValidationError)(_handle_validation_error)
    app.exception_handler(HTTPException)(_handle_http_error)


def check_temporary_directory() -> None:
    """Raise HTTP 503 unless the temporary directory can store the smallest upload that is spooled to it."""
    try:
        with tempfile.TemporaryFile() as file:
            file.write(bytes(MultiPartParser.spool_max_size))
    except OSError as error:
        raise _make_storage_error(error) from None


def _make_storage_error(error: OSError) -> HTTPException:
    # `error.strerror` can list the server's paths.
    log.error("Cannot write to the temporary directory: %s", error)
    return HTTPException(
        503, "The server's temporary directory is full or not writable. Retry later, or set the server's TMPDIR."
    )


async def _handle_http_error(request: Request, error: HTTPException) -> Response:
    # FastAPI converts every exception from the form parser to 400, including a failed write of the spooled file.
    if isinstance(error.__cause__, OSError):
        error = _make_storage_error(error.__cause__)
    elif error.detail.startswith("Too many files"):  # Starlette's own limit, which precedes validation.
        too_long = {"type": "too_long", "loc": ("body", "image")}
        return await _handle_validation_error(request, RequestValidationError([too_long]))
    return await http_exception_handler(request, error)


async def _handle_validation_error(_: Request, error: RequestValidationError) -> Response:
    """Return 422 with the first few errors. Pydantic's `input` and `ctx` are omitted: they serialize whole uploads."""
    details = [
        {
            "type": item["type"],
            "loc": [part[:_MAX_QUOTED_LENGTH] if isinstance(part, str) else part for part in item["loc"]],
            "msg": _describe_validation_error(item),
        }
        for item in error.errors()[:_MAX_REPORTED_ERRORS]
    ]
    return JSONResponse({"detail": details}, 422)


def _describe_validation_error(item: dict[str, Any]) -> str:
    location, name = item["loc"][0], str(item["loc"][:2][-1])[:_MAX_QUOTED_LENGTH]
    if location == "query":
        if item["type"] == "extra_forbidden":
            return f"`{name}` is not a parameter of this endpoint. /openapi.json lists the parameters."
        return f"`{name}` is invalid. {item['msg']}; got {str(item['input'])[:_MAX_QUOTED_LENGTH]!r}."
    if item["type"] == "extra_forbidden":
        return f"The form accepts only the `image` field, got `{name}`. Pass parameters in the query string."
    if item["type"] == "too_long":
        return f"The request contains more than {MAX_BATCH_IMAGES} files. Send fewer per request."
    return "`image` must be a file in a multipart form, as in `curl -F image=@photo.jpg`."
