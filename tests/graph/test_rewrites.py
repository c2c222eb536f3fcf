"""Tests that lowering and the graph rewrites preserve a network's output."""

from functools import partial

import numpy as np
import pytest
import torch

from forgedeploy.graph import rewrites
from forgedeploy.graph.approximations import Approximation, apply_approximations
from forgedeploy.graph.execute import Program, infer_shapes
from forgedeploy.graph.lower import lower
from forgedeploy.graph.node import apply_rule, sort_topologically
from forgedeploy.graph.precision import find_overflow_risks, select_fp16_nodes
from forgedeploy.graph.rewrites.batch_encoders import batch_encoders
from forgedeploy.graph.rewrites.convert_patch_conv_to_linear import convert_patch_conv_to_linear
from forgedeploy.graph.rewrites.fold_input_normalization import fold_input_normalization
from forgedeploy.graph.rewrites.fold_layer_norm_affine import fold_layer_norm_affine
from forgedeploy.graph.rewrites.propagate_window_layout import propagate_window_layout
from forgedeploy.graph.rewrites.swap_conv_resize import swap_conv_resize
from forgedeploy.metadata import Preprocessing
from tests.networks import create_graph_example, create_perturbed_network

DFST, FLT = "dfst-unet-small", "fltnet-small"


def assert_output_matches(graph, input_batch, expected):
    torch.testing.assert_close(Program(graph)(input_batch), expected, atol=2e-5, rtol=0)


def count_ops(graph, op):
    return sum(node.op == op for node in sort_topologically(graph))


@pytest.mark.parametrize(("name", "block_count"), [(DFST, 16), (FLT, 2)])
def test_roll_and_partition_lower_to_single_permutation(name, block_count):
    graph, input_batch, expected = create_graph_example(name)
    orders = [node["order"] for node in sort_topologically(graph) if node.op == "window_attention"]
    assert len(orders) == block_count and all(sorted(order.tolist()) == list(range(len(order))) for order in orders)
    assert_output_matches(graph, input_batch, expected)


@pytest.mark.parametrize(
    ("rule", "name", "architecture", "expected_match_count"),
    [
        (rewrites.decompose_high_pass, DFST, {}, 1),
        (rewrites.decompose_high_pass, DFST, {"filter": "ideal"}, 1),
        (rewrites.fold_head_norm, DFST, {}, 1),
        (rewrites.fold_attention, DFST, {}, 3),
        (rewrites.fold_batch_norm, FLT, {}, 3),
        (convert_patch_conv_to_linear, DFST, {}, 2),
        (fold_layer_norm_affine, FLT, {}, 4),
    ],
)
def test_rule_matches_and_preserves_output(rule, name, architecture, expected_match_count):
    graph, input_batch, expected = create_graph_example(name, **architecture)
    graph, match_count = apply_rule(rule, graph)
    assert match_count == expected_match_count
    assert_output_matches(graph, input_batch, expected)


@pytest.mark.parametrize(
    ("name", "architecture", "expected_match_count"), [(DFST, {}, 2), (DFST, {"filter": "srm"}, 0), (FLT, {}, 0)]
)
def test_fold_input_normalization_makes_inputs_exact_in_bf16(name, architecture, expected_match_count):
    graph, input_batch, expected = create_graph_example(name, **architecture)
    graph, match_count = fold_input_normalization(graph)
    assert_output_matches(graph, input_batch, expected)
    normalized = Program(next(node for node in sort_topologically(graph) if node.op == "normalize_input"))(input_batch)
    assert match_count == expected_match_count and torch.equal(normalized, normalized.bfloat16().float()) == bool(
        expected_match_count
    )


@pytest.mark.parametrize(("quantized", "expected_match_count"), [((), 3), ({"decoder.1.conv", "decoder.2.conv"}, 2)])
def test_swap_conv_resize_applies_only_where_it_saves_macs(quantized, expected_match_count):
    """With size=100 the feature maps have odd resolutions, so no upsampling factor is exactly 2."""
    graph, input_batch, expected = create_graph_example(FLT, size=100, widths=(16, 32, 64))
    graph = rewrites.optimize_graph(graph)
    graph, match_count = apply_rule(partial(swap_conv_resize, shapes=infer_shapes(graph), quantized=quantized), graph)
    assert match_count == expected_match_count
    assert_output_matches(graph, input_batch, expected)


def test_single_key_attention_is_eliminated():
    graph, input_batch, expected = create_graph_example(DFST, keys=(1, 7))
    graph = rewrites.optimize_graph(graph)
    assert count_ops(graph, "attention") == 2
    assert_output_matches(graph, input_batch, expected)
    assert_output_matches(propagate_window_layout(graph)[0], input_batch, expected)


def test_gaussian_high_pass_decomposes_to_rank_one():
    graph = rewrites.optimize_graph(create_graph_example(DFST)[0])
    assert [node["left"].shape for node in sort_topologically(graph) if node.op == "high_pass"] == [(112, 112)]


def test_batch_encoders_merges_only_same_shaped_encoders():
    graph, input_batch, expected = create_graph_example(DFST)
    graph, _ = batch_encoders(rewrites.optimize_graph(graph))
    assert count_ops(graph, "window_attention") == 6 + 4
    assert_output_matches(graph, input_batch, expected)
    assert (
        batch_encoders(create_graph_example(DFST, streams="rgb")[0])[1]
        == batch_encoders(create_graph_example(DFST, rgb_depths=(3,))[0])[1]
        == 0
    )


@pytest.mark.parametrize(
    ("rule", "architecture", "expected_match_count"),
    [
        (rewrites.split_concat_linear, {"width": 80, "keys": (1,)}, 2),
        (rewrites.merge_layer_norms, {}, 2),
        (rewrites.merge_layer_norms, {"fusion": "add"}, 0),
        (rewrites.defer_value_projection, {"width": 80}, 1),
        (rewrites.reorder_head_pixel_shuffle, {}, 1),
    ],
)
def test_tensorrt_rule_matches_and_preserves_output(rule, architecture, expected_match_count):
    graph, input_batch, expected = create_graph_example(DFST, **architecture)
    graph, match_count = apply_rule(rule, batch_encoders(rewrites.optimize_graph(graph))[0])
    assert match_count == expected_match_count
    assert_output_matches(graph, input_batch, expected)


def test_reorder_head_pixel_shuffle_supports_shared_norm():
    graph, input_batch, _ = create_graph_example(DFST)
    graph = apply_approximations(rewrites.optimize_graph(graph), {"head.regroup": Approximation(16, 1, "shared_norm")})
    assert_output_matches(
        apply_rule(rewrites.reorder_head_pixel_shuffle, graph)[0], input_batch, Program(graph)(input_batch)
    )


@pytest.mark.parametrize("name", [DFST, FLT])
def test_propagate_window_layout_reduces_gathers(name):
    graph, input_batch, expected = create_graph_example(name)
    graph, block_count = propagate_window_layout(rewrites.optimize_graph(graph))
    assert block_count and all(
        node["order"] is None for node in sort_topologically(graph) if node.op == "window_attention"
    )
    assert count_ops(graph, "gather") < 2 * block_count
    assert_output_matches(graph, input_batch, expected)


@torch.no_grad()
def test_nodes_with_overflow_risk_stay_in_fp32():
    network = create_perturbed_network(DFST)
    mlp = network.detail.stages[1][0].mlp
    mlp.fc1.weight *= 3e4
    mlp.fc2.weight /= 3e4
    graph = rewrites.optimize_graph(lower(network, Preprocessing(112)))
    input_batch = torch.randint(256, (1, 112, 112, 3), dtype=torch.uint8)
    fp32_nodes = find_overflow_risks(graph, np.asarray(input_batch))
    assert fp32_nodes == {f"detail.stages.1.0.{layer}" for layer in ("mlp.fc1", "gelu", "mlp.fc2")}
    batched_graph, _ = batch_encoders(graph)
    assert Program(batched_graph, fp16_nodes=select_fp16_nodes(batched_graph, ()))(input_batch).isnan().any()
    torch.testing.assert_close(
        Program(batched_graph, fp16_nodes=select_fp16_nodes(batched_graph, fp32_nodes))(input_batch),
        Program(graph)(input_batch),
        atol=0.01,
        rtol=0,
    )


def test_pooled_keys_inherit_fp32_from_their_attention():
    graph = rewrites.optimize_graph(lower(create_perturbed_network(DFST), Preprocessing(112)))
    selected = {"fuse.0.attention": Approximation(28, 1), "fuse.1.attention": Approximation(14, 1)}
    graph = rewrites.optimize_graph(apply_approximations(graph, selected))
    fp16_nodes = select_fp16_nodes(graph, {"fuse.0.attention"})
    pools = (node for node in sort_topologically(graph) if node.op == "pool_tokens")
    assert {node["resolution"]: node.name in fp16_nodes for node in pools} == {28: False, 14: True}


def test_batch_encoders_rejects_same_shaped_encoders_with_different_windows():
    """Each encoder keeps one block of the first stage, but only the RGB encoder's is shifted."""
    removed_blocks = "rgb.stages.0.0", "detail.stages.0.1"
    narrowed = {f"{block}.{branch}": 0 for block in removed_blocks for branch in ("attn", "mlp")}
    network = create_perturbed_network(DFST, size=56, heads=(1, 2), narrowed=narrowed)
    assert batch_encoders(lower(network, Preprocessing(56)))[1] == 0
