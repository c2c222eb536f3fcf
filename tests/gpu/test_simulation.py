"""Tests that the simulated GPU matches the APIs of the real libraries and enforces their contracts."""

import inspect
import re
from contextlib import ExitStack

import numpy as np
import pytest
import torch

pytestmark = pytest.mark.simulated
real = pytest.importorskip("tensorrt_rtx")
real_cudart = pytest.importorskip("cuda.bindings.runtime")

from forgedeploy.runtime import cuda  # noqa: E402
from tests.gpu.simulated import cudart, trt_builder, trt_runtime  # noqa: E402
from tests.gpu.simulated.machine import ApiViolation  # noqa: E402

DOUBLES = [
    cls
    for module in (trt_builder, trt_runtime)
    for name, cls in vars(module).items()
    if inspect.isclass(cls) and cls.__module__ == module.__name__ and name not in ("TrackedObject", "_TensorStore")
]


def list_parameter_names(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


@pytest.mark.parametrize("name", cudart.FUNCTION_NAMES)
def test_cuda_doubles_match_real_signatures(name):
    assert list_parameter_names(getattr(cudart.Runtime, name)) == list_parameter_names(getattr(real_cudart, name))


@pytest.mark.parametrize("double", DOUBLES, ids=lambda cls: cls.__name__)
def test_tensorrt_doubles_match_real_members(double):
    for name, member in vars(double).items():
        if not name.startswith("_"):
            original = getattr(getattr(real, double.__name__), name)
            assert inspect.isfunction(member) == callable(original), name
            if callable(original):
                overloads = re.findall(rf"{name}\(self: (.*)\) ->", original.__doc__)
                assert any(
                    re.findall(r", (\w+): ", overload)[: len(list_parameter_names(member))]
                    == list_parameter_names(member)
                    for overload in overloads
                ), name


def test_torch_doubles_match_real_names_and_keywords(simulate):
    originals = dict(vars(torch.cuda))
    doubles = simulate().torch_doubles
    assert doubles.keys() <= originals.keys()
    assert list_parameter_names(doubles["graph"]) == list_parameter_names(originals["graph"])[:4]


def test_work_is_deferred_until_synchronize_and_new_memory_holds_sentinel(simulate):
    simulate()
    with ExitStack() as resources:
        address, pinned_array = (
            cuda.allocate_device_memory(resources, 4),
            cuda.allocate_pinned_array(resources, (4,), np.uint8),
        )
        (stream := cuda.Stream(resources)).fill(address, 7, 2)
        pinned_array[:] = 0
        stream.download(pinned_array, address)
        assert not pinned_array.any()
        stream.synchronize()
        assert pinned_array.tolist() == [7, 7, 0xFE, 0xFE]


@pytest.mark.parametrize(
    ("misuse", "expected_message"),
    [
        (lambda stream, address, resources: stream.fill(address, 0, 5), "out of bounds"),
        (lambda stream, address, resources: stream.capture(resources, stream.synchronize), "synchronization during"),
        (
            lambda stream, _, resources: stream.capture(resources, lambda: cuda.allocate_device_memory(resources, 1)),
            "allocation during",
        ),
        (lambda stream, address, resources: (cuda.use_device(1), stream.synchronize()), "another device"),
    ],
)
def test_api_misuse_raises_violation(simulate, misuse, expected_message):
    machine = simulate("A10", "A10")
    with ExitStack() as resources:
        with pytest.raises(ApiViolation, match=expected_message):
            misuse(cuda.Stream(resources), cuda.allocate_device_memory(resources, 4), resources)
        cuda.use_device(0)
    machine.violations.clear()
