"""Folds a LayerNorm's weight and bias into the Linear that is its only consumer."""

from collections import Counter

import torch

from forgedeploy.graph.node import Node


def fold_layer_norm_affine(node: Node, use_counts: Counter[str]) -> Node | None:
    """Return the linear `node` with the affine parameters of its input LayerNorm folded in, or None."""
    if not (chain := node.match_chain("linear", "layer_norm")) or use_counts[(norm := chain[1]).name] != 1:
        return None
    bias = node["weight"] @ norm["bias"] + (0 if node["bias"] is None else node["bias"])
    identity_affine_norm = norm.replace_inputs_and_params(
        weight=torch.ones_like(norm["weight"]), bias=torch.zeros_like(norm["bias"])
    )
    return node.replace_inputs_and_params(identity_affine_norm, weight=node["weight"] * norm["weight"], bias=bias)
