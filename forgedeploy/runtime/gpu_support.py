"""The TensorRT library that supports each GPU family. docs/gpu.md and `doctor` show this table."""

from typing import NamedTuple

CLASSIC, RTX = "tensorrt", "tensorrt_rtx"
LIBRARY_TITLES = {CLASSIC: "TensorRT", RTX: "TensorRT-RTX"}
MIN_DRIVER_VERSIONS = {12: 525, 13: 580}
"""The minimum driver version for each major version of CUDA."""

_INSTALL_DEFAULT = "pip install ."
_INSTALL_EXTRA = "pip install '.[tensorrt]'"
_INSTALL_JETSON = "pip install ., beside TensorRT 11 for JetPack and its Python wheel"
_INSTALL_ARM_RTX = "pip install . tensorrt-rtx"


class GpuFamily(NamedTuple):
    """GPUs that have the same TensorRT library, driver and installation requirements."""

    gpu_names: str
    sms: tuple[int, ...]
    """Compute capabilities, such as 86 for 8.6."""
    library: str
    """The library that `install_command` provides. Classic TensorRT supports every family."""
    install_command: str
    driver: str = str(MIN_DRIVER_VERSIONS[13])
    fallback: str = "onnxruntime-cuda"
    """The backend that runs a bundle when `library` is unavailable."""


FAMILIES = (
    # TensorRT-RTX has no FP32 matrix multiplication on Turing, and HFEM needs one.
    GpuFamily("T4, RTX 20", (75,), CLASSIC, _INSTALL_EXTRA),
    GpuFamily("A100", (80,), RTX, _INSTALL_DEFAULT),
    GpuFamily("A10, RTX 30", (86,), RTX, _INSTALL_DEFAULT),
    GpuFamily("Jetson AGX Orin, Thor", (87, 110), CLASSIC, _INSTALL_JETSON, "JetPack 7.2.2", fallback="openvino"),
    GpuFamily("L4, L40, RTX 40", (89,), RTX, _INSTALL_DEFAULT),
    GpuFamily("H100, H200", (90,), CLASSIC, _INSTALL_EXTRA),
    GpuFamily("B200, B300", (100, 103), CLASSIC, _INSTALL_EXTRA),
    GpuFamily("RTX 50", (120,), RTX, _INSTALL_DEFAULT),
    GpuFamily("GB10 (DGX Spark)", (121,), RTX, _INSTALL_ARM_RTX, fallback="openvino"),
)


def get_gpu_family(sm: int) -> GpuFamily | None:
    """Return the family of compute capability `sm`, or None if it is too old for both libraries.

    An unlisted newer GPU uses classic TensorRT.
    """
    if sm < FAMILIES[0].sms[0]:
        return None
    return next((family for family in FAMILIES if sm in family.sms), GpuFamily("Other", (sm,), CLASSIC, _INSTALL_EXTRA))


def describe_gpu_family(family: GpuFamily) -> dict[str, str]:
    """Return `family` as a table row, keyed by column heading."""
    return {
        "Cards": family.gpu_names,
        "SM": ", ".join(map(str, family.sms)),
        "Library": LIBRARY_TITLES[family.library],
        "Backend": f"tensorrt, or else {family.fallback}",
        "Oldest driver": family.driver,
        "Install": family.install_command,
    }
