"""Fixtures for the GPU tests. `gpu` uses a real GPU if there is one, and `simulate` always uses a simulated one."""

import gc
import importlib.util
from contextlib import ExitStack

import pytest

from forgedeploy import hardware

HAS_REAL_GPU = bool(hardware.list_gpus())


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FORGEDEPLOY_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def simulate():
    """Yield a function that starts a simulated machine, replacing any previous one.

    The test fails if a machine ends with an API violation or a leaked resource.
    """
    if not all(map(importlib.util.find_spec, ("tensorrt_rtx", "cuda", "triton"))):
        pytest.skip("the simulated GPU takes its types from TensorRT-RTX and cuda-bindings")
    from tests.gpu.simulated import simulate_machine

    def assert_clean_shutdown(machine):
        if machine.count_leaks():
            gc.collect()
        assert (machine.violations, machine.count_leaks()) == ([], {})

    def start_machine(*gpu_names, **options):
        stack.close()
        stack.callback(assert_clean_shutdown, machine := stack.enter_context(simulate_machine(*gpu_names, **options)))
        return machine

    with ExitStack() as stack:
        yield start_machine


@pytest.fixture
def gpu(request, monkeypatch):
    """Return a function that selects a GPU for `backend` and, where it applies, the TensorRT `library`.

    On a real GPU, the function skips the test if the backend is unavailable.
    """

    def select_gpu(backend, library="rtx"):
        if not HAS_REAL_GPU:
            request.getfixturevalue("simulate")(libraries=("tensorrt", "tensorrt_rtx"))
        elif backend != "pytorch-fused" and not all(map(importlib.util.find_spec, ("onnx", "cv2", "filelock"))):
            pytest.skip("needs the full install")
        monkeypatch.setenv("FORGEDEPLOY_TENSORRT", library)
        from forgedeploy.runtime.backend_selection import get_unavailable_reason

        if reason := get_unavailable_reason(backend):
            assert HAS_REAL_GPU, reason
            pytest.skip(reason)

    return select_gpu


@pytest.fixture(scope="session")
def tiny_exporter():
    """Return the exporter of a DFST-UNet that has every layer type and runs in 1 to 2 ms."""
    from tests.networks import create_exporter

    return create_exporter("dfst-unet-small", size=32, window=4, heads=(1, 2), cutoff=5.0)


@pytest.fixture(scope="session")
def tiny_checkpoint(tiny_exporter, tmp_path_factory):
    tiny_exporter.checkpoint.save(path := tmp_path_factory.mktemp("tiny") / "tiny.safetensors")
    return path
