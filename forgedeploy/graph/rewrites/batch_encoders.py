"""Batches the two encoders together, which halves their GPU kernel launches.

From the patch embedding on, the batch holds every RGB map followed by every high-frequency map. Each Linear weight and
position bias gets a leading axis with one entry per encoder branch.
"""

from typing import Any

import torch
from torch import Tensor

from forgedeploy.graph.node import Node, apply_rule, sort_topologically
from forgedeploy.graph.rewrites.convert_patch_conv_to_linear import convert_patch_conv_to_linear
from forgedeploy.graph.rewrites.fold_layer_norm_affine import fold_layer_norm_affine


def _find_encoders(output: Node) -> list[list[Node]]:
    """Return, for each extract_patches node of the graph `output`, the nodes that depend on it and on no other one."""
    roots: dict[Node, set[Node]] = {}
    for node in sort_topologically(output):
        roots[node] = {node} if node.op == "extract_patches" else {root for x in node.inputs for root in roots[x]}
    return [[node for node in roots if roots[node] == {root}] for root in roots if root.op == "extract_patches"]


def _get_stacked_keys(node: Node) -> tuple[str, ...]:
    """Return the keys of the parameters of `node` that may differ between the encoders."""
    if node.op == "linear" or node.match_chain("layer_norm", "linear", "extract_patches"):
        return "weight", "bias"
    return ("bias",) if node.op == "window_attention" else ()


def _are_params_compatible(first: Any, second: Any, stacked: bool) -> bool:
    """Return whether two parameter values are equal or, if they will be `stacked`, are tensors of one shape."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape if stacked else torch.equal(first, second)
    return not stacked and type(first) is type(second) and first == second


def _pair_encoder_nodes(output: Node) -> dict[Node, Node]:
    """Return the second encoder's node for each node of the first, or {} unless `output` has 2 isomorphic encoders."""
    encoders = _find_encoders(output)
    if len(encoders) != 2 or len(encoders[0]) != len(encoders[1]):
        return {}
    pairs = dict(zip(*encoders, strict=True))
    for first, second in pairs.items():
        if first.op != second.op or first.params.keys() != second.params.keys():
            return {}
        if first.op != "extract_patches" and tuple(map(pairs.get, first.inputs)) != second.inputs:
            return {}
        if not all(
            _are_params_compatible(first[key], second[key], key in _get_stacked_keys(first)) for key in first.params
        ):
            return {}
    return pairs


def _batch_pair(first: Node, second: Node, batched_nodes: dict[Node, Node]) -> Node:
    """Return a node that computes `first` and `second`. `batched_nodes` has that node for each input of `first`."""
    pair = first, second
    if first.op == "extract_patches":
        images = first.inputs[0].append_derived_op("concat", pair, second.inputs[0], axis=0)
        return images.append_derived_op(first.op, pair, **first.params)
    x, *other_inputs = (batched_nodes[source] for source in first.inputs)
    stacked_params: dict[str, Any] = {key: torch.stack([first[key], second[key]]) for key in _get_stacked_keys(first)}
    if first.op == "layer_norm" and stacked_params:
        identity_affine: dict[str, Any] = {
            "weight": torch.ones_like(first["weight"]),
            "bias": torch.zeros_like(first["bias"]),
        }
        x = x.append_derived_op("layer_norm", pair, **first.params | identity_affine)
        return x.append_derived_op("apply_branch_affine", pair, **stacked_params)
    return x.append_derived_op(first.op, pair, *other_inputs, **first.params | stacked_params)


def batch_encoders(output: Node) -> tuple[Node, int]:
    """Return the rewritten graph and the merged pair count, which is 0 unless `output` has two isomorphic encoders."""
    prepared, embedding_count = apply_rule(convert_patch_conv_to_linear, output)
    if embedding_count != 2:
        return output, 0
    prepared, _ = apply_rule(fold_layer_norm_affine, prepared)  # Makes the later LayerNorms of both encoders equal.
    if not (pairs := _pair_encoder_nodes(prepared)):
        return output, 0
    batched_nodes: dict[Node, Node] = {}
    rewritten: dict[Node, Node] = {}
    for first, second in pairs.items():
        batched_nodes[first] = _batch_pair(first, second, batched_nodes)
        for index, node in enumerate((first, second)):
            rewritten[node] = batched_nodes[first].append_derived_op("select_branch", [node], index=index)
    for node in sort_topologically(prepared):
        if node not in rewritten:
            rewritten[node] = node.replace_inputs_and_params(*(rewritten[source] for source in node.inputs))
    return rewritten[prepared], len(pairs)
