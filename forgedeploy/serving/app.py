"""The FastAPI application and its endpoints."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import prometheus_client
from fastapi import FastAPI, File, HTTPException, Query, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError

from forgedeploy import hardware, viewer
from forgedeploy.errors import ImageError, ImageTooLargeError
from forgedeploy.evaluation.threshold_calibration import check_flag_rate, compute_warning_levels
from forgedeploy.images import render
from forgedeploy.images.discovery import SUFFIXES
from forgedeploy.images.header import MAX_PAGES
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.serving import schema
from forgedeploy.serving.error_responses import add_error_handlers, check_temporary_directory
from forgedeploy.serving.inference_service import InferenceService, UploadedFile
from forgedeploy.serving.metrics import Metrics
from forgedeploy.serving.middleware import AdmissionMiddleware, AdmissionQueue, ServerConfig
from forgedeploy.serving.request_log import LOG_ENTRY_KEY, RequestLog
from forgedeploy.serving.schema import (
    BatchItem,
    BatchResponse,
    Health,
    LocateOptions,
    LocateResponse,
    ModelInfo,
    NoParameters,
    OutputOptions,
    describe_error_responses,
)


def create_app(localizer: Localizer, config: ServerConfig | None = None) -> FastAPI:
    """Return an ASGI application that serves `localizer` with the limits and API key in `config`."""
    config, metrics, queue, metadata = config or ServerConfig(), Metrics(), AdmissionQueue(), localizer.card
    service = InferenceService(localizer, metrics)
    upload_settings = {
        "requiresApiKey": bool(config.api_key),
        "imageSuffixes": sorted(SUFFIXES),
        "maxUploadMegabytes": config.max_upload_mb,
        "warningThresholds": compute_warning_levels(metadata.verdict),
    }
    home_page = b"".join(
        viewer.render_page(
            "server", metadata, localizer.identity, render.get_heatmap_palette().tolist(), [], upload_settings
        )
    )
    backend_info = {"backend": localizer.backend.name, "precision": localizer.backend.precision}
    security_spec: dict[str, Any] = {
        "security": [{name: []} for name in schema.SECURITY_SCHEMES] + [{}] * (not config.api_key)
    }

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with service.pool:
            yield

    # FastAPI's documentation pages load scripts from a CDN.
    version = hardware.get_package_version("forgedeploy") or "0"
    app = FastAPI(title="forgedeploy", version=version, docs_url=None, redoc_url=None, lifespan=lifespan)
    app.add_middleware(AdmissionMiddleware, config=config, metrics=metrics, queue=queue)
    app.add_middleware(RequestLog, model=localizer.identity)
    add_error_handlers(app)

    # Generated clients name their methods after `operation_id`, so it must not change with a handler's name.
    @app.post(
        "/v1/locate",
        operation_id="locate_v1_locate_post",
        response_model_exclude_unset=True,
        responses=describe_error_responses(),
        openapi_extra=security_spec,
    )
    async def locate(request: Request, image: UploadFile, options: Annotated[LocateOptions, Query()]) -> LocateResponse:
        """Locate the forged regions in one image."""
        if await _count_uploaded_files(request) != 1:
            raise HTTPException(400, "The request contains more than one `image` file. Send them to /v1/locate-many.")
        try:
            return await service.run_in_thread(
                service.create_response, UploadedFile(image.file), options.page, options, request.scope[LOG_ENTRY_KEY]
            )
        except ImageError as error:
            raise HTTPException(413 if isinstance(error, ImageTooLargeError) else 400, str(error)) from None

    @app.post(
        "/v1/locate-many",
        operation_id="locate_many_v1_locate_many_post",
        response_model_exclude_unset=True,
        responses=describe_error_responses(),
        openapi_extra=security_spec,
    )
    async def locate_many(
        request: Request,
        image: Annotated[list[UploadFile], File(min_length=1, max_length=schema.MAX_BATCH_IMAGES)],
        options: Annotated[OutputOptions, Query()],
    ) -> BatchResponse:
        """Locate the forged regions in every page of up to 100 files. An unreadable file fails only its own item."""
        await _count_uploaded_files(request)
        files = [UploadedFile(upload.file) for upload in image]
        if len(pages := await service.run_in_thread(_list_pages, files)) > MAX_PAGES:
            raise HTTPException(
                413, f"The files contain {len(pages)} pages; the limit is {MAX_PAGES}. Send fewer per request."
            )
        log_entries: list[dict[str, Any]] = [{} for _ in pages]
        request.scope[LOG_ENTRY_KEY]["photos"] = log_entries
        # Limit this request's pending tasks, so that other requests can be scheduled between its images.
        semaphore = asyncio.Semaphore(localizer.thread_count)

        async def process_item(file_index: int, page: int | None, log_entry: dict[str, Any]) -> BatchItem:
            result = error_message = None
            try:
                async with semaphore:
                    result = await service.run_in_thread(
                        service.create_response, files[file_index], page, options, log_entry
                    )
            except ImageError as error:
                error_message = str(error)
            return BatchItem(
                file=file_index, name=image[file_index].filename, page=page, result=result, error=error_message
            )

        coroutines = (
            process_item(*file_and_page, log_entry) for file_and_page, log_entry in zip(pages, log_entries, strict=True)
        )
        items = []
        # Await every coroutine before raising, because the uploaded files are closed when the request ends.
        for result in await asyncio.gather(*coroutines, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            items.append(result)
        verdicts = [bool(item.result.forged) for item in items if item.result]
        return BatchResponse(results=items, warning=check_flag_rate(metadata.verdict, sum(verdicts), len(verdicts)))

    @app.get(
        "/v1/model",
        operation_id="model_v1_model_get",
        responses=describe_error_responses(401, 403, 413),
        openapi_extra=security_spec,
    )
    async def get_model_info(_: Annotated[NoParameters, Query()]) -> ModelInfo:
        """Return the served model's identity, backend, thresholds and calibration data."""
        thresholds: dict[str, Any] = {"threshold": metadata.verdict.threshold, "mask_threshold": metadata.threshold}
        model_fields = {"verdict": str(metadata.verdict), "card": metadata.to_json(), **thresholds, **backend_info}
        return ModelInfo(model=localizer.identity, network=metadata.model, **model_fields)

    @app.get("/healthz", operation_id="health_healthz_get", responses=describe_error_responses(503))
    async def check_health() -> Health:
        """Return 503 while the backend is failing, and 200 otherwise."""
        await service.check_backend_health()
        return Health(status="ok", **backend_info)

    @app.get(
        "/readyz",
        operation_id="ready_readyz_get",
        responses={503: {"model": schema.ErrorResponse, "description": "An upload would be rejected now"}},
    )
    async def check_readiness() -> Health:
        """Return 503 while the backend is failing, or the queue or the temporary directory is full."""
        if queue.request_count >= config.queue:
            raise HTTPException(503, "The queue is full.")
        await asyncio.to_thread(check_temporary_directory)
        return await check_health()

    @app.get(
        "/metrics",
        operation_id="prometheus_metrics_get",
        response_class=Response,
        responses=describe_error_responses(401, 403, 413),
        openapi_extra=security_spec,
    )
    async def get_metrics() -> Response:
        """Return the metrics in the Prometheus text format."""
        return Response(
            prometheus_client.generate_latest(metrics.registry), media_type=prometheus_client.CONTENT_TYPE_LATEST
        )

    @app.get("/", include_in_schema=False)
    async def get_home_page() -> Response:
        return Response(home_page, media_type="text/html")

    schema.complete_openapi_components(app.openapi()["components"])
    return app


async def _count_uploaded_files(request: Request) -> int:
    """Return the number of `image` parts in the form of `request`. Any other field is a validation error."""
    form = await request.form()
    if unknown_fields := sorted(form.keys() - {"image"}):
        raise RequestValidationError([{"type": "extra_forbidden", "loc": ["body", unknown_fields[0]]}])
    return len(form.getlist("image"))


def _list_pages(uploads: list[UploadedFile]) -> list[tuple[int, int | None]]:
    """Return (file index, page number) for each page of `uploads`; the page number is None for a single-page file.

    An unreadable file counts as one page, and its error is reported when it is decoded.
    """
    pages: list[tuple[int, int | None]] = []
    for file_index, upload in enumerate(uploads):
        try:
            page_count = upload.read().header.page_count
        except ImageError:
            page_count = 1
        pages += [(file_index, None)] if page_count == 1 else [(file_index, page + 1) for page in range(page_count)]
    return pages
