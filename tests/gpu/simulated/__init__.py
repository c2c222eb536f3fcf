"""A simulated NVIDIA GPU: test doubles of the driver, CUDA runtime, TensorRT, ONNX Runtime's CUDA and torch.cuda.

It computes on the CPU. It verifies that forgedeploy follows those libraries' API contracts, and shows nothing about
speed or NVIDIA's kernels. Its name always starts with "Simulated", so no report can be mistaken for a real one.
"""

from contextlib import contextmanager

import pytest

from forgedeploy import hardware
from forgedeploy.runtime import trt_library
from tests.gpu.simulated import cudart, onnx_runtime, tensor_rt, torch_cuda
from tests.gpu.simulated.machine import Machine


def _clear_hardware_caches():
    hardware.list_gpus.cache_clear()
    trt_library._import_library.cache_clear()


@contextmanager
def simulate_machine(*gpu_names, libraries=("tensorrt_rtx",), driver_version=13000, seed=0):
    """Install the test doubles and yield their Machine.

    `gpu_names` are keys of `machine.SM_VERSIONS`, `libraries` names the importable TensorRT modules, and `seed`
    determines how the streams interleave.
    """
    machine = Machine(gpu_names or ["RTX 4090"], driver_version, seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("FORGEDEPLOY_TENSORRT", raising=False)
        cudart.install(machine, patch)
        tensor_rt.install(machine, patch, libraries)
        onnx_runtime.install(machine, patch)
        torch_cuda.install(machine, patch)
        _clear_hardware_caches()
        try:
            yield machine
        finally:
            _clear_hardware_caches()
