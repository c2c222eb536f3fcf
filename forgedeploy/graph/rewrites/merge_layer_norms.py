"""Merges the two LayerNorms before a decoder stage's `join` layer into one that follows the concatenation.

TensorRT fuses a gather and a concatenation into a norm that follows them, but splits a norm that precedes them.
"""

from collections import Counter

import torch

from forgedeploy.graph.node import Node


def merge_layer_norms(node: Node, _: Counter[str]) -> Node | None:
    """Return the decoder's linear `node` with its two input LayerNorms merged, or None."""
    if not (chain := node.match_chain("linear", "concat", "gather", "layer_norm")):
        return None
    _join, concat, gather, up_norm = chain
    if (skip_norm := concat.inputs[1]).op != "layer_norm" or skip_norm["eps"] != up_norm["eps"]:
        return None
    width, norms = len(up_norm["weight"]), (up_norm, skip_norm)
    weight, bias = (torch.cat([norm[key] for norm in norms]) for key in ("weight", "bias"))
    x = gather.replace_inputs_and_params(*up_norm.inputs)
    x = x.append_derived_op("concat", norms, *skip_norm.inputs, **concat.params)
    x = x.append_derived_op("reshape_tokens", norms, label="split", width=width)
    x = x.append_derived_op("layer_norm", norms, weight=torch.ones(width), bias=torch.zeros(width), eps=up_norm["eps"])
    x = x.append_derived_op("reshape_tokens", norms, label="merge", width=2 * width)
    return node.replace_inputs_and_params(x, weight=node["weight"] * weight, bias=node["bias"] + node["weight"] @ bias)
