"""The interface that every backend implements."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from forgedeploy.errors import BackendError, ForgedeployError, InvalidOutputError, UsageError
from forgedeploy.metadata import Pooling
from forgedeploy.runtime.golden import GoldenSamples, Infer
from forgedeploy.runtime.outputs import OUTPUT_NAMES, PROBABILITY, Outputs, compute_outputs
from forgedeploy.runtime.profiles import split_batch
from forgedeploy.utils.validation import make_unknown_name_error

if TYPE_CHECKING:
    from forgedeploy.models.network import Network
    from forgedeploy.runtime.bundle import Bundle


@contextmanager
def translate_runtime_errors(backend_name: str) -> Iterator[None]:
    """Convert the exceptions of `backend_name`'s runtime, which have no common base class, to `BackendError`."""
    try:
        yield
    except ForgedeployError:
        raise
    except Exception as error:
        message = str(error).strip()[:600] or type(error).__name__
        raise BackendError(f"{backend_name} failed: {message} Run `forgedeploy doctor`.") from error


WaitForProbabilities = Callable[[], np.ndarray]
"""Blocks until a submitted batch has run, and returns its float32 maps [n, size, size], which the caller owns."""


class PendingBatch:
    """A batch that a backend has accepted. `wait` must be called once, from any thread."""

    def __init__(self, backend: "Backend", wait: WaitForProbabilities, output_names: Collection[str]) -> None:
        self._backend, self._wait, self._output_names = backend, wait, output_names

    def wait(self) -> Outputs:
        """Block until the batch has run, and return the outputs that were requested, which the caller owns."""
        backend = self._backend
        with translate_runtime_errors(backend.name):
            probabilities = self._wait()
        if not np.isfinite(probabilities.max()):
            raise InvalidOutputError(
                f"{backend.name} ({backend.precision}) produced NaN or infinity, so the output is invalid. "
                "Rebuild from a valid checkpoint, with --precision fp32 if this recurs."
            )
        return compute_outputs(probabilities, self._output_names, backend.pooling)


class Backend(ABC):
    """A model loaded in a runtime. At most `max_in_flight` batches may be pending; `Localizer` enforces that."""

    name: str
    precision: str
    """The compute precision on this machine, which can differ from the stored precision."""
    pooling: Pooling = "logits"
    """How the model's score is computed from its map. `Localizer` sets it from the model's metadata."""
    device = "cpu"
    environment = ""
    """A description of the library, driver and hardware."""
    batch_size = 1
    """The number of inputs that saturates the device."""
    max_in_flight = 1
    """The number of batches that may run concurrently, so that the next batch uses the previous one's idle time."""
    batch_sizes: Sequence[int] = (1,)
    """Batch sizes, in ascending order, that together exercise every compiled variant."""

    _golden: tuple[GoldenSamples, float] | None = None
    _closed = False

    @abstractmethod
    def _submit(self, inputs: np.ndarray) -> WaitForProbabilities:
        """Start inference on the contiguous `inputs`."""

    def start(self, golden: GoldenSamples, tolerance: float) -> None:
        """Check single-image inference against `golden` within `tolerance`, and close the backend if that fails.

        Every other compiled variant is checked before its first use.
        """
        self._golden = golden, tolerance
        try:
            with translate_runtime_errors(self.name):
                self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        self._check_golden_outputs(lambda inputs: self._submit(inputs)())

    def _check_golden_outputs(self, infer: Infer, batch_size: int | None = None) -> None:
        if self._golden:
            golden, tolerance = self._golden
            golden.check(infer, batch_size, tolerance, f"{self.name} ({self.precision})")

    def submit(self, inputs: np.ndarray, output_names: Collection[str] = OUTPUT_NAMES) -> PendingBatch:
        """Start computing `output_names` for the uint8 `inputs` [n, size, size, 3].

        `inputs` must not change until the returned batch's `wait` returns.
        """
        if self._closed:
            raise UsageError("This model has been closed. Load it again.")
        for name in output_names:
            if name not in OUTPUT_NAMES:
                raise make_unknown_name_error("output", name, OUTPUT_NAMES)
        with translate_runtime_errors(self.name):
            return PendingBatch(self, self._submit(np.ascontiguousarray(inputs)), output_names)

    def infer(self, inputs: np.ndarray) -> np.ndarray:
        """Submit `inputs`, wait, and return the probability maps alone."""
        return self.submit(inputs, [PROBABILITY]).wait()[PROBABILITY]

    def list_int8_layers(self) -> list[str] | None:
        """Return the runtime's names for the layers that it computes in INT8, or None if it cannot report them."""
        return None

    def profile_layers(self, inputs: np.ndarray, run_count: int) -> dict[tuple[str, str], float]:
        """Return the total milliseconds over `run_count` runs on `inputs`, by the runtime's (layer name, type)."""
        raise UsageError(f"{self.name} reports no per-layer timings. Profile another --backend.")

    def reset_after_fork(self) -> None:
        """Reset the state in a forked child process, which inherits none of its parent's threads."""
        if self.device != "cpu":
            raise UsageError("CUDA cannot be used after a fork. Load the model in each process after it starts.")

    def close(self) -> None:
        """Release the backend's memory immediately."""
        self._closed = True
        self._release()

    def _release(self) -> None:  # noqa: B027
        """Release the runtime's resources. An override must be idempotent."""


class BlockingBackend(Backend):
    """A backend whose runtime has only a blocking call, so that a batch has already run when `submit` returns."""

    @abstractmethod
    def _run(self, inputs: np.ndarray) -> np.ndarray:
        """Return the probability maps for `inputs`."""

    def _submit(self, inputs: np.ndarray) -> WaitForProbabilities:
        probabilities = self._run(inputs)
        return lambda: probabilities


class PaddedBackend(BlockingBackend):
    """A GPU backend that runs only at the fixed `batch_sizes`, each of which has separate kernels.

    It runs one batch at a time, while the CPU computes the previous batch's scores.
    """

    max_in_flight = 2

    def __init__(self, batch_sizes: Sequence[int]) -> None:
        self.batch_sizes, self.batch_size = batch_sizes, batch_sizes[-1]
        self._verified_batch_sizes: set[int] = set()
        self._launch_lock = threading.Lock()

    @abstractmethod
    def _launch(self, batch_size: int, inputs: np.ndarray) -> np.ndarray:
        """Return a probability map for each of `inputs`, which has at most `batch_size` rows."""

    def _get_verified_launcher(self, batch_size: int) -> Infer:
        if batch_size not in self._verified_batch_sizes:
            self._check_golden_outputs(partial(self._launch, batch_size), batch_size)
            self._verified_batch_sizes.add(batch_size)
        return partial(self._launch, batch_size)

    def _start(self) -> None:
        self._get_verified_launcher(self.batch_sizes[0])

    def _run(self, inputs: np.ndarray) -> np.ndarray:
        with self._launch_lock:
            outputs = [
                self._get_verified_launcher(batch_size)(inputs[rows])
                for rows, batch_size in split_batch(len(inputs), self.batch_sizes)
            ]
        return outputs[0] if len(outputs) == 1 else np.concatenate(outputs)  # A copy can outlast the inference.


class LoadOptions(NamedTuple):
    """The model and device that a backend is requested to load."""

    bundle: "Bundle"
    device_index: int = 0
    load_network: "Callable[[], Network] | None" = None
    """Returns the network, if the model is a checkpoint. The files of `bundle` are then exported lazily."""
    for_verification: bool = False
    """Whether to include candidates that have not passed the parity check, or that previously failed here."""


class BackendCandidate(NamedTuple):
    """A backend configuration that may be able to run a model."""

    artefact: str
    backend: str
    create: Callable[[], Backend]
    optional: bool = False
    """Whether this is a faster variant of the next candidate. If so, a parity failure only disables it."""
    precision: str | None = None
    """The precision whose golden tolerance applies, if it differs from the bundle's."""
    parity_cache_key: tuple[str, ...] | None = None
    """The cache key under which the result of the full parity check is stored, as b"yes" or b"no"."""
    is_reference: bool = False
    """Whether this backend produces the golden outputs, in which case they cannot check it."""
