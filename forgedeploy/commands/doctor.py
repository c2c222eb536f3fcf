"""The `doctor` command reports the hardware, the installed packages, and which backends and features are available."""

from typing import Any

from forgedeploy import hardware
from forgedeploy.runtime import gpu_support
from forgedeploy.runtime.backend_selection import get_unavailable_reason, is_installed
from forgedeploy.runtime.backends import BACKENDS
from forgedeploy.runtime.trt_builder import get_plugin_unavailable_reason
from forgedeploy.runtime.trt_library import TensorRtLibrary, select_builder_library, select_runtime_library
from forgedeploy.utils.files import get_cache_directory

_FEATURE_PACKAGES = {
    "train": {
        "torch": "torch",
        "safetensors": "safetensors",
        "tensorboard": "tensorboard",
        "huggingface_hub": "huggingface-hub",
    },
    "build": {"torch": "torch", "onnx": "onnx"},
    "serve": {
        "fastapi": "fastapi",
        "uvicorn": "uvicorn",
        "python_multipart": "python-multipart",
        "prometheus_client": "prometheus-client",
    },
    "locate --ray": {"ray": "'ray[data]'"},
}


def _get_install_command(packages_by_module: dict[str, str]) -> str | None:
    """Return the pip command for the missing modules in `packages_by_module`, or None if all are installed."""
    missing_packages = [package for module, package in packages_by_module.items() if not is_installed(module)]
    return f"pip install {' '.join(missing_packages)}" if missing_packages else None


def doctor() -> dict[str, Any]:
    """Return a description of this machine, its backends and its optional features.

    Each backend and feature maps to None if it is available, and otherwise to the reason or the remedy.
    """
    features = {
        name: _get_install_command(packages_by_module) for name, packages_by_module in _FEATURE_PACKAGES.items()
    }
    builder_library = select_builder_library(0)
    features["TensorRT plans"] = (
        None if isinstance(builder_library, TensorRtLibrary) else f"{builder_library}; pip install tensorrt-rtx"
    )
    features["TensorRT plugins"] = get_plugin_unavailable_reason()
    machine = hardware.describe_machine()
    for index, gpu in enumerate(machine["gpus"]):
        library = select_runtime_library(index)
        gpu["tensorrt"] = f"served by {library.title}" if isinstance(library, TensorRtLibrary) else library
    return machine | {
        "backends": {name: get_unavailable_reason(name) for name in BACKENDS},
        "features": features,
        "cards": [gpu_support.describe_gpu_family(family) for family in gpu_support.FAMILIES],
        "cache": str(get_cache_directory()),
    }
