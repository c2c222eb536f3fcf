"""Exact graph rewrites, one per module. Each preserves the outputs up to rounding error."""

from collections.abc import Collection

from forgedeploy.graph.node import Node, Rule, apply_rule
from forgedeploy.graph.rewrites.decompose_high_pass import decompose_high_pass
from forgedeploy.graph.rewrites.defer_value_projection import defer_value_projection
from forgedeploy.graph.rewrites.eliminate_single_key_attention import eliminate_single_key_attention
from forgedeploy.graph.rewrites.fold_attention import fold_attention
from forgedeploy.graph.rewrites.fold_batch_norm import fold_batch_norm
from forgedeploy.graph.rewrites.fold_head_norm import fold_head_norm
from forgedeploy.graph.rewrites.fold_input_normalization import fold_input_normalization
from forgedeploy.graph.rewrites.fold_layer_norm_affine import fold_layer_norm_affine
from forgedeploy.graph.rewrites.merge_layer_norms import merge_layer_norms
from forgedeploy.graph.rewrites.reorder_head_pixel_shuffle import reorder_head_pixel_shuffle
from forgedeploy.graph.rewrites.split_concat_linear import split_concat_linear

RULES: tuple[Rule, ...] = (
    decompose_high_pass,
    fold_head_norm,
    fold_attention,
    fold_batch_norm,
    fold_layer_norm_affine,
    eliminate_single_key_attention,
)


def optimize_graph(output: Node) -> Node:
    """Return the graph `output` after the rewrites that benefit every runtime."""
    for rule in RULES:
        output, _ = apply_rule(rule, output)
    return fold_input_normalization(output)[0]


def optimize_for_tensorrt(output: Node, quantized: Collection[str]) -> Node:
    """Return the graph `output` after the TensorRT-specific rewrites.

    The rules that reshape a layer's weights are skipped if `quantized` names any INT8 layer.
    """
    for rule in (
        reorder_head_pixel_shuffle,
        *(() if quantized else (split_concat_linear, merge_layer_norms, defer_value_projection)),
    ):
        output, _ = apply_rule(rule, output)
    return output
