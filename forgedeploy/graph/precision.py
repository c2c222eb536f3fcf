"""Selection of the nodes that can compute in FP16.

CPU runtimes upcast FP16, so an overflow can only be detected from the value ranges.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np
import torch
from torch import Tensor

from forgedeploy.errors import BackendError
from forgedeploy.graph.execute import Program
from forgedeploy.graph.node import Node, sort_topologically

FP16_MAGNITUDE_LIMIT = 65504 / 8
"""The FP16 maximum, with headroom for activations eight times the largest observed."""

FP32_ONLY_OPS = ("input", "normalize_input", "high_pass", "compute_probability")
"""HFEM computes a small difference of large values, and FP16 has little resolution near a probability of 1."""


def _compute_absmax(value: Tensor) -> float:
    minimum, maximum = value.aminmax()
    return float(torch.maximum(-minimum, maximum))


def _compute_score_bound(node: Node, inputs: list[Tensor]) -> float:
    """Return an upper bound on the attention scores of `node`, which no node outputs, or 0 for other operations."""
    if node.op == "window_attention":
        inputs = list(inputs[0].unflatten(2, (3, node["bias"].shape[-3], -1)).unbind(2))
    elif node.op != "attention":
        return 0.0
    return _compute_absmax(inputs[0].norm(dim=-1)) * _compute_absmax(inputs[1].norm(dim=-1))


def generate_extreme_inputs(size: int) -> list[np.ndarray]:
    """Return a white image and binary noise, uint8 [size, size, 3], which bound the early layers' activations."""
    noise = np.random.default_rng(0).integers(0, 2, (size, size, 3), np.uint8) * np.uint8(255)
    return [np.full_like(noise, 255), noise]


@torch.no_grad()
def find_overflow_risks(output: Node, input_images: Iterable[np.ndarray]) -> set[str]:
    """Return the names of the nodes whose weights, inputs, attention scores or outputs exceed `FP16_MAGNITUDE_LIMIT`.

    The ranges are measured by running the graph `output` on `input_images` and on the extreme inputs.
    """
    output_absmax: dict[str, float] = defaultdict(float)
    score_bounds: dict[str, float] = defaultdict(float)

    def record_ranges(node: Node, inputs: list[Tensor], value: Tensor) -> None:
        if not np.isfinite(absmax := _compute_absmax(value)):
            raise BackendError(
                f"The network outputs NaN or infinity at node {node.name}. Retrain it, or use an earlier checkpoint."
            )
        output_absmax[node.name] = max(output_absmax[node.name], absmax)
        score_bounds[node.name] = max(score_bounds[node.name], _compute_score_bound(node, inputs))

    nodes, program = sort_topologically(output), Program(output)
    for input_image in (*input_images, *generate_extreme_inputs(nodes[0]["size"])):
        program(torch.tensor(input_image[None]), record_ranges)

    def compute_node_absmax(node: Node) -> float:
        weight_absmax = [
            _compute_absmax(param)
            for param in node.params.values()
            if isinstance(param, Tensor) and param.is_floating_point()
        ]
        return max(
            score_bounds[node.name], *weight_absmax, *(output_absmax[operand.name] for operand in (node, *node.inputs))
        )

    return {node.name for node in nodes[1:] if compute_node_absmax(node) > FP16_MAGNITUDE_LIMIT}


def select_fp16_nodes(output: Node, fp32_nodes: Collection[str] | None) -> set[str]:
    """Return the names of the FP16 nodes of the graph `output`, or an empty set if `fp32_nodes` is None.

    `FP32_ONLY_OPS`, `fp32_nodes` and each node with one of its `origins` in `fp32_nodes` are excluded.
    """
    fp16_nodes: set[str] = set()
    for node in sort_topologically(output) if fp32_nodes is not None else ():
        if node.op in ("gather", "reshape_tokens", "select_branch", "select_output"):
            is_fp16 = node.inputs[0].name in fp16_nodes
        else:
            is_fp16 = node.op not in FP32_ONLY_OPS and set(node.origins).isdisjoint(fp32_nodes or ())
        if is_fp16:
            fp16_nodes.add(node.name)
    return fp16_nodes
