"""Eliminates attention over a single key, whose output is that key's value for every query."""

from collections import Counter

from forgedeploy.graph.node import Node


def eliminate_single_key_attention(node: Node, _: Counter[str]) -> Node | None:
    """Return a broadcast add of the value if `node` is the residual add of a single-key attention, or None."""
    if node.op != "add" or not (chain := node.inputs[1].match_chain("shift", "attention")):
        return None
    _queries, keys, values = chain[1].inputs
    if keys.op != "pool_tokens" or keys["grid_size"] != 1:
        return None
    return node.inputs[0].append_op(
        "add_broadcast", node.name, values.replace_inputs_and_params(bias=chain[0]["offset"])
    )
