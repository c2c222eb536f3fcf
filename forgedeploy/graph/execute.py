"""Graph execution in PyTorch."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from forgedeploy.graph import ops
from forgedeploy.graph.node import Node, sort_topologically

Observer = Callable[[Node, list[Tensor], Tensor], None]
"""A callback that receives each node with its input tensors and its output tensor."""


class Program:
    """An executable form of the graph `output` on `device`.

    Nodes named in `fp16_nodes` compute in FP16 and all others in FP32. `kernels` overrides functions of `ops` by name.
    """

    def __init__(
        self,
        output: Node,
        device: str = "cpu",
        fp16_nodes: Collection[str] = (),
        kernels: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        self._input_node, *nodes = sort_topologically(output)
        self._use_counts = Counter(source for node in nodes for source in node.inputs)
        self._steps = []
        for node in nodes:
            dtype = torch.float16 if node.name in fp16_nodes else torch.float32
            params = {key: _convert_tensor(value, device, dtype) for key, value in node.params.items()}
            self._steps.append((node, (kernels or {}).get(node.op) or getattr(ops, node.op), params, dtype))

    def __call__(self, input_batch: Tensor, observer: Observer | None = None) -> Tensor:
        """Return the graph's output for the uint8 `input_batch`, calling `observer` after each node."""
        values, use_counts = {self._input_node: input_batch}, self._use_counts.copy()
        for node, function, params, dtype in self._steps:
            inputs = [_convert_tensor(values[source], None, dtype) for source in node.inputs]
            values[node] = function(*inputs, **params)
            if observer:
                observer(node, inputs, values[node])
            for source in node.inputs:
                use_counts[source] -= 1
                if not use_counts[source]:
                    del values[source]
        return values[node]


def _convert_tensor(value: Any, device: str | None, dtype: torch.dtype) -> Any:
    """Return `value` on `device`, cast to `dtype` if it is floating-point. A non-tensor is returned unchanged."""
    if not isinstance(value, Tensor):
        return value
    return value.to(device=device, dtype=dtype if value.is_floating_point() else None)


def generate_random_signs(maps: Tensor, generator: torch.Generator) -> Tensor:
    """Return a random ±1 for each patch of `maps` [batch, size, size], in the same shape.

    Weighting a sum by these signs prevents errors at different positions from cancelling systematically.
    """
    signs = torch.randint(2, (1, len(maps), 14, 14), generator=generator) * 2.0 - 1
    return torch.nn.functional.interpolate(signs, maps.shape[1:])[0].to(maps.device)


@torch.no_grad()
def infer_shapes(output: Node) -> dict[str, tuple[int, ...]]:
    """Return the output shape of each node of the graph `output` by name, without the batch dimension."""
    size = (input_node := sort_topologically(output)[0])["size"]
    shapes: dict[str, tuple[int, ...]] = {input_node.name: (size, size, 3)}
    input_batch = torch.zeros(1, size, size, 3, dtype=torch.uint8)
    Program(output)(input_batch, lambda node, _, value: shapes.update({node.name: tuple(value.shape[1:])}))
    return shapes
