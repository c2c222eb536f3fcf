"""The OpenVINO backend for CPUs."""

import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from forgedeploy import hardware
from forgedeploy.errors import InvalidOutputError
from forgedeploy.runtime.backends.base import Backend, BackendCandidate, LoadOptions, WaitForProbabilities
from forgedeploy.runtime.backends.openvino_int8 import convert_matmuls_to_convolutions
from forgedeploy.runtime.bundle import CPU_GRAPH, Bundle
from forgedeploy.runtime.golden import Infer
from forgedeploy.runtime.precisions import PRECISIONS
from forgedeploy.utils import cache
from forgedeploy.utils.concurrency import get_cpu_count, get_thread_limit
from forgedeploy.utils.progress import log
from forgedeploy.utils.telemetry import import_openvino

_INPUTS_PER_STREAM = 4
_MAX_STREAM_ATTEMPTS = 3
_FORK_DELAY_SECONDS = 0.02


@functools.cache
def _register_fork_delay() -> None:
    """Delay each fork, because OpenVINO's threads hold locks briefly after an inference.

    A child process that is forked in that interval would inherit locks that are never released.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=functools.partial(time.sleep, _FORK_DELAY_SECONDS))


def _create_core(ov: Any) -> Any:
    """Return an OpenVINO core whose CPU plugin was loaded on a short-lived thread.

    The plugin installs an alternate signal stack on the loading thread and frees it with the core. If that thread
    outlived the core, its next signal would crash the process.
    """
    core = ov.Core()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(core.get_versions, "CPU").result()
    return core


def _run_request(request: Any, inputs: np.ndarray) -> np.ndarray:
    return np.asarray(request.infer(inputs)[0])


class _Streams:
    """A thread pool with one infer request per thread and a shared input queue.

    OpenVINO assigns an asynchronous request to any idle stream, so a check could not be sure to cover every stream. A
    synchronous request runs on the stream that belongs to the calling thread.
    """

    def __init__(self, compiled_model: Any) -> None:
        stream_count, self._thread_local = (
            compiled_model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS"),
            threading.local(),
        )
        self._requests = [compiled_model.create_infer_request() for _ in range(stream_count)]
        self._pool = ThreadPoolExecutor(stream_count, thread_name_prefix="forgedeploy-stream")

    def start(self, verify: Callable[[Infer], np.ndarray]) -> list[np.ndarray]:
        """Bind a request to each thread, run `verify` on it, and return the outputs."""
        barrier = threading.Barrier(len(self._requests), timeout=60)

        def initialize_thread(request: Any) -> np.ndarray:
            self._thread_local.request = request
            barrier.wait()
            return verify(functools.partial(_run_request, request))

        return list(self._pool.map(initialize_thread, self._requests))

    def submit(self, inputs: np.ndarray) -> WaitForProbabilities:
        """Queue each row of `inputs` for the next idle stream."""
        probabilities = np.empty(inputs.shape[:3], np.float32)

        def infer_row(row: int) -> None:
            probabilities[row] = _run_request(self._thread_local.request, inputs[row, None])[0]

        completions = self._pool.map(infer_row, range(len(inputs)))

        def wait() -> np.ndarray:
            list(completions)
            return probabilities

        return wait

    def close(self) -> None:
        self._pool.shutdown()


class OpenVinoBackend(Backend):
    """Runs a single input on all cores, and multiple inputs on one stream each, which needs no synchronization.

    The graph is compiled once, and the streams import the compiled blob. Separate compilations would fuse different
    layers and round differently, so an image's score would depend on the rest of its batch.
    """

    name = "openvino"

    def __init__(self, read_graph: Callable[[], bytes], digest: str, int8: bool, bf16: bool) -> None:
        self._ov = import_openvino()
        self._core = _create_core(self._ov)
        _register_fork_delay()
        self._float_type = "bf16" if bf16 else "f32"
        self.precision = "int8+" * int8 + ("bf16" if bf16 else "fp32")
        self.environment = _describe_environment()
        self.batch_size = min(_INPUTS_PER_STREAM * get_cpu_count(), 64)
        self.batch_sizes = (1, 2) if get_cpu_count() > 1 else (1,)
        self.max_in_flight = min(2, get_cpu_count())
        self._streams: _Streams | None = None
        self._needs_stream_setup = get_cpu_count() > 1
        self._lock, self._pending_tokens = threading.Lock(), set[object]()
        self._latency_request = self._compile(
            read_graph, digest, int8 and hardware.is_x86_without_vnni()
        ).create_infer_request()

    def _get_config(self, hint: str) -> dict[str, object]:
        return {
            "PERFORMANCE_HINT": hint,
            "INFERENCE_PRECISION_HINT": self._float_type,
            "ENABLE_CPU_PINNING": False,
            "INFERENCE_NUM_THREADS": get_thread_limit() or 0,
        }

    def _compile(self, read_graph: Callable[[], bytes], digest: str, as_convolutions: bool) -> Any:
        cache_key = self.name, digest, self.environment, str(get_cpu_count()), self.precision, str(as_convolutions)
        if blob := cache.read_entry(*cache_key):
            self._blob = np.asarray(blob)  # An imported model keeps reading its weights from this buffer.
            with suppress(RuntimeError):
                return self._import_model("LATENCY")
        full_model = self._core.read_model(read_graph())
        # Drop the score output, because `compute_image_score` computes the score.
        model = self._ov.Model(full_model.get_results()[:1], full_model.get_parameters())
        if as_convolutions:
            convert_matmuls_to_convolutions(self._ov, model)
        self._blob = np.asarray(
            self._core.compile_model(model, "CPU", self._get_config("LATENCY")).export_model().getbuffer()
        )
        cache.write_entry(*cache_key, content=self._blob.data)
        return self._import_model("LATENCY")

    def _import_model(self, hint: str, **properties: object) -> Any:
        blob = self._ov.Tensor(self._blob, shared_memory=True)
        return self._core.import_model(blob, "CPU", self._get_config(hint) | properties)

    def _verify_outputs(self, infer: Infer) -> np.ndarray:
        """Run the golden check on `infer` and return the outputs that passed it."""
        outputs = []

        def infer_and_record(inputs: np.ndarray) -> np.ndarray:
            outputs.append(infer(inputs))
            return outputs[-1]

        self._check_golden_outputs(infer_and_record)
        return np.array(outputs)

    def _create_verified_streams(self) -> _Streams | None:
        """Return streams that all pass the golden check with identical outputs, or None if every attempt fails.

        OpenVINO initializes the streams concurrently, and the first attempt in a process often yields a faulty one. Its
        error can be within the golden tolerance, but correct streams are bitwise identical.
        """
        for _ in range(_MAX_STREAM_ATTEMPTS):
            streams = _Streams(self._import_model("THROUGHPUT"))
            with suppress(InvalidOutputError):
                first_output, *other_outputs = streams.start(self._verify_outputs)
                if all(np.array_equal(first_output, output) for output in other_outputs):
                    return streams
            streams.close()
            log.debug("An OpenVINO stream produced an incorrect output for the golden sample.")
        log.warning("Not all OpenVINO streams pass the golden check. Processing one image at a time.")
        return None

    def _submit(self, inputs: np.ndarray) -> WaitForProbabilities:
        self._pending_tokens.add(token := object())
        try:
            wait_for_runtime = self._dispatch(inputs, len(inputs) > 1 or len(self._pending_tokens) > 1)
        except BaseException:
            self._pending_tokens.discard(token)
            raise

        def wait() -> np.ndarray:
            try:
                return wait_for_runtime()
            finally:
                self._pending_tokens.discard(token)

        return wait

    def _dispatch(self, inputs: np.ndarray, has_multiple_inputs: bool) -> WaitForProbabilities:
        """Queue `inputs` for the streams if `has_multiple_inputs`. Otherwise run them now, on all cores."""
        if has_multiple_inputs and self._needs_stream_setup:
            with self._lock:
                if self._needs_stream_setup:
                    self._streams, self._needs_stream_setup = self._create_verified_streams(), False
        if has_multiple_inputs and self._streams:
            return self._streams.submit(inputs)
        with self._lock:
            probabilities = np.concatenate([_run_request(self._latency_request, image[None]) for image in inputs])
        return lambda: probabilities

    def list_int8_layers(self) -> list[str]:
        layers = [
            node.get_rt_info() for node in self._latency_request.get_compiled_model().get_runtime_model().get_ops()
        ]
        return [
            layer["originalLayersNames"].astype(str)
            for layer in layers
            if layer["layerType"].astype(str) in ("Convolution", "FullyConnected", "MatMul")
            and layer["runtimePrecision"].astype(str) in ("u8", "i8")
        ]

    def profile_layers(self, inputs: np.ndarray, run_count: int) -> dict[tuple[str, str], float]:
        request = self._import_model("LATENCY", PERF_COUNT=True).create_infer_request()
        for _ in range(5 * run_count):  # The counters are running means, so extra runs dilute the cold run.
            request.infer(inputs)
        layers = request.profiling_info
        return {
            (layer.node_name, layer.node_type): 1000 * run_count * layer.real_time.total_seconds() for layer in layers
        }

    def reset_after_fork(self) -> None:
        """Disable streams in a forked child, because creating them acquires more of OpenVINO's inherited locks."""
        # Keep a reference, because destroying the streams would join threads that do not exist in the child.
        self._inherited_streams, self._streams = self._streams, None
        self._lock, self._needs_stream_setup = threading.Lock(), False

    def _release(self) -> None:
        if self._streams:
            self._streams.close()
        self._latency_request = self._streams = None
        self._blob = np.empty(0, np.uint8)


def _describe_environment() -> str:
    return f"{hardware.get_package_version('openvino')} {hardware.get_cpu_name()}"


def _is_verified_in_bf16(bundle: Bundle) -> bool:
    checks = bundle.report.get("checks", ())
    return any(check["status"] == "verified" and "bf16" in (check["precision"] or "") for check in checks)


def list_candidates(load_options: LoadOptions) -> Iterator[BackendCandidate]:
    """Yield a BF16 candidate where it is allowed, then an FP32 candidate.

    BF16 requires that the bundle passed the full parity check in BF16, at build time or by `verify` on this machine.
    """
    bundle, precision = load_options.bundle, PRECISIONS[load_options.bundle.precision]
    create = functools.partial(
        OpenVinoBackend, bundle.readers[CPU_GRAPH], bundle.get_digest(CPU_GRAPH), precision.quantized
    )
    if precision.uses_fp16 and bundle.allow_bf16 and hardware.has_cpu_bf16():
        cache_key = "passed the gate in BF16", bundle.get_digest(CPU_GRAPH), _describe_environment()
        local_result = cache.read_entry(*cache_key)
        is_verified = local_result == b"yes" if local_result else _is_verified_in_bf16(bundle)
        if load_options.for_verification or is_verified:
            yield BackendCandidate(
                CPU_GRAPH,
                OpenVinoBackend.name,
                functools.partial(create, bf16=True),
                optional=True,
                parity_cache_key=cache_key,
            )
        elif not local_result:
            log.info(
                "This CPU has BF16, which is faster. "
                "`forgedeploy verify BUNDLE --checkpoint FILE --data DIR` verifies and enables it."
            )
    yield BackendCandidate(CPU_GRAPH, OpenVinoBackend.name, functools.partial(create, bf16=False))
