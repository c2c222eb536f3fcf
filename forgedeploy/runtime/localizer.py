"""The backend-independent inference API, from image sources to results."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from operator import itemgetter
from typing import Literal, NamedTuple, Self, cast, overload

import numpy as np

from forgedeploy.errors import ImageError, UsageError
from forgedeploy.images.header import EncodedSource, ImageSource, Page
from forgedeploy.images.lazy_image import LazyImage, open_lazy_image
from forgedeploy.images.memory_budget import snapshot_source
from forgedeploy.images.reader import read_encoded_image
from forgedeploy.metadata import DataLineage, ModelMetadata
from forgedeploy.runtime.backends.base import Backend
from forgedeploy.runtime.batching import Batcher
from forgedeploy.runtime.outputs import OUTPUT_NAMES, SCORE, Outputs, select_rows
from forgedeploy.runtime.result import Result, create_result
from forgedeploy.runtime.tiled_inference import infer_with_tiles
from forgedeploy.utils.concurrency import get_cpu_count, map_in_chunks
from forgedeploy.utils.validation import validate_range

MAX_THREADS = 128


class _PreparedImage(NamedTuple):
    height: int
    width: int
    network_input: np.ndarray | None = None
    outputs: Outputs | None = None
    """Set instead of `network_input` for a tiled image, whose tiles are run while its pixels are in memory."""


class Localizer:
    """Locates forgeries in images. It is thread-safe, and concurrent calls are batched together."""

    def __init__(
        self, backend: Backend, card: ModelMetadata, identity: str = "", lineage: DataLineage | None = None
    ) -> None:
        self.backend, self.card, self.identity, self.lineage = backend, card, identity, lineage or DataLineage()
        backend.pooling = card.pooling
        self._batcher = Batcher(backend)

    def with_threshold(self, threshold: float | None) -> "Localizer":
        """Return a copy that flags scores above `threshold`. Both share the backend, so closing either closes both."""
        localizer = copy.copy(self)
        localizer.card = self.card.with_threshold(threshold and validate_range("threshold", threshold, 0, 1))
        return localizer

    def locate(self, source: ImageSource | LazyImage, page: int | None = None, *, score_only: bool = False) -> Result:
        """Return the result for `source`: a path, bytes, a binary file, a PIL image or an RGB uint8 array.

        A file with several images needs `page`, which is 1-based. With `score_only`, the result holds no map.
        """
        if hasattr(source, "read"):
            source = read_encoded_image(cast(EncodedSource, source))  # A pipe or a network stream cannot seek.
        source = source if page is None else Page(cast(EncodedSource, source), page)
        if isinstance(result := self.locate_batch([source], score_only=score_only)[0], ImageError):
            raise result
        return result

    @overload
    def locate_many(
        self, sources: Iterable[ImageSource], errors: Literal["raise"] = ..., *, score_only: bool = ...
    ) -> Iterator[Result]: ...
    @overload
    def locate_many(
        self, sources: Iterable[ImageSource], errors: Literal["return"], *, score_only: bool = ...
    ) -> Iterator[Result | ImageError]: ...
    def locate_many(
        self, sources: Iterable[ImageSource], errors: str = "raise", *, score_only: bool = False
    ) -> Iterator[Result | ImageError]:
        """Yield results in the order of `sources`. With `errors="return"`, an invalid image yields its error."""
        if isinstance(sources, str | bytes | bytearray) or errors not in ("raise", "return"):
            raise UsageError(
                'locate_many needs an iterable of images as sources, and errors="raise" or "return"; '
                f"got sources of type {type(sources).__name__} and errors={errors!r}."
            )

        def snapshot_if_reusable(source: ImageSource) -> tuple[ImageSource | ImageError, float]:
            """Snapshot `source`, because a generator may reuse its buffer or file as soon as it is advanced."""
            if isinstance(sources, list | tuple) and not hasattr(source, "read"):
                return source, 0
            try:
                return snapshot_source(source)
            except ImageError as error:
                return error, 0

        def iter_results() -> Iterator[Result | ImageError]:
            results = map_in_chunks(
                lambda chunk: self.locate_batch([source for source, _ in chunk], score_only=score_only),
                map(snapshot_if_reusable, sources),
                self.chunk_thread_count,
                self.backend.batch_size,
                itemgetter(1),
            )
            with closing(results):
                for result in results:
                    if isinstance(result, ImageError) and errors == "raise":
                        raise result
                    yield result

        return iter_results()

    def locate_batch(
        self, sources: Sequence[ImageSource | LazyImage | ImageError], *, score_only: bool = False
    ) -> list[Result | ImageError]:
        """Return a result for each of `sources`, using the calling thread. Every image is located by this method.

        An invalid image produces its `ImageError`, and an `ImageError` in `sources` is passed through. A caller that
        also needs an image's pixels opens it as a `LazyImage`, so that it is decoded only once.
        """
        output_names = (SCORE,) if score_only else OUTPUT_NAMES
        images = list(map(self._prepare_image, sources))
        inputs = [
            image.network_input
            for image in images
            if isinstance(image, _PreparedImage) and image.network_input is not None
        ]
        batch_outputs: Outputs = {}
        if inputs:  # A single input needs no copy.
            batch_outputs = self._batcher.infer(inputs[0][None] if len(inputs) == 1 else np.stack(inputs), output_names)
        results: list[Result | ImageError] = []
        next_row = 0
        for image in images:
            if isinstance(image, ImageError):
                results.append(image)
                continue
            outputs, row = (image.outputs, 0) if image.outputs else (batch_outputs, next_row)
            next_row += not image.outputs
            outputs = select_rows(outputs, slice(row, row + 1), output_names)
            results.append(create_result(outputs, image.height, image.width, self.card))
        return results

    def _prepare_image(self, source: ImageSource | LazyImage | ImageError) -> _PreparedImage | ImageError:
        if isinstance(source, ImageError):
            return source
        preprocessing = self.card.preprocessing
        try:
            with (
                nullcontext(source) if isinstance(source, LazyImage) else open_lazy_image(source, preprocessing)
            ) as image:
                if preprocessing.tiled and max(image.height, image.width) > preprocessing.size:
                    outputs = infer_with_tiles(image, self.card, self._batcher.infer)
                    return _PreparedImage(image.height, image.width, outputs=outputs)
                return _PreparedImage(image.height, image.width, image.get_network_input(preprocessing))
        except ImageError as error:
            return error

    def warm_up(self, *batch_sizes: int) -> None:
        """Compile for `batch_sizes` now instead of on first use. The default is all of the backend's batch sizes."""
        size = self.card.preprocessing.size
        # Start with the largest batch size, so that buffers are allocated only once.
        for batch_size in batch_sizes or reversed(self.backend.batch_sizes):
            self._batcher.infer(np.zeros((batch_size, size, size, 3), np.uint8))

    @property
    def thread_count(self) -> int:
        """The number of concurrent callers that saturates the backend: one batch runs while the next is prepared."""
        return 2 if self.card.preprocessing.tiled else min(2 * self.backend.batch_size, MAX_THREADS)

    @property
    def chunk_thread_count(self) -> int:
        """The number of concurrent callers of `locate_batch` that saturates the backend.

        A few threads fill a GPU's batches with little contention. On a CPU, slow inference keeps their chunks short.
        """
        return self.thread_count if self.backend.device == "cpu" else min(self.thread_count, get_cpu_count() + 1)

    def close(self) -> None:
        """Wait for the batches in flight, then release the backend."""
        self._batcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
