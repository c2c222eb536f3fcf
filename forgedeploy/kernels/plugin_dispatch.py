"""Dispatch from raw pointers and a raw stream handle to the kernels. A plugin's `enqueue` only delegates here."""

import ctypes
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from forgedeploy.kernels.high_pass import high_pass
from forgedeploy.kernels.window_attention import window_attention


class Buffer(NamedTuple):
    """The address, shape and dtype of a contiguous tensor in memory that the caller owns."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def to_tensor(self, device: torch.device) -> Tensor:
        """Return a tensor on `device` that aliases the buffer's memory, without copying it."""
        if device.type == "cpu":
            memory = (ctypes.c_char * (math.prod(self.shape) * self.dtype.itemsize)).from_address(self.address)
            return torch.from_numpy(np.frombuffer(memoryview(memory), self.dtype).reshape(self.shape))
        interface = {"data": (self.address, False), "shape": self.shape, "typestr": self.dtype.str, "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def _run_high_pass(x: Tensor, _left: Tensor, _right: Tensor, out: Tensor, cutoff: float, ideal: int) -> None:
    high_pass(x, cutoff, bool(ideal), out)


def _run_window_attention(qkv: Tensor, bias: Tensor, order: Tensor, _inverse: Tensor, out: Tensor, heads: int) -> None:
    window_tokens = bias.shape[-1]
    window_attention(
        qkv, bias.reshape(-1, len(order) // window_tokens, heads, window_tokens, window_tokens), order, out
    )


class Operator(NamedTuple):
    """An exported custom node: its implementation, its attribute types and the type category of each input.

    The output has the dtype and shape of the first input, with the last dimension divided by `channel_divisor`.
    """

    run: Callable[..., None]
    fields: dict[str, type]
    inputs: tuple[str, ...]
    channel_divisor: int = 1


OPERATORS = {
    "HighPass": Operator(_run_high_pass, {"cutoff": np.float32, "ideal": np.int32}, ("float",) * 3),
    "WindowAttention": Operator(
        _run_window_attention, {"heads": np.int32}, ("float", "float", "int", "int"), channel_divisor=3
    ),
}


def enqueue(name: str, fields: dict[str, Any], buffers: Sequence[Buffer], stream: int | None) -> None:
    """Run the operator `name` with the attributes `fields` on `stream`.

    `buffers` lists the inputs followed by the output. If `stream` is None, they are in CPU memory.
    """
    device = torch.device("cpu") if stream is None else torch.device("cuda", torch.cuda.current_device())
    with nullcontext() if stream is None else torch.cuda.stream(_wrap_stream(stream)):
        OPERATORS[name].run(*(buffer.to_tensor(device) for buffer in buffers), **fields)


def _wrap_stream(stream: int) -> torch.cuda.Stream:
    return torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()


def capture_graph(resources: ExitStack, stream: int, work: Callable[[], None]) -> Callable[[], None]:
    """Capture `work` as a CUDA graph and return a function that replays it on `stream`.

    The capture goes through PyTorch, so that the temporary memory that the kernels allocate stays reserved for the
    graph. Closing `resources` releases the graph.
    """
    graph = torch.cuda.CUDAGraph()
    resources.callback(graph.reset)
    with torch.cuda.graph(graph, stream=_wrap_stream(stream), capture_error_mode="thread_local"):
        work()

    def replay() -> None:
        with torch.cuda.stream(_wrap_stream(stream)):
            graph.replay()

    return replay
