"""Test doubles of `torch.cuda` for the simulated GPU.

A GPU tensor is an instance of a CPU tensor subclass. On a stream, operations on it are queued, and their results hold
NaN (0 for integers) until they have run. The Triton kernels, which tests/kernels tests separately, are replaced by
reference implementations in PyTorch.
"""

import functools
import math
import threading
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from forgedeploy.graph import ops
from forgedeploy.kernels.launch import Launch
from tests.gpu.simulated.machine import WorkItem, map_memory
from tests.networks import compute_reference_head

_CPU_ONLY_METHODS = ("numpy", "item", "tolist", "__bool__", "__float__")


def _run_window_attention(qkv, bias, order, out, _, **__):
    out.copy_(ops.window_attention(qkv.float(), bias.float(), order.long()))


def _run_add_norm(x, y, weight, bias, sum_out, norm_out, _, eps, **__):
    norm_out.copy_(F.layer_norm(sum_out.copy_(x.float() + y).float(), weight.shape, weight.float(), bias.float(), eps))


def _run_head(x, projection_weight, norm_input_weight, bias, out, _, eps, RESOLUTION, FACTOR, **__):
    out.copy_(
        compute_reference_head(x.float(), projection_weight.float(), norm_input_weight.float(), bias.float(), eps)
    )


_KERNELS = {"window_attention": _run_window_attention, "add_norm": _run_add_norm, "head": _run_head}


def install(machine, patch):
    """Replace `torch.cuda`, the tensor factories, `torch.compile` and `Launch.run` with doubles that use `machine`."""
    thread_state = threading.local()

    def submit(work):
        """Queue `work` on the current stream, or run it immediately on the default stream."""
        if stream := getattr(thread_state, "stream", None):
            machine.submit(stream.cuda_stream, WorkItem(torch.no_grad()(work)))
        else:
            work()

    def unwrap_tensors(value):
        with torch._C.DisableTorchFunctionSubclass():
            return tree_map_only(GpuTensor, lambda tensor: tensor.as_subclass(torch.Tensor), value)

    def wrap_tensors(value):
        if isinstance(value, torch.Size):
            return value
        return tree_map_only(torch.Tensor, lambda tensor: tensor.as_subclass(GpuTensor), value)

    class GpuTensor(torch.Tensor):
        @property
        def device(self):
            return torch.device("cuda", machine.device)

        def cpu(self):
            if stream := getattr(thread_state, "stream", None):
                stream.synchronize()
            return unwrap_tensors(self).clone()

        @classmethod
        def __torch_function__(cls, function, _, arguments=(), options=None):
            name, first_argument = function.__name__, arguments[0] if arguments else None
            machine.require(name not in _CPU_ONLY_METHODS, f"{name} was called on a GPU tensor")
            arguments, options = unwrap_tensors((arguments, options or {}))
            if name.endswith("_") and not name.endswith("__"):
                submit(lambda: function(*arguments, **options))
                return first_argument
            result = function(*arguments, **options)
            input_pointers = {
                x.untyped_storage().data_ptr() for x in tree_leaves((arguments, options)) if torch.is_tensor(x)
            }
            is_new_tensor = torch.is_tensor(result) and result.untyped_storage().data_ptr() not in input_pointers
            if is_new_tensor and getattr(thread_state, "stream", None):
                result.fill_(math.nan if result.is_floating_point() else 0)
                submit(lambda: result.copy_(function(*arguments, **options)))
            return wrap_tensors(result)

    def is_cuda(value):
        return isinstance(value, str | torch.device) and str(value).startswith("cuda")

    def wrap_tensor_factory(function):
        @functools.wraps(function)
        def call(*arguments, **options):
            options.pop("pin_memory", None)
            if not any(map(is_cuda, (*arguments, options.get("device")))):
                return function(*arguments, **options)
            if machine.inject_fault("torch is out of memory"):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            if interface := getattr(arguments[0], "__cuda_array_interface__", None):
                size = math.prod(interface["shape"]) * np.dtype(interface["typestr"]).itemsize
                array = map_memory(interface["data"][0], size).view(interface["typestr"]).reshape(interface["shape"])
                return wrap_tensors(torch.from_numpy(array))
            arguments = ["cpu" if is_cuda(value) else value for value in arguments]
            return wrap_tensors(function(*arguments, **options | ({"device": "cpu"} if "device" in options else {})))

        return call

    class Stream:
        def __init__(self, device=None):
            self.cuda_stream = machine.create_stream(machine.device if device is None else torch.device(device).index)
            machine.streams[self.cuda_stream].pooled = True  # PyTorch never destroys its streams.

        def synchronize(self):
            machine.synchronize(self.cuda_stream)

    class ExternalStream(Stream):
        def __init__(self, stream_ptr):
            self.cuda_stream = stream_ptr

    class CUDAGraph:
        handle = None

        def replay(self):
            machine.replay(self.handle, thread_state.stream.cuda_stream)

        def reset(self):
            machine.graphs.pop(self.handle, None)

        __del__ = reset

    @contextmanager
    def use_stream(stream):
        previous, thread_state.stream = getattr(thread_state, "stream", None), stream
        try:
            yield
        finally:
            thread_state.stream = previous

    @contextmanager
    def use_device(device):
        previous, machine.device = machine.device, torch.device(device).index
        try:
            yield
        finally:
            machine.device = previous

    @contextmanager
    def capture_graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        stream.synchronize()
        machine.begin_capture(stream.cuda_stream)
        try:
            with use_stream(stream):
                yield
        finally:
            cuda_graph.handle = machine.end_capture(stream.cuda_stream)

    def launch_kernel(self):
        kernel = _KERNELS[self.kernel.fn.__module__.rpartition(".")[2]]
        submit(functools.partial(kernel, *unwrap_tensors(self.arguments), **self.constants))

    machine.torch_doubles = doubles = {
        "is_available": lambda: True,
        "device_count": lambda: 0 if machine.inject_fault("torch has no CUDA") else len(machine.gpus),
        "current_device": lambda: machine.device,
        "set_device": lambda device: setattr(machine, "device", torch.device(device).index),
        "synchronize": lambda device=None: None,
        "graph_pool_handle": tuple,
        "Stream": Stream,
        "ExternalStream": ExternalStream,
        "CUDAGraph": CUDAGraph,
        "stream": use_stream,
        "device": use_device,
        "graph": capture_graph,
    }
    for name, double in doubles.items():
        patch.setattr(torch.cuda, name, double)
    for name in ("zeros", "empty", "full", "tensor", "as_tensor"):
        patch.setattr(torch, name, wrap_tensor_factory(getattr(torch, name)))
    patch.setattr(torch.Tensor, "to", wrap_tensor_factory(torch.Tensor.to))
    patch.setattr(torch, "compile", lambda function, **_: function)
    patch.setattr(Launch, "run", launch_kernel)
