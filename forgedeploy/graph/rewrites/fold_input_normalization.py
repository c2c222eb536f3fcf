"""Folds input normalization into the patch embeddings, so that BF16 represents each pixel exactly.

Rounding a normalized image adds high-frequency noise, which is the signal that the high-frequency stream detects. An
integer below 256 divided by a power of two needs no rounding. HFEM is linear and removes any constant offset.
"""

import torch

from forgedeploy.graph.node import Node, sort_topologically

_PIXEL_SCALE, _PIXEL_MIDPOINT = 1 / 64, 128


def fold_input_normalization(output: Node) -> tuple[Node, int]:
    """Return the rewritten graph and the number of convolutions that absorbed the normalization.

    The graph `output` is returned unchanged, with 0, if any consumer is not an unpadded, ungrouped convolution.
    """
    nodes = sort_topologically(output)
    normalization = next(node for node in nodes if node.op == "normalize_input")
    sources = {normalization} | {node for node in nodes if node.match_chain("high_pass", "normalize_input")}
    consumers = [node for node in nodes if sources & set(node.inputs) and node not in sources]
    if any(node.op != "conv" or any(node["padding"]) or node["groups"] > 1 for node in consumers):
        return output, 0
    factor = normalization["scale"] / _PIXEL_SCALE
    offset = normalization["shift"] + normalization["scale"] * _PIXEL_MIDPOINT
    rewritten: dict[Node, Node] = {}
    for node in nodes:
        params = {}
        if node is normalization:
            params = {
                "scale": torch.full_like(factor, _PIXEL_SCALE),
                "shift": torch.full_like(factor, -_PIXEL_MIDPOINT * _PIXEL_SCALE),
            }
        elif node in consumers:
            bias_offset = (node["weight"] * offset).sum((1, 2, 3)) if node.inputs[0] is normalization else 0
            params = {"weight": node["weight"] * factor, "bias": node["bias"] + bias_offset}
        rewritten[node] = node.replace_inputs_and_params(*(rewritten[source] for source in node.inputs), **params)
    return rewritten[output], len(consumers)
