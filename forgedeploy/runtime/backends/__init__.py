"""The registry of backends, with one module for each runtime.

A backend module defines `list_candidates(load_options)`, which yields its configurations, fastest first. It may also
define `get_unavailable_reason(device_index)`, which returns why it cannot run on this machine, or None. A module is
imported only when its backend is tried.
"""

from typing import NamedTuple


class BackendRegistration(NamedTuple):
    """The module name and requirements of a backend."""

    module: str
    required_packages: dict[str, str]
    """The modules that the backend imports, each mapped to the package that provides it."""
    on_gpu: bool = False
    needs_checkpoint: bool = False


BACKENDS = {
    "tensorrt": BackendRegistration("tensorrt_backend", {"cuda.bindings": "cuda-bindings"}, on_gpu=True),
    "onnxruntime-cuda": BackendRegistration("onnx_runtime_cuda", {"onnxruntime": "onnxruntime-gpu"}, on_gpu=True),
    "pytorch-fused": BackendRegistration(
        "pytorch_fused", {"torch": "torch", "triton": "triton"}, True, needs_checkpoint=True
    ),
    "openvino": BackendRegistration("openvino_backend", {"openvino": "openvino"}),
    "onnxruntime": BackendRegistration("onnx_runtime", {"onnxruntime": "onnxruntime"}),
    "pytorch": BackendRegistration("pytorch", {"torch": "torch"}, needs_checkpoint=True),
}
"""The backends by name, in the order in which they are tried."""
