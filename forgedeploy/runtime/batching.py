"""Dynamic batching without a timer or a background thread."""

import threading
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from forgedeploy.runtime.backends.base import Backend
from forgedeploy.runtime.outputs import OUTPUT_NAMES, Outputs, select_rows
from forgedeploy.utils.concurrency import ForkSafe


@dataclass
class _Request:
    inputs: np.ndarray
    output_names: Collection[str]
    output: Outputs | BaseException | None = None


class Batcher(ForkSafe):
    """Combines concurrent `infer` calls into batches.

    When the backend has free capacity, a calling thread runs the pending requests, up to one batch. A single caller has
    no added delay, and the batch size grows with the load.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        super().__init__()

    def _reset(self, forked: bool) -> None:
        self._forked = forked
        self._pending: deque[_Request] = deque()
        self._condition = threading.Condition()
        self._in_flight_count, self._max_in_flight = 0, 1 if forked else self._backend.max_in_flight

    def infer(self, inputs: np.ndarray, output_names: Collection[str] = OUTPUT_NAMES) -> Outputs:
        """Return the outputs in `output_names` for the uint8 `inputs` [n, size, size, 3]. This is thread-safe."""
        request = _Request(inputs, output_names)
        with self._condition:
            self._pending.append(request)
        while batch := self._acquire_batch(request):
            try:
                self._run_batch(batch)
            finally:
                with self._condition:
                    self._in_flight_count -= 1
                    self._condition.notify_all()
        if isinstance(request.output, BaseException):
            raise request.output
        assert request.output is not None
        return request.output

    def close(self) -> None:
        """Close the backend after the batches in flight finish, because they still use its memory."""
        with self._condition:
            self._condition.wait_for(lambda: not self._in_flight_count)
            self._backend.close()

    def _acquire_batch(self, request: _Request) -> list[_Request]:
        """Block until a batch can run and return it, or until `request` has its output and return []."""
        with self._condition:
            self._condition.wait_for(
                lambda: request.output is not None or (self._pending and self._in_flight_count < self._max_in_flight)
            )
            if request.output is not None:
                return []
            self._in_flight_count += 1
            batch, row_count = [], 0
            while self._pending and row_count < self._backend.batch_size:
                batch.append(self._pending.popleft())
                row_count += len(batch[-1].inputs)
            return batch

    def _run_batch(self, batch: list[_Request]) -> None:
        try:
            if self._forked:
                self._backend.reset_after_fork()
                self._forked = False
            inputs = batch[0].inputs if len(batch) == 1 else np.concatenate([request.inputs for request in batch])
            output_names = {name for request in batch for name in request.output_names}
            outputs, start = self._backend.submit(inputs, output_names).wait(), 0
            for request in batch:
                request.output = select_rows(outputs, slice(start, start + len(request.inputs)), request.output_names)
                start += len(request.inputs)
        except BaseException as error:
            for request in batch:
                request.output = error
            if not isinstance(error, Exception):
                raise
