"""Keeps tokens in window order from block to block, for runtimes that cannot gather inside attention.

The residual stream is permuted once at each block's input, and token-wise layers operate in any token order.
"""

import torch
from torch import Tensor

from forgedeploy.graph.node import Node, sort_topologically

_TOKENWISE_OPS = ("linear", "layer_norm", "gelu", "add", "concat", "scale", "divide_by_rms")

_PermutedNode = tuple[Node, Tensor | None]
"""A node and the position of each original token in its output. None means the original order."""


def _reorder_tokens(permuted: _PermutedNode, order: Tensor | None, name: str) -> Node:
    """Return the node of `permuted` with original token `order[i]` at index i, adding a gather `name` if needed."""
    node, positions = permuted
    indices = positions if order is None else order if positions is None else positions[order]
    if indices is None or torch.equal(indices, torch.arange(len(indices))):
        return node
    return node.append_op("gather", name, indices=indices)


def propagate_window_layout(output: Node) -> tuple[Node, int]:
    """Return the rewritten graph and the number of attention blocks in `output`.

    Explicit gather nodes replace the `order` of each window attention.
    """
    nodes = sort_topologically(output)
    blocks = (node.match_chain("window_attention", "linear", "layer_norm") for node in nodes)
    block_input_orders = {block[2].inputs[0]: block[0]["order"] for block in blocks if block}
    permuted_nodes: dict[Node, _PermutedNode] = {}
    for node in nodes:
        sources = [permuted_nodes[source] for source in node.inputs]
        positions = sources[0][1] if sources else None
        if node.op == "gather":
            permuted_nodes[node] = sources[0][0], node["indices"] if positions is None else positions[node["indices"]]
        elif node.op == "window_attention":
            permuted_nodes[node] = (
                node.replace_inputs_and_params(
                    _reorder_tokens(sources[0], node["order"], f"{node.name}.in"), order=None
                ),
                node["order"].argsort(),
            )
        elif node.op == "pool_tokens" and node["grid_size"] == 1:
            permuted_nodes[node] = node.replace_inputs_and_params(sources[0][0]), None
        elif node.op == "add_broadcast":
            permuted_nodes[node] = node.replace_inputs_and_params(sources[0][0], sources[1][0]), positions
        elif node.op == "attention":  # Keys can have any order and count, provided that the values match them.
            (q, _), (k, key_positions), _ = sources
            v = _reorder_tokens(
                sources[2], None if key_positions is None else key_positions.argsort(), f"{node.name}.values"
            )
            permuted_nodes[node] = node.replace_inputs_and_params(q, k, v), positions
        else:
            if node.op not in _TOKENWISE_OPS and not (node.op == "shift" and node["offset"].ndim == 1):
                positions = None
            order = None if positions is None else positions.argsort()
            permuted_nodes[node] = (
                node.replace_inputs_and_params(
                    *(_reorder_tokens(source, order, f"{node.name}.in{index}") for index, source in enumerate(sources))
                ),
                positions,
            )
        if (order := block_input_orders.get(node)) is not None:
            permuted_nodes[node] = _reorder_tokens(permuted_nodes[node], order, f"{node.name}.windows"), order.argsort()
    return permuted_nodes[output][0], len(block_input_orders)
