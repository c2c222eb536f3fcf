"""Moves the head's sub-pixels into row order before normalization, so that TensorRT fuses both into one kernel."""

from collections import Counter

import torch

from forgedeploy.graph.node import Node


def reorder_head_pixel_shuffle(node: Node, _: Counter[str]) -> Node | None:
    """Return the divide_by_rms → pixel_shuffle chain that ends at `node` with its inputs shuffled, or None.

    `fold_head_norm` must have been applied first.
    """
    if not (chain := node.match_chain("pixel_shuffle", "divide_by_rms")):
        return None
    resolution, factor, (projection, norm_input) = node["resolution"], node["factor"], chain[1].inputs
    order = torch.arange(resolution * resolution * factor).reshape(resolution, resolution, factor).mT.flatten()

    def reorder_by_row(x: Node) -> Node:
        row_segments = x.append_derived_op("reshape_tokens", [x], width=len(x["weight"]) // factor)
        return row_segments.append_derived_op("gather", [x], indices=order)

    has_shared_norm = chain[1].params.get("group_count") == 1
    norm_input = (
        norm_input.append_derived_op("gather", [norm_input], indices=order // factor)
        if has_shared_norm
        else reorder_by_row(norm_input)
    )
    logits = (
        chain[1]
        .replace_inputs_and_params(reorder_by_row(projection), norm_input)
        .append_derived_op("reshape_tokens", [node], width=1)
    )
    return node.replace_inputs_and_params(logits, resolution=resolution * factor, factor=1)
