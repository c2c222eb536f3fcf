"""Converts a convolution over non-overlapping patches to a linear layer, which both encoders can run in one launch."""

from collections import Counter

from forgedeploy.graph.node import Node


def convert_patch_conv_to_linear(node: Node, use_counts: Counter[str]) -> Node | None:
    """Return extract_patches → linear for the patch conv → flatten_to_tokens chain that ends at `node`, or None."""
    if not (chain := node.match_chain("flatten_to_tokens", "conv")):
        return None
    conv = chain[1]
    if (conv["padding"], conv["dilation"], conv["groups"]) != ((0, 0), (1, 1), 1):
        return None
    if conv["weight"].shape[2:] != (conv["stride"],) * 2 or use_counts[conv.name] > 1:
        return None
    patches = conv.inputs[0].append_op("extract_patches", node.name, patch_size=conv["stride"])
    return patches.append_op("linear", conv.name, weight=conv["weight"].flatten(1), bias=conv["bias"])
