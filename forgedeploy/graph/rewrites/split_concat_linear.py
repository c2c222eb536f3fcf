"""Splits a Linear over two concatenated encoder branches into a sum of Linears, which avoids the concat's copy."""

from collections import Counter

import torch

from forgedeploy.graph.node import Node
from forgedeploy.graph.ops import MAX_FUSED_HEAD_DIM


def split_concat_linear(node: Node, use_counts: Counter[str]) -> Node | None:
    """Return the concat → linear → gelu chain that ends at `node` without its concat, or None.

    `batch_encoders` must have been applied first. The rule is skipped before a fused attention, where it would increase
    TensorRT's memory use by a third.
    """
    if not (chain := node.match_chain("gelu", "linear", "concat", "select_branch")):
        return None
    linear, (batched,), second_input = chain[1], chain[3].inputs, chain[2].inputs[1]
    feeds_queries = use_counts[node.name] > 2  # The residual and the keys are the other two uses.
    if second_input.inputs != (batched,) or (feeds_queries and len(linear["weight"]) <= MAX_FUSED_HEAD_DIM):
        return None
    weight, bias = torch.stack(linear["weight"].chunk(2, 1)), linear["bias"].expand(2, -1) / 2
    batched_linear = batched.append_derived_op("linear", [linear], weight=weight, bias=bias)
    first_branch, second_branch = (
        batched_linear.append_derived_op("select_branch", [linear], label=f"branch{index}", index=index)
        for index in range(2)
    )
    return node.replace_inputs_and_params(first_branch.append_derived_op("add", [linear], second_branch))
