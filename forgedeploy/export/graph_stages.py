"""The stages of `build` that work on a checkpoint's graph: approximate, quantize, and convert to ONNX.

`Exporter.export_graph` creates the first `GraphVariant`. No stage modifies its arguments.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import ModelProto

from forgedeploy.export.onnx_model import to_onnx
from forgedeploy.export.onnx_writer import Target
from forgedeploy.export.quantize import QuantizedLayer, quantize_layers
from forgedeploy.graph.approximations import Approximation, apply_approximations
from forgedeploy.graph.node import Node
from forgedeploy.graph.rewrites import optimize_graph
from forgedeploy.metadata import ModelMetadata
from forgedeploy.runtime.precisions import PRECISIONS


@dataclass(frozen=True)
class GraphVariant:
    """A variant is the graph that ends in `output`, with the precision of each layer and the lossy changes so far."""

    output: Node
    precision: str
    fp32_nodes: frozenset[str] = frozenset()
    """The names of the nodes that stay FP32 because they could overflow FP16."""
    approximations: Mapping[str, Approximation] = field(default_factory=dict)
    int8_layers: Mapping[str, QuantizedLayer] = field(default_factory=dict)
    fp16_layers: Sequence[str] = ()
    """The names of the layers that were excluded from INT8 because they are sensitive to quantization."""

    def describe(self) -> dict[str, Any]:
        """Return the fields of the build report that describe this variant."""
        return {
            "kept_in_fp32": sorted(self.fp32_nodes),
            "shortcuts": [approximation.describe(name) for name, approximation in self.approximations.items()],
            "kept_in_fp16": list(self.fp16_layers),
        }


def approximate_graph(variant: GraphVariant, approximations: Mapping[str, Approximation]) -> GraphVariant:
    """Return the exact, unquantized `variant` with `approximations`, keyed by node name, applied."""
    if not approximations:
        return variant
    output = optimize_graph(apply_approximations(variant.output, approximations))
    # A new node averages the inputs of its origin, and takes its precision. A mean never exceeds the magnitude of its
    # inputs, so the activation ranges need not be measured again.
    return replace(variant, output=output, approximations=approximations)


def quantize_graph(variant: GraphVariant, input_images: Iterable[np.ndarray]) -> GraphVariant:
    """Return `variant` with each quantizable layer in INT8, calibrated on `input_images`."""
    return replace(variant, int8_layers=quantize_layers(variant.output, input_images))


def exclude_from_int8(variant: GraphVariant, layer_names: Sequence[str]) -> GraphVariant:
    """Return the quantized `variant` with the layers in `layer_names` back in FP16."""
    int8_layers = {name: layer for name, layer in variant.int8_layers.items() if name not in layer_names}
    return replace(variant, int8_layers=int8_layers, fp16_layers=[*variant.fp16_layers, *layer_names])


def convert_to_onnx(variant: GraphVariant, metadata: ModelMetadata, target: Target) -> ModelProto:
    """Return the ONNX model of `variant` for `target`, with `metadata` embedded."""
    fp32_nodes = variant.fp32_nodes if PRECISIONS[variant.precision].uses_fp16 else None
    return to_onnx(variant.output, metadata, target, fp32_nodes, variant.int8_layers)
