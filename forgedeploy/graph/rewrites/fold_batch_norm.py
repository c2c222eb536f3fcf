"""Folds BatchNorm's scale and shift into the preceding convolution."""

from collections import Counter

from forgedeploy.graph.node import Node


def fold_batch_norm(node: Node, use_counts: Counter[str]) -> Node | None:
    """Return a single conv to replace the conv → scale → shift chain that ends at `node`, or None."""
    if not (chain := node.match_chain("shift", "scale", "conv")) or use_counts[chain[2].name] > 1:
        return None
    shift, scale, conv = chain
    bias = conv["bias"] * scale["factor"].flatten() + shift["offset"].flatten()
    return conv.replace_inputs_and_params(weight=conv["weight"] * scale["factor"][:, None], bias=bias)
