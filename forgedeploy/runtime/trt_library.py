"""Select the TensorRT library for a GPU, and capture its log messages."""

import importlib
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from forgedeploy import hardware
from forgedeploy.errors import BackendError, GpuMemoryError, UsageError
from forgedeploy.runtime.gpu_support import CLASSIC, LIBRARY_TITLES, MIN_DRIVER_VERSIONS, RTX, get_gpu_family

_MIN_VERSIONS = {CLASSIC: (10, 3), RTX: (1, 7)}
_LIBRARY_CHOICES = {"auto": (CLASSIC, RTX), "classic": (CLASSIC,), "rtx": (RTX,)}


class LogCapture:
    """The errors and layer descriptions that TensorRT logs during one operation."""

    def __init__(self, operation: str) -> None:
        self.errors: list[str] = []
        self.layers: list[str] = []
        self._operation = operation

    def check(self, succeeded: object = True) -> None:
        """Raise unless `succeeded` is true and no error was logged. A call can log an error and still return True."""
        if succeeded and not self.errors:
            return
        message = f"TensorRT could not {self._operation}. {' '.join(self.errors[:3])[:600]}".strip()
        if re.search("out ?of ?memory", message, re.IGNORECASE):
            raise GpuMemoryError(f"{message} Free GPU memory, or build with a smaller --batch.")
        raise BackendError(f"{message} Run `forgedeploy doctor`, or choose another --backend.")


class TensorRtLibrary:
    """A TensorRT module and its logger. Create one per module and process: TensorRT retains the first logger."""

    def __init__(self, name: str) -> None:
        trt: Any = importlib.import_module(name)
        self.trt, self.name, self.title = trt, name, f"{name} {trt.__version__}"
        self.version = tuple(map(int, trt.__version__.split(".")[:2]))
        log_captures: dict[int, LogCapture] = {}

        class TensorRtLogger(trt.ILogger):
            def log(self, severity: Any, message: str) -> None:
                # A message from a TensorRT worker thread could belong to any operation in progress.
                thread_capture = log_captures.get(threading.get_ident())
                for log_capture in [thread_capture] if thread_capture else list(log_captures.values()):
                    if severity in (trt.ILogger.ERROR, trt.ILogger.INTERNAL_ERROR):
                        log_capture.errors.append(message)
                    elif "LayerType: " in message or "Total Activation Memory" in message:
                        log_capture.layers.append(message)

        self.logger, self._log_captures = TensorRtLogger(), log_captures

    @contextmanager
    def capture_log(self, operation: str) -> Iterator[LogCapture]:
        """Capture the log during the block, and raise `BackendError` naming `operation` if it contains an error."""
        self._log_captures[threading.get_ident()] = log_capture = LogCapture(operation)
        try:
            yield log_capture
        finally:
            del self._log_captures[threading.get_ident()]
        log_capture.check()


@cache
def _import_library(name: str) -> TensorRtLibrary | str:
    """Return the library `name`, or the reason that it is unusable."""
    try:
        library = TensorRtLibrary(name)
    except Exception as error:  # A broken installation can raise any exception type.
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == name
        return (
            f"{LIBRARY_TITLES[name]} is not installed"
            if is_missing
            else f"{LIBRARY_TITLES[name]} failed to import ({error})"
        )
    if library.version < _MIN_VERSIONS[name]:
        return f"{library.title} is older than {'.'.join(map(str, _MIN_VERSIONS[name]))}"
    return library


def _get_allowed_libraries() -> tuple[str, ...]:
    if (choice := os.environ.get("FORGEDEPLOY_TENSORRT", "auto")) not in _LIBRARY_CHOICES:
        raise UsageError(f"FORGEDEPLOY_TENSORRT is {choice!r}. Set it to auto, classic or rtx.")
    return _LIBRARY_CHOICES[choice]


def _get_required_cuda_version(name: str) -> int:
    """Return the major CUDA version that cuda-bindings and the library `name` were built for."""
    bindings_version = int((hardware.get_package_version("cuda-bindings") or "12").partition(".")[0])
    return max(
        bindings_version,
        13 if hardware.get_package_version(f"{name}_cu13") and not hardware.get_package_version(f"{name}_cu12") else 12,
    )


def select_runtime_library(device_index: int) -> TensorRtLibrary | str:
    """Return the library that runs plans on `device_index`, or the reason that none does, with the remedy."""
    gpu = hardware.list_gpus()[device_index]
    if not (family := get_gpu_family(gpu.sm)):
        return f"TensorRT does not support the {gpu.name}; it needs a Turing or newer GPU"
    reasons = []
    for name in _get_allowed_libraries():
        if name == RTX and family.library != RTX:
            reasons.append(f"TensorRT-RTX does not support the {gpu.name}")
        elif gpu.driver < 1000 * (cuda_version := _get_required_cuda_version(name)):
            cuda12_remedy = ", or pip install tensorrt-cu12 'cuda-bindings<13'" * (gpu.driver >= 12000)
            return (
                f"the NVIDIA driver is too old for CUDA {cuda_version}; "
                f"install {MIN_DRIVER_VERSIONS.get(cuda_version, 'a newer driver')}{cuda12_remedy}"
            )
        elif isinstance(library_or_reason := _import_library(name), TensorRtLibrary):
            return library_or_reason
        else:
            reasons.append(library_or_reason)
    return f"{' and '.join(reasons)}; {family.install_command}"


def select_builder_library(device_index: int) -> TensorRtLibrary | str:
    """Return the library that builds plans for `device_index`, or the reason that none does.

    TensorRT-RTX builds for its supported GPUs on any machine, whereas classic TensorRT needs the target GPU.
    """
    if hardware.list_gpus() and isinstance(library_or_reason := select_runtime_library(device_index), TensorRtLibrary):
        return library_or_reason
    return _import_library(RTX) if RTX in _get_allowed_libraries() else "classic TensorRT needs a supported GPU"
