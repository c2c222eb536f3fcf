"""Measure each layer's sensitivity to INT8, and the fraction of MACs that run in INT8."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from forgedeploy.export.onnx_writer import parse_layer_origins
from forgedeploy.export.quantize import QuantizedLayer
from forgedeploy.graph import ops
from forgedeploy.graph.execute import Program, generate_random_signs, infer_shapes
from forgedeploy.graph.node import Node, sort_topologically


def count_macs(output: Node) -> dict[str, int]:
    """Return the MACs per image of each linear and convolution layer of the graph `output`, by name."""
    shapes = infer_shapes(output)
    layers = (node for node in sort_topologically(output) if node.op in ("linear", "conv"))
    return {node.name: int(np.prod(shapes[node.name])) * node["weight"][0].numel() for node in layers}


def compute_int8_coverage(mac_counts: Mapping[str, int], runtime_layers: Iterable[str]) -> float:
    """Return the fraction of `mac_counts` that belongs to `runtime_layers`, the names of a runtime's INT8 layers."""
    int8_names = {origin for layer_name in runtime_layers for origin in parse_layer_origins(layer_name)}
    return sum(mac_count for name, mac_count in mac_counts.items() if name in int8_names) / sum(mac_counts.values())


def _compute_quantized_output(node: Node, layer: QuantizedLayer, x: Tensor) -> Tensor:
    scale, _ = layer.get_input_quantization(symmetric=True)  # Symmetric is the coarser of the two schemes.
    x = x if layer.smoothquant_scales is None else x / layer.smoothquant_scales
    weight = layer.quantized_weight * layer.scales.reshape(-1, *[1] * (layer.quantized_weight.ndim - 1))
    return getattr(ops, node.op)((x / scale).round().clamp(-128, 127) * scale, **node.params | {"weight": weight})


def rank_by_sensitivity(
    output: Node, quantized: Mapping[str, QuantizedLayer], input_images: Iterable[np.ndarray]
) -> list[str]:
    """Return the names in `quantized`, in descending order of the probability error that each alone would cause.

    One backward pass for each of `input_images` gives every layer's effect to first order.
    """
    sensitivity: dict[str, float] = defaultdict(float)
    generator, program = torch.Generator().manual_seed(0), Program(output)

    def observe(node: Node, inputs: list[Tensor], value: Tensor) -> None:
        if node.op == "normalize_input":
            value.requires_grad_()
        elif node.name in quantized:
            with torch.no_grad():
                error = _compute_quantized_output(node, quantized[node.name], inputs[0]) - value

            def accumulate_sensitivity(gradient: Tensor) -> None:
                sensitivity[node.name] += float((gradient * error).sum(2 if node.op == "linear" else 1).square().sum())

            value.register_hook(accumulate_sensitivity)

    for input_image in input_images:
        with torch.enable_grad():
            probability = program(torch.tensor(input_image[None]), observe)
            (probability * generate_random_signs(probability, generator)).sum().backward()
    return sorted(quantized, key=lambda name: -sensitivity[name])
