"""Reduces HAFM from three projections to two.

Wq·Wkᵀ is a single matrix, so the tokens serve as keys directly. The key bias adds a constant to each row of scores,
which softmax ignores. α is folded into the value weights, and the value bias is added after the attention, whose
weights sum to 1.
"""

from collections import Counter

from forgedeploy.graph.node import Node


def fold_attention(node: Node, _: Counter[str]) -> Node | None:
    """Return the folded form of the attention → scale chain that ends at `node`, or None."""
    if not (chain := node.match_chain("scale", "attention")):
        return None
    q, k, v = chain[1].inputs
    if any(projection.op != "linear" for projection in (q, k, v)):
        return None
    key_weight = k["weight"].double().T
    q = q.replace_inputs_and_params(
        weight=(key_weight @ q["weight"].double()).float(), bias=(key_weight @ q["bias"].double()).float()
    )
    offset = v["bias"] * node["factor"]
    v = v.replace_inputs_and_params(weight=v["weight"] * node["factor"], bias=None)
    return chain[1].replace_inputs_and_params(q, k.inputs[0], v).append_op("shift", node.name, offset=offset)
