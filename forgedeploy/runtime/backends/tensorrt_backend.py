"""The backend for classic TensorRT and TensorRT-RTX."""

import hashlib
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np

from forgedeploy import hardware
from forgedeploy.errors import BackendError, GpuMemoryError
from forgedeploy.runtime import cuda
from forgedeploy.runtime.backends.base import (
    Backend,
    BackendCandidate,
    LoadOptions,
    WaitForProbabilities,
    translate_runtime_errors,
)
from forgedeploy.runtime.bundle import GRAPH, PLAN, PLUGIN_PLAN
from forgedeploy.runtime.precisions import PRECISIONS
from forgedeploy.runtime.profiles import as_profiles, split_batch
from forgedeploy.runtime.trt_builder import build_plan, get_build_target, get_plugin_unavailable_reason
from forgedeploy.runtime.trt_engine import Engine, ExecutionSlot, SlotLaunch
from forgedeploy.runtime.trt_library import TensorRtLibrary, select_runtime_library
from forgedeploy.utils import cache
from forgedeploy.utils.progress import log

_SLOT_COUNT = 2


class TensorRtBackend(Backend):
    """Runs a TensorRT plan.

    Consecutive batches, and the parts of a batch above the maximum size, alternate between two execution slots, so that
    copies overlap with computation.
    """

    name = "tensorrt"
    max_in_flight = _SLOT_COUNT

    def __init__(
        self,
        library: TensorRtLibrary,
        plan: bytes | memoryview,
        precision: str,
        device_index: int,
        plugins: bool = False,
    ) -> None:
        self.precision, self.device = precision, f"cuda:{device_index}"
        self.environment = f"{library.title} {hardware.list_gpus()[device_index]} plugins={plugins}"
        self._engine = Engine(library, device_index, plugins)
        self._finalize = weakref.finalize(self, self._engine.release)
        try:
            self._engine.load(plan, hashlib.sha256(plan).hexdigest())
        except BaseException:
            self._release()
            raise
        self._lock = threading.Lock()
        self._slot_index = 0
        self.batch_size = max(self._engine.profile_indices)
        self.batch_sizes = [*self._engine.profile_indices, _SLOT_COUNT * self.batch_size]

    @contextmanager
    def _use_engine(self) -> Iterator[None]:
        """Give the calling thread the engine. After a failure, reset it so that each batch size is checked again."""
        with self._lock:
            cuda.use_device(self._engine.device_index)
            try:
                yield
            except BaseException:
                self._reset_slots()
                raise

    def _reset_slots(self) -> None:
        for slot in self._engine.slots:
            with suppress(BackendError):
                slot.finish()  # Another batch may be waiting for it.
            slot.reset_contexts()

    def _acquire_slot(self, batch_size: int) -> ExecutionSlot:
        """Return an idle slot that is prepared for `batch_size`: the first if it is idle, and else the next in turn."""
        is_first_busy = bool(self._engine.slots) and self._engine.slots[0].is_busy
        self._slot_index = (self._slot_index + 1) % _SLOT_COUNT if is_first_busy else 0
        (slot := self._engine.get_slot(self._slot_index)).finish()
        if batch_size not in slot.launchers:
            slot.prepare(batch_size)
            self._check_golden_outputs(partial(slot.run, batch_size), batch_size)
            self._engine.save_runtime_cache()
        return slot

    def _start(self) -> None:
        with self._use_engine():
            self._acquire_slot(self.batch_sizes[0])

    def _submit(self, inputs: np.ndarray) -> WaitForProbabilities:
        probabilities = np.empty(inputs.shape[:3], np.float32)
        with self._use_engine():
            launches = [
                self._acquire_slot(batch_size).start(batch_size, inputs[rows], probabilities[rows])
                for rows, batch_size in split_batch(len(inputs), list(self._engine.profile_indices))
            ]
        return partial(self._wait, launches, probabilities)

    def _wait(self, launches: list[SlotLaunch], probabilities: np.ndarray) -> np.ndarray:
        """Wait for `launches` without the engine's lock, so that the next batch can be submitted meanwhile."""
        try:
            cuda.use_device(self._engine.device_index)
            for launch in launches:
                launch.wait()
        except BaseException:
            with self._lock:
                self._reset_slots()
            raise
        return probabilities

    def profile_layers(self, inputs: np.ndarray, run_count: int) -> dict[tuple[str, str], float]:
        with self._use_engine():
            (slot := self._acquire_slot(self.batch_sizes[0])).run(self.batch_sizes[0], inputs)
            return slot.profile_layers(self.batch_sizes[0], run_count)

    def _release(self) -> None:
        self._finalize()


def get_unavailable_reason(device_index: int) -> str | None:
    """Return why no TensorRT library can run on `device_index`, with the remedy, or None."""
    return library_or_reason if isinstance(library_or_reason := select_runtime_library(device_index), str) else None


def list_candidates(load_options: LoadOptions) -> Iterator[BackendCandidate]:
    """Yield the bundle's plans that match this library and GPU, then a locally built plan if one may be needed."""
    bundle, device_index = load_options.bundle, load_options.device_index
    library = select_runtime_library(device_index)
    assert isinstance(library, TensorRtLibrary)

    def load_bundled_plan(name: str) -> Backend:
        return TensorRtBackend(library, bundle.read(name), bundle.precision, device_index, plugins=name == PLUGIN_PLAN)

    build_target, has_matching_plan = get_build_target(library, device_index), False
    for name in (PLUGIN_PLAN, PLAN):
        metadata = bundle.report.get("engines", {}).get(name, {})
        if name not in bundle.readers or any(metadata.get(key, value) != value for key, value in build_target.items()):
            continue
        if name == PLUGIN_PLAN and get_plugin_unavailable_reason(device_index):
            continue
        # A plan that does not record its target GPU is tried as an optional candidate.
        has_full_target = build_target.keys() <= metadata.keys()
        has_matching_plan = has_full_target and name == PLAN
        yield BackendCandidate(
            name, TensorRtBackend.name, partial(load_bundled_plan, name), optional=not has_full_target
        )
    if not has_matching_plan:  # Otherwise the same builder would only reproduce the same plan.
        yield _create_rebuild_candidate(library, load_options)


def _create_rebuild_candidate(library: TensorRtLibrary, load_options: LoadOptions) -> BackendCandidate:
    """Return a candidate that builds a plan on this machine.

    The plan is cached once it passes the golden check. Otherwise the failure is cached, so no build is repeated.
    """
    bundle, device_index = load_options.bundle, load_options.device_index
    cache_key = bundle.get_digest(GRAPH), repr(bundle.profiles), library.title, str(hardware.list_gpus()[device_index])

    def create_backend() -> Backend:
        if plan := cache.read_entry("plan", *cache_key):
            return TensorRtBackend(library, plan, bundle.precision, device_index)
        if not load_options.for_verification and (cached_failure := cache.read_entry("no plan", *cache_key)):
            raise BackendError(
                f"{bytes(cached_failure).decode()} This failure is cached from a previous attempt; "
                "`forgedeploy verify` tries again."
            )
        log.warning("There is no plan for this GPU and %s yet. Building one.", library.title)
        content = None
        try:
            with translate_runtime_errors(TensorRtBackend.name):
                content = build_plan(library, bundle.read(GRAPH), as_profiles(bundle.profiles), device_index).content
                backend = TensorRtBackend(library, content, bundle.precision, device_index)
            backend.start(bundle.golden, PRECISIONS[bundle.precision].golden_tolerance)
        except GpuMemoryError:
            if content:  # The plan is not at fault, and the next load checks it.
                cache.write_entry("plan", *cache_key, content=content)
            raise
        except BackendError as error:
            cache.write_entry("no plan", *cache_key, content=str(error).encode())
            raise
        cache.write_entry("plan", *cache_key, content=content)
        return backend

    return BackendCandidate(GRAPH, TensorRtBackend.name, create_backend)
