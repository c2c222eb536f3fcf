"""Inference on uploaded files, and the construction of responses."""

import asyncio
import base64
import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from fastapi import HTTPException

from forgedeploy.errors import BackendError, ImageError
from forgedeploy.images import render
from forgedeploy.images.header import EncodedImage, Page
from forgedeploy.images.lazy_image import open_lazy_image
from forgedeploy.images.reader import read_encoded_image
from forgedeploy.images.resize import make_thumbnail
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.serving.metrics import Metrics
from forgedeploy.serving.schema import LocateResponse, OutputOptions
from forgedeploy.utils.progress import log


class UploadedFile:
    """An upload that is read, parsed and hashed once, even if several threads each process one of its pages."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._lock = file, threading.Lock()
        self._encoded_image: EncodedImage | None = None

    def read(self) -> EncodedImage:
        """Return the file's content and header, or raise `ImageError`."""
        with self._lock:
            self._encoded_image = self._encoded_image or read_encoded_image(self._file, "The input")
            return self._encoded_image

    def compute_digest(self) -> str:
        """Return the file's SHA-256 hex digest, even if it is not an image."""
        try:
            return self.read().sha256
        except ImageError:
            self._file.seek(0)
            return hashlib.sha256(self._file.read()).hexdigest()


class InferenceService:
    """Runs a `Localizer` on a thread pool, and tracks whether its backend is failing."""

    def __init__(self, localizer: Localizer, metrics: Metrics) -> None:
        self._localizer, self._metrics = localizer, metrics
        self.pool = ThreadPoolExecutor(localizer.thread_count)
        self._backend_failing = False

    async def run_in_thread[R](self, function: Callable[..., R], *arguments: Any) -> R:
        """Return `function(*arguments)`, run on the thread pool.

        A `BackendError` becomes HTTP 503, and marks the backend as failing until an inference succeeds.
        """
        try:
            return await asyncio.get_running_loop().run_in_executor(self.pool, function, *arguments)
        except BackendError as error:
            log.error("%s", error)
            self._backend_failing = True
            raise HTTPException(503, str(error)) from None

    async def check_backend_health(self) -> None:
        """If the backend is marked as failing, run one inference, and raise HTTP 503 if that fails too."""
        if self._backend_failing:
            try:
                await self.run_in_thread(self._localizer.warm_up, 1)
            except HTTPException:
                raise HTTPException(503, "The inference backend is failing. See the server's log.") from None
            self._backend_failing = False

    def create_response(
        self, upload: UploadedFile, page: int | None, options: OutputOptions, log_entry: dict[str, Any]
    ) -> LocateResponse:
        """Run inference on `page` of `upload`, and return the response with the images that `options` requests.

        The digest, score and verdict are added to `log_entry`.
        """
        log_entry["sha256"] = upload.compute_digest()
        source, full_size = upload.read(), options.mask or options.heatmap or options.preview
        preprocessing = None if full_size else self._localizer.card.preprocessing
        with open_lazy_image(Page(source, page) if page else source, preprocessing) as image:
            result = self._localizer.locate(image)
            preview_size = options.preview_side
            output_images = {
                "mask": options.mask and render.encode_mask_png(result.mask),
                "heatmap": options.heatmap and render.encode_png(render.quantize_probability(result.probability)),
                "preview": options.preview
                and render.encode_jpeg(make_thumbnail(image.decode(preview_size), preview_size)),
            }
            encoded: dict[str, Any] = {
                name: base64.b64encode(data).decode() for name, data in output_images.items() if data
            }
            self._metrics.verdicts.labels(str(result.forged).lower()).inc()
            log_entry |= {"score": result.score, "forged": result.forged}
            self._backend_failing = False
            return LocateResponse(
                **result.summarize(), model=self._localizer.identity, sha256=log_entry["sha256"], **encoded
            )
