"""Manage value names, constants and casts while an ONNX graph is written."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

from forgedeploy.export.quantize import QuantizedLayer
from forgedeploy.graph.node import Node

Target = Literal["gpu", "cpu"]

_ORIGIN_SEPARATOR = "+"


def parse_layer_origins(layer_name: str) -> set[str]:
    """Return the `Node.origins` of each MatMul and Conv that a runtime's `layer_name` lists.

    A runtime names a layer after the ONNX nodes in it, and `OnnxWriter` names those ORIGINS/OPTYPE_INDEX.
    """
    scopes = re.findall(rf"([\w.{_ORIGIN_SEPARATOR}]+)/(?:MatMul|Conv)_", layer_name)
    return {origin for scope in scopes for origin in scope.split(_ORIGIN_SEPARATOR)}


@dataclass
class OnnxWriter:
    """A writer accumulates the nodes and initializers of one ONNX graph, and refers to values by name."""

    target: Target
    shapes: Mapping[str, tuple[int, ...]]
    fp16_nodes: Collection[str]
    """These nodes compute in FP16 on a GPU. On a CPU, only their stored weights are FP16."""
    quantized: Mapping[str, QuantizedLayer]
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    initializers: list[onnx.TensorProto] = field(default_factory=list)
    values: dict[tuple[str, type], str] = field(default_factory=dict)
    scope: str = ""
    dtype: type = np.float32
    """The current node computes in this dtype."""
    is_fp16: bool = False
    """Whether the current node is in `fp16_nodes`."""

    def enter(self, node: Node) -> None:
        """Make `node` the current node, which sets the name scope and the dtype."""
        self.scope, self.is_fp16 = _ORIGIN_SEPARATOR.join(node.origins), node.name in self.fp16_nodes
        self.dtype = np.float16 if self.target == "gpu" and self.is_fp16 else np.float32

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Append an ONNX node of `op_type`, and return the name of its output."""
        name = f"{self.scope}/{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def add_constant(self, value: Any, dtype: type | None = None) -> str:
        """Add `value` as an initializer of `dtype`, by default the current node's, and return its name."""
        array: np.ndarray = np.asarray(value.numpy() if isinstance(value, Tensor) else value).astype(
            dtype or self.dtype, copy=False
        )
        name = f"{self.scope}/constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def add_int64_constant(self, *values: int) -> str:
        return self.add_constant(values, np.int64)

    def add_weight(self, value: Tensor) -> str:
        """Add `value` as a constant and return its name. An FP16 node on a CPU stores FP16 and casts it to FP32."""
        if self.target == "cpu" and self.is_fp16:
            return self.cast(self.add_constant(value, np.float16), np.float32)
        return self.add_constant(value)

    def cast(self, value: str, dtype: type) -> str:
        return self.add_node("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def get_value(self, node: Node) -> str:
        """Return the name of the output of `node`, which is already written, cast to the current node's dtype."""
        if (key := (node.name, self.dtype)) not in self.values:
            existing_value = next(
                self.values[source_key]
                for dtype in (np.uint8, np.float32, np.float16)
                if (source_key := (node.name, dtype)) in self.values
            )
            self.values[key] = self.cast(existing_value, self.dtype)
        return self.values[key]

    def reshape(self, value: str, *shape: int) -> str:
        """Reshape `value` to [-1, *`shape`]. The first axis is inferred, so the graph never fixes the batch size."""
        return self.add_node("Reshape", value, self.add_int64_constant(-1, *shape))
