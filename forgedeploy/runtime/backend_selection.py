"""List backend candidates, fastest first, and open the first that passes the golden check on this machine."""

import importlib
import importlib.util
from collections.abc import Iterator
from types import ModuleType

from forgedeploy import hardware
from forgedeploy.errors import BackendError
from forgedeploy.runtime.backends import BACKENDS
from forgedeploy.runtime.backends.base import Backend, BackendCandidate, LoadOptions, translate_runtime_errors
from forgedeploy.runtime.bundle import Bundle
from forgedeploy.runtime.precisions import PRECISIONS
from forgedeploy.utils.progress import log


def _import_backend_module(backend_name: str) -> ModuleType:
    return importlib.import_module(f"forgedeploy.runtime.backends.{BACKENDS[backend_name].module}")


def is_installed(module_name: str) -> bool:
    """Return whether the module `module_name` can be found on the import path."""
    try:
        return importlib.util.find_spec(module_name) is not None
    except ModuleNotFoundError:  # The parent package is missing.
        return False


def get_unavailable_reason(backend_name: str, device_index: int = 0) -> str | None:
    """Return why `backend_name` cannot run on `device_index`, with the remedy, or None. No model is loaded."""
    if BACKENDS[backend_name].on_gpu:
        if not hardware.list_gpus():
            return "no NVIDIA GPU or driver was found; check `nvidia-smi`"
        if not 0 <= device_index < len(hardware.list_gpus()):
            return f"there is no GPU {device_index}; `forgedeploy doctor` lists the available GPUs"
    for module_name, package in BACKENDS[backend_name].required_packages.items():
        if not is_installed(module_name):
            return f"it is not installed; pip install {package}"
    try:
        get_reason = getattr(_import_backend_module(backend_name), "get_unavailable_reason", None)
    except (ImportError, OSError) as error:
        return f"its library failed to import ({error}); reinstall it"
    return get_reason(device_index) if get_reason else None


def list_backend_names(load_options: LoadOptions) -> list[str]:
    """Return the names of the backends that support the model in `load_options`, fastest first."""
    return [
        name
        for name, registration in BACKENDS.items()
        if load_options.load_network or not registration.needs_checkpoint
    ]


def list_candidates(backend_name: str, load_options: LoadOptions) -> Iterator[BackendCandidate]:
    """Yield the candidates of `backend_name`, fastest first. `get_unavailable_reason` must be None for it."""
    yield from _import_backend_module(backend_name).list_candidates(load_options)


def start_backend(candidate: BackendCandidate, bundle: Bundle) -> Backend:
    """Create and return the backend of `candidate`, after checking it against the golden samples of `bundle`."""
    with translate_runtime_errors(candidate.backend):
        golden = None if candidate.is_reference else bundle.golden
        backend = candidate.create()
    if golden:
        backend.start(golden, PRECISIONS[candidate.precision or bundle.precision].golden_tolerance)
    return backend


def open_backend(load_options: LoadOptions, requested_backend: str | None = None) -> Backend:
    """Return the fastest backend that starts. If `requested_backend` is set, never fall back to another backend."""
    failure: BackendError | None = None
    has_warned = False
    for name in [requested_backend] if requested_backend else list_backend_names(load_options):
        if reason := get_unavailable_reason(name, load_options.device_index):
            if requested_backend:
                raise BackendError(f"{requested_backend} cannot run: {reason}.")
            if BACKENDS[name].on_gpu and hardware.list_gpus() and not (has_warned or failure):
                log.warning("%s cannot run: %s. Trying the next fastest backend configuration.", name, reason)
                has_warned = True
            continue
        for candidate in list_candidates(name, load_options):
            if failure:
                log.warning("%s Trying the next fastest backend configuration.", failure)
            try:
                return start_backend(candidate, load_options.bundle)
            except BackendError as error:
                failure = error
    raise failure or BackendError("No runtime for this model is installed. pip install openvino, or onnxruntime.")
