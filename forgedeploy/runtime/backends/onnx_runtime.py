"""The ONNX Runtime backend for CPUs."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from forgedeploy import hardware
from forgedeploy.runtime.backends.base import BackendCandidate, BlockingBackend, LoadOptions
from forgedeploy.runtime.bundle import CPU_GRAPH
from forgedeploy.runtime.precisions import PRECISIONS
from forgedeploy.utils.concurrency import get_cpu_count
from forgedeploy.utils.telemetry import import_onnxruntime

_LOG_SEVERITY_ERROR = 3


def create_session(
    graph: bytes, precision: str, *accelerators: tuple[str, dict[str, Any]], profile_prefix: str = ""
) -> Any:
    """Return an inference session for the ONNX `graph` that never falls back to another provider at run time.

    `accelerators` are (provider, options) pairs that take priority over the CPU. A non-empty `profile_prefix` enables
    profiling to a file with that prefix.
    """
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    options.log_severity_level = _LOG_SEVERITY_ERROR
    options.enable_profiling, options.profile_file_prefix = bool(profile_prefix), profile_prefix
    options.intra_op_num_threads = get_cpu_count()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Decoding needs the cores between runs.
    # Fusing MatMul and Add into Gemm hides a quantized layer from the INT8 kernels.
    disabled_optimizers = ["MatMulAddFusion"] if PRECISIONS[precision].quantized else []
    providers = [*accelerators, "CPUExecutionProvider"]
    return ort.InferenceSession(
        graph, options, providers, disabled_optimizers=disabled_optimizers, enable_fallback=False
    )


def profile_session(
    open_session: Callable[..., Any], inputs: np.ndarray, run_count: int
) -> dict[tuple[str, str], float]:
    """Implement `Backend.profile_layers` with a new session from `open_session`, excluding one warm-up run."""
    with tempfile.TemporaryDirectory() as directory:
        session = open_session(profile_prefix=str(Path(directory, "trace")))
        for _ in range(1 + run_count):
            session.run(None, {"images": inputs})
        events = json.loads(Path(session.end_profiling()).read_bytes())
    warm_up_end = min(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
    layer_times: dict[tuple[str, str], float] = defaultdict(float)
    for event in events:
        if event["name"].endswith("_kernel_time") and event["ts"] >= warm_up_end:
            layer_times[event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]] += event["dur"] / 1000
    return layer_times


class OnnxRuntimeBackend(BlockingBackend):
    """Runs the CPU graph in ONNX Runtime, one image at a time."""

    name = "onnxruntime"

    def __init__(self, read_graph: Callable[[], bytes], precision: str) -> None:
        self._open_session = lambda **options: create_session(read_graph(), precision, **options)
        self.precision, self._session = precision, self._open_session()
        self.environment = f"{import_onnxruntime().__version__} {hardware.get_cpu_name()}"

    def _run(self, inputs: np.ndarray) -> np.ndarray:
        return np.concatenate([self._session.run(None, {"images": image[None]})[0] for image in inputs])

    def profile_layers(self, inputs: np.ndarray, run_count: int) -> dict[tuple[str, str], float]:
        return profile_session(self._open_session, inputs, run_count)

    def _release(self) -> None:
        self._session = None


def list_candidates(load_options: LoadOptions) -> Iterator[BackendCandidate]:
    """Yield the only candidate, which computes in INT8 for a quantized bundle and otherwise in FP32."""
    bundle = load_options.bundle
    compute_precision = "int8" if PRECISIONS[bundle.precision].quantized else "fp32"
    yield BackendCandidate(
        CPU_GRAPH, OnnxRuntimeBackend.name, lambda: OnnxRuntimeBackend(bundle.readers[CPU_GRAPH], compute_precision)
    )
