"""Fixtures for the kernel tests."""

import pytest
import torch

from forgedeploy import hardware

pytest.importorskip("triton")


@pytest.fixture
def device():
    """Return "cuda" if there is a GPU, and otherwise "cpu", where the kernels run in Triton's interpreter."""
    if hardware.list_gpus() and not torch.cuda.is_available():
        pytest.skip("there is a GPU, but torch is a CPU build")
    torch.manual_seed(0)
    return "cuda" if hardware.list_gpus() else "cpu"
