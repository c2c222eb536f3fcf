"""Detect the CPU, the GPUs and the installed package versions without loading any inference runtime."""

import ctypes
import platform
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from forgedeploy.utils.concurrency import get_cpu_count

_REPORTED_PACKAGES = [
    "forgedeploy",
    "torch",
    "triton",
    "openvino",
    "onnx",
    "onnxruntime",
    "onnxruntime-gpu",
    "tensorrt",
    "tensorrt-rtx",
    "numpy",
]
_MATMUL_FLAGS = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_bf16", "amx_int8", "asimddp", "bf16")


class Gpu(NamedTuple):
    """An NVIDIA GPU. `sm` is its compute capability, such as 86 for 8.6."""

    name: str
    sm: int
    driver: int
    """The newest CUDA version that the driver supports, such as 13000 for 13.0."""


@cache
def _read_cpuinfo() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().split("\n\n")[0].splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def get_cpu_flags() -> list[str]:
    """Return the CPU's instruction set flags that affect the speed and precision of matrix multiplication."""
    supported_flags = (_read_cpuinfo().get("flags") or _read_cpuinfo().get("Features", "")).split()
    return [flag for flag in _MATMUL_FLAGS if flag in supported_flags]


def has_cpu_bf16() -> bool:
    """Return whether the CPU has AVX-512 or AMX BF16 instructions."""
    return bool({"avx512_bf16", "amx_bf16"} & set(get_cpu_flags()))


def is_x86_without_vnni() -> bool:
    """Return whether the CPU is an x86 with AVX2 but no INT8 dot-product (VNNI) instruction."""
    return "avx2" in get_cpu_flags() and not any("vnni" in flag for flag in get_cpu_flags())


def get_cpu_name() -> str:
    """Return the CPU's model name, with its family, model number and instruction set flags where known."""
    name = _read_cpuinfo().get("model name") or platform.processor() or platform.machine()
    family = (
        f" family {_read_cpuinfo()['cpu family']} model {_read_cpuinfo()['model']}"
        if "cpu family" in _read_cpuinfo()
        else ""
    )
    return f"{name}{family} ({', '.join(get_cpu_flags()) or platform.machine()})"


@cache
def list_gpus() -> tuple[Gpu, ...]:
    """Return the visible GPUs, using only the driver API: some TensorRT builds crash the process without a driver."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if platform.system() == "Windows" else "libcuda.so.1")
    except OSError:
        return ()
    device_count, driver_version, device, major, minor = (ctypes.c_int() for _ in range(5))
    if (
        driver.cuInit(0)
        or driver.cuDeviceGetCount(ctypes.byref(device_count))
        or driver.cuDriverGetVersion(ctypes.byref(driver_version))
    ):
        return ()
    gpus, name_buffer = [], ctypes.create_string_buffer(256)
    for index in range(device_count.value):
        if (
            driver.cuDeviceGet(ctypes.byref(device), index)
            or driver.cuDeviceGetName(name_buffer, len(name_buffer), device)
            or driver.cuDeviceGetAttribute(ctypes.byref(major), 75, device)  # COMPUTE_CAPABILITY_MAJOR
            or driver.cuDeviceGetAttribute(ctypes.byref(minor), 76, device)
        ):
            break  # Skipping a GPU would shift the indices of the following GPUs.
        gpus.append(Gpu(name_buffer.value.decode(), 10 * major.value + minor.value, driver_version.value))
    return tuple(gpus)


def get_package_version(distribution: str) -> str | None:
    """Return the installed version of `distribution`, or None if it is not installed."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def get_package_versions() -> dict[str, str]:
    """Return the versions of Python and of the installed packages that affect inference."""
    return {"python": platform.python_version()} | {
        name: version for name in _REPORTED_PACKAGES if (version := get_package_version(name))
    }


def describe_machine() -> dict[str, Any]:
    """Return the CPU, core count, GPUs and package versions as a JSON-serializable dict."""
    return {
        "cpu": get_cpu_name(),
        "cores": get_cpu_count(),
        "gpus": [gpu._asdict() for gpu in list_gpus()],
        "versions": get_package_versions(),
    }
