"""A backend for GPUs without TensorRT: the optimized graph in FP16, on Triton kernels and CUDA graphs."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forgedeploy import hardware
from forgedeploy.errors import GpuMemoryError
from forgedeploy.graph.kernel_fusion import create_fused_program
from forgedeploy.graph.lower import lower
from forgedeploy.graph.node import Node, sort_topologically
from forgedeploy.graph.precision import find_overflow_risks
from forgedeploy.graph.rewrites import optimize_graph
from forgedeploy.runtime.backends.base import Backend, BackendCandidate, LoadOptions, PaddedBackend
from forgedeploy.runtime.profiles import DEFAULT_PROFILES, get_graph_batch_sizes

_WARM_UP_RUNS = 2


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    outputs: Tensor
    pinned_inputs: Tensor
    pinned_outputs: Tensor


class FusedTorchBackend(PaddedBackend):
    """Runs `graph` with one CUDA graph per batch size. The nodes named in `fp32_nodes` stay in FP32."""

    name = "pytorch-fused"
    precision = "fp16"

    def __init__(self, graph: Node, fp32_nodes: Collection[str], device_index: int = 0) -> None:
        super().__init__(list(get_graph_batch_sizes(DEFAULT_PROFILES)))
        self.device, self._input_size = f"cuda:{device_index}", sort_topologically(graph)[0]["size"]
        self.environment = f"torch {torch.__version__} {hardware.list_gpus()[device_index]}"
        self._program = create_fused_program(graph, self.device, fp32_nodes)
        self._stream = torch.cuda.Stream(self.device)
        self._pool = torch.cuda.graph_pool_handle()  # Shared, since one graph runs at a time.
        self._captured_graphs: dict[int, _CapturedGraph] = {}
        torch.cuda.synchronize(self.device)

    def _capture_graph(self, batch_size: int) -> _CapturedGraph:
        inputs = torch.zeros((batch_size, self._input_size, self._input_size, 3), dtype=torch.uint8, device=self.device)
        for _ in range(_WARM_UP_RUNS):  # Compiles the kernels and plans the FFTs, which a capture cannot.
            self._program(inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            outputs = self._program(inputs)
        pinned = (torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=True) for tensor in (inputs, outputs))
        return _CapturedGraph(graph, inputs, outputs, *pinned)

    @torch.no_grad()
    def _launch(self, batch_size: int, inputs: np.ndarray) -> np.ndarray:
        row_count = len(inputs)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                if batch_size not in self._captured_graphs:
                    self._captured_graphs[batch_size] = self._capture_graph(batch_size)
                captured = self._captured_graphs[batch_size]
                captured.pinned_inputs.numpy()[:row_count] = inputs
                captured.inputs[:row_count].copy_(captured.pinned_inputs[:row_count], non_blocking=True)
                captured.outputs.fill_(math.nan)  # Detects a replay that writes nothing.
                captured.graph.replay()
                captured.pinned_outputs[:row_count].copy_(captured.outputs[:row_count], non_blocking=True)
                self._stream.synchronize()
        except torch.OutOfMemoryError:
            raise GpuMemoryError(
                f"{self.device} is out of memory. Free GPU memory, or choose another --device."
            ) from None
        return np.array(captured.pinned_outputs.numpy()[:row_count])

    def _release(self) -> None:
        self._captured_graphs.clear()
        vars(self).pop("_program", None)


def get_unavailable_reason(device_index: int) -> str | None:
    """Return why torch cannot use `device_index`, with the remedy, or None."""
    return (
        None
        if device_index < torch.cuda.device_count()
        else "this build of torch detects no GPU; install one with CUDA"
    )


def list_candidates(load_options: LoadOptions) -> Iterator[BackendCandidate]:
    """Yield the only candidate, which lowers and optimizes the checkpoint's network when it is created."""

    def create_backend() -> Backend:
        assert load_options.load_network
        graph = optimize_graph(lower(load_options.load_network(), load_options.bundle.card.preprocessing))
        return FusedTorchBackend(
            graph,
            find_overflow_risks(graph, load_options.bundle.golden.inputs),
            load_options.device_index,
        )

    yield BackendCandidate(
        "the checkpoint", FusedTorchBackend.name, create_backend, precision=FusedTorchBackend.precision
    )
