"""Lossy graph rewrites, which each model must validate with the parity check.

HAFM can attend to keys that are average-pooled to a coarse grid, and the head can normalize all sub-pixels of a token
by a single root mean square.
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch

from forgedeploy.graph.execute import infer_shapes
from forgedeploy.graph.node import Node, apply_rule, sort_topologically

_MIN_KEY_GRID_SIZE = 7


class Approximation(NamedTuple):
    """A lossy reduction of a node's key grid or normalization groups from `original_size` to `target_size`."""

    original_size: int
    """The resolution of an attention node's feature map, or the head's sub-pixel count."""
    target_size: int
    kind: Literal["key_pooling", "shared_norm"] = "key_pooling"

    def describe(self, node_name: str) -> str:
        """Return a one-line description of this approximation as applied to the node `node_name`."""
        if self.kind == "shared_norm":
            return f"the head computes 1 norm per token instead of {self.original_size}"
        return f"{node_name} attends to {self.target_size**2} of {self.original_size**2:,} keys"


def list_approximations(output: Node) -> dict[str, list[Approximation]]:
    """Return the candidate approximations for the graph `output` by node name, with the largest savings first."""
    nodes = [node for node in sort_topologically(output) if node.op in ("attention", "divide_by_rms")]
    shapes, approximations = infer_shapes(output) if nodes else {}, {}
    for node in sorted(nodes, key=lambda node: (-shapes[node.name][0], node.op)):
        token_count, group_count = shapes[node.name]
        if node.op == "divide_by_rms":
            approximations[node.name] = [Approximation(group_count, 1, "shared_norm")]
        elif node.inputs[1].op != "pool_tokens":
            resolution = math.isqrt(token_count)
            grid_sizes = [
                1,
                *(
                    resolution // stride
                    for stride in (8, 4, 2)
                    if resolution % stride == 0 and resolution // stride >= _MIN_KEY_GRID_SIZE
                ),
            ]
            approximations[node.name] = [Approximation(resolution, grid_size) for grid_size in grid_sizes]
    return approximations


def apply_approximations(output: Node, selected: Mapping[str, Approximation]) -> Node:
    """Return the graph `output` with the `selected` approximations applied by node name.

    `fold_attention` and `fold_head_norm` must have been applied first.
    """

    def rewrite_node(node: Node, _: Counter[str]) -> Node | None:
        if not (approximation := selected.get(node.name)):
            return None
        if node.op == "divide_by_rms":
            projection, norm_input = node.inputs
            return node.replace_inputs_and_params(
                projection, _reduce_norm_input(norm_input, approximation.original_size), group_count=1
            )
        queries, tokens, values = node.inputs
        keys = tokens.append_derived_op(
            "pool_tokens", [node], resolution=approximation.original_size, grid_size=approximation.target_size
        )
        return node.replace_inputs_and_params(queries, keys, values.replace_inputs_and_params(keys))

    return apply_rule(rewrite_node, output)[0]


def _reduce_norm_input(norm_input: Node, group_count: int) -> Node:
    """Return a linear node `group_count` times narrower than `norm_input` whose output has the same mean square."""
    weight = norm_input["weight"].double()
    bias = torch.zeros(len(weight)) if norm_input["bias"] is None else norm_input["bias"]
    r_factor = (
        torch.linalg.qr(torch.column_stack([weight, bias.double()]), "r").R[: len(weight) // group_count]
        / group_count**0.5
    )
    return norm_input.replace_inputs_and_params(
        weight=r_factor[:, :-1].float(), bias=None if norm_input["bias"] is None else r_factor[:, -1].float()
    )
