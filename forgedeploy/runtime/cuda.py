"""Device memory, streams and CUDA graphs on cuda-bindings. Each is freed by the `resources` stack passed in."""

import ctypes
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from cuda.bindings import runtime as cudart

from forgedeploy.errors import BackendError, GpuMemoryError
from forgedeploy.utils.progress import log

_REMEDIES = {
    "cudaErrorInsufficientDriver": "The NVIDIA driver is missing or too old. Run `forgedeploy doctor` for details.",
    "cudaErrorNoDevice": "No GPU is visible. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.",
    "cudaErrorInvalidDevice": "The device index is invalid. `forgedeploy doctor` lists the available GPUs.",
}


def _check_cuda_result(result: tuple[Any, ...]) -> Any:
    """Raise if the status in a cuda-bindings `result` is an error. Return its first value, or None."""
    status, *values = result
    if status == cudart.cudaError_t.cudaErrorMemoryAllocation:
        raise GpuMemoryError("The GPU is out of memory. Free GPU memory, or build with a smaller --batch.")
    if status != cudart.cudaError_t.cudaSuccess:
        raise BackendError(f"CUDA reports {status.name}. {_REMEDIES.get(status.name, 'Run `forgedeploy doctor`.')}")
    return values[0] if values else None


def _release_resource(release: Callable[[Any], tuple[Any, ...]], handle: Any) -> None:
    """Call `release(handle)` and only log a failure, which must not mask an earlier error or stop the cleanup."""
    if (status := release(handle)[0]) != cudart.cudaError_t.cudaSuccess:
        log.warning("CUDA reports %s while releasing resources.", status.name)


def use_device(device_index: int) -> None:
    """Make `device_index` the current CUDA device of the calling thread."""
    _check_cuda_result(cudart.cudaSetDevice(device_index))


def allocate_device_memory(resources: ExitStack, byte_count: int) -> int:
    """Allocate `byte_count` bytes on the current device and return the address. `resources` frees them."""
    address = _check_cuda_result(cudart.cudaMalloc(max(byte_count, 1)))
    resources.callback(_release_resource, cudart.cudaFree, address)
    return int(address)


def allocate_pinned_array(resources: ExitStack, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Return an array of `shape` and `dtype` in pinned host memory. `resources` frees the memory."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    address = _check_cuda_result(cudart.cudaMallocHost(byte_count))
    resources.callback(_release_resource, cudart.cudaFreeHost, address)
    return np.frombuffer(memoryview((ctypes.c_char * byte_count).from_address(int(address))), dtype).reshape(shape)


class Stream:
    """A non-blocking CUDA stream that `resources` destroys."""

    def __init__(self, resources: ExitStack) -> None:
        self._stream = _check_cuda_result(cudart.cudaStreamCreateWithFlags(cudart.cudaStreamNonBlocking))
        resources.callback(_release_resource, cudart.cudaStreamDestroy, self._stream)
        self.handle = int(self._stream)

    def fill(self, address: int, byte_value: int, byte_count: int) -> None:
        """Enqueue a memset of `byte_count` bytes at the device `address` to `byte_value`."""
        _check_cuda_result(cudart.cudaMemsetAsync(address, byte_value, byte_count, self._stream))

    def upload(self, address: int, host_array: np.ndarray) -> None:
        """Enqueue a copy of `host_array` to the device `address`."""
        copy_kind = cudart.cudaMemcpyKind.cudaMemcpyHostToDevice
        _check_cuda_result(
            cudart.cudaMemcpyAsync(address, host_array.ctypes.data, host_array.nbytes, copy_kind, self._stream)
        )

    def download(self, host_array: np.ndarray, address: int) -> None:
        """Enqueue a copy from the device `address` to `host_array`."""
        copy_kind = cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost
        _check_cuda_result(
            cudart.cudaMemcpyAsync(host_array.ctypes.data, address, host_array.nbytes, copy_kind, self._stream)
        )

    def synchronize(self) -> None:
        """Block until the enqueued work completes, and raise if it failed."""
        _check_cuda_result(cudart.cudaStreamSynchronize(self._stream))

    def drain(self) -> None:
        """Synchronize before releasing resources. A failure is logged instead of raised."""
        _release_resource(cudart.cudaStreamSynchronize, self._stream)

    def capture(self, resources: ExitStack, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Capture the work of `enqueue` as a CUDA graph and return a function that replays it."""
        mode = cudart.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        _check_cuda_result(cudart.cudaStreamBeginCapture(self._stream, mode))
        try:
            enqueue()
        finally:
            capture_result = cudart.cudaStreamEndCapture(self._stream)
            if capture_result[0] == cudart.cudaError_t.cudaSuccess:
                resources.callback(_release_resource, cudart.cudaGraphDestroy, capture_result[1])
        executable = _check_cuda_result(cudart.cudaGraphInstantiate(_check_cuda_result(capture_result), 0))
        resources.callback(_release_resource, cudart.cudaGraphExecDestroy, executable)
        return lambda: _check_cuda_result(cudart.cudaGraphLaunch(executable, self._stream))
