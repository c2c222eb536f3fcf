"""Moves the value projection after an attention that TensorRT does not fuse, so that only the tokens are padded."""

from collections import Counter

from forgedeploy.graph.node import Node
from forgedeploy.graph.ops import MAX_FUSED_HEAD_DIM


def defer_value_projection(node: Node, _: Counter[str]) -> Node | None:
    """Return attention → linear to replace the attention → shift chain that ends at `node`, or None.

    `fold_attention` must have been applied first.
    """
    if not (chain := node.match_chain("shift", "attention")):
        return None
    queries, keys, values = chain[1].inputs
    if len(values["weight"]) <= MAX_FUSED_HEAD_DIM or keys.op == "pool_tokens":
        return None
    attention = chain[1].replace_inputs_and_params(queries, keys, keys)
    return attention.append_derived_op("linear", [values, node], weight=values["weight"], bias=node["offset"])
