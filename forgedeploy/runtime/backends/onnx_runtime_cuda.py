"""The ONNX Runtime backend for CUDA GPUs."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout

import numpy as np

from forgedeploy import hardware
from forgedeploy.errors import BackendError
from forgedeploy.runtime.backends.base import BackendCandidate, LoadOptions, PaddedBackend
from forgedeploy.runtime.backends.onnx_runtime import create_session
from forgedeploy.runtime.bundle import GRAPH
from forgedeploy.utils.telemetry import import_onnxruntime

_CUDA_PROVIDER = "CUDAExecutionProvider"
_BATCH_SIZES = (1, 2, 4, 8, 16)


class OnnxRuntimeCudaBackend(PaddedBackend):
    """Runs the GPU graph with the CUDA execution provider, padding each batch to a fixed size."""

    name = "onnxruntime-cuda"

    def __init__(self, graph: bytes, precision: str, device_index: int) -> None:
        super().__init__(_BATCH_SIZES)
        ort = import_onnxruntime()
        self.precision, self.device = precision, f"cuda:{device_index}"
        self.environment = f"{ort.__version__} {hardware.list_gpus()[device_index]}"
        with redirect_stdout(sys.stderr):  # preload_dlls prints missing libraries, and stdout may contain JSON.
            ort.preload_dlls()
        # The default search runs every convolution algorithm, for each new batch size.
        provider_options = {"device_id": device_index, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
        self._session = create_session(graph, precision, (_CUDA_PROVIDER, provider_options))
        if _CUDA_PROVIDER not in self._session.get_providers():
            raise BackendError("ONNX Runtime could not start CUDA. pip install 'onnxruntime-gpu[cuda,cudnn]'.")

    def _launch(self, batch_size: int, inputs: np.ndarray) -> np.ndarray:
        padded = np.resize(inputs, (batch_size, *inputs.shape[1:]))
        return np.asarray(self._session.run(None, {"images": padded})[0][: len(inputs)])

    def _release(self) -> None:
        self._session = None


def get_unavailable_reason(_device_index: int) -> str | None:
    """Return the remedy if onnxruntime-gpu is not installed, or None."""
    return (
        None
        if hardware.get_package_version("onnxruntime-gpu")
        else "pip install onnxruntime-gpu, instead of onnxruntime"
    )


def list_candidates(load_options: LoadOptions) -> Iterator[BackendCandidate]:
    """Yield the only candidate, which runs the GPU graph at the bundle's precision."""
    bundle = load_options.bundle
    yield BackendCandidate(
        GRAPH,
        OnnxRuntimeCudaBackend.name,
        lambda: OnnxRuntimeCudaBackend(bundle.read(GRAPH), bundle.precision, load_options.device_index),
    )
