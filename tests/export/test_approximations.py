"""Test the lossy graph optimizations and the search that selects them."""

import numpy as np
import pytest
import torch

import forgedeploy
from forgedeploy.export import variant_search
from forgedeploy.export.approximation_search import iter_approximation_candidates
from forgedeploy.export.graph_stages import approximate_graph
from forgedeploy.graph.approximations import Approximation, list_approximations
from forgedeploy.graph.execute import Program
from forgedeploy.graph.node import sort_topologically
from forgedeploy.graph.precision import select_fp16_nodes
from forgedeploy.loading import open_bundle
from forgedeploy.parity.tolerances import Tolerances
from forgedeploy.runtime.backend_selection import open_backend
from forgedeploy.runtime.backends.base import LoadOptions
from forgedeploy.runtime.precisions import PRECISIONS
from tests.helpers import run_cli, write_dataset
from tests.networks import create_exporter

ARCHITECTURE = {"heads": (1, 2), "rgb_depths": (1, 1), "detail_depths": (1, 1), "decoder_depths": (1,)}
FIRST_ATTENTION = "fuse.0.attention"


@torch.no_grad()
def create_attention_exporter(sharp_attention):
    """Return an exporter whose first HAFM attends to each token itself if `sharp_attention`, or else uniformly."""
    exporter = create_exporter("dfst-unet-small", **ARCHITECTURE)
    network = exporter.checkpoint.network
    for layer in (network.fuse[0].q, network.fuse[0].k):
        layer.weight.copy_(torch.eye(32) * (4 if sharp_attention else 0))
    network.fuse[0].alpha.fill_(3)
    network.head.bias += 2
    return exporter


def test_key_pooling_approximation_matches_network_built_with_pooled_keys():
    exporter = create_attention_exporter(True)
    input_batch = exporter.golden.inputs
    for grid in (1, 7):
        reference_checkpoint = create_exporter("dfst-unet-small", keys=(grid,), **ARCHITECTURE).checkpoint
        reference_checkpoint.network.load_state_dict(exporter.checkpoint.network.state_dict())
        expected = forgedeploy.models.predict(
            reference_checkpoint.network, torch.tensor(input_batch), reference_checkpoint.card.preprocessing
        ).detach()
        approximated = approximate_graph(exporter.export_graph("fp32"), {FIRST_ATTENTION: Approximation(28, grid)})
        exporter.golden = exporter.golden._replace(expected=expected.numpy())
        assert any(node.name == FIRST_ATTENTION for node in sort_topologically(approximated.output)) == (grid > 1)
        np.testing.assert_allclose(
            open_backend(LoadOptions(exporter.package_graph(approximated)), "openvino").infer(input_batch),
            expected,
            atol=1e-4,
        )


def test_pooled_keys_inherit_fp32_from_their_attention():
    variant = create_attention_exporter(True).export_graph("fp32")
    output = approximate_graph(variant, {FIRST_ATTENTION: Approximation(28, 7)}).output
    (attention,) = (node for node in sort_topologically(output) if node.name == FIRST_ATTENTION)
    pooled_keys = attention.inputs[1].name
    assert pooled_keys not in {node.name for node in sort_topologically(variant.output)}
    assert pooled_keys in select_fp16_nodes(output, ()) - select_fp16_nodes(output, {FIRST_ATTENTION})


@torch.no_grad()
def test_shared_head_norm_is_exact_when_subpixel_norms_are_equal():
    exporter = create_attention_exporter(True)
    weight = exporter.checkpoint.network.up.expand.weight.unflatten(0, (16, -1))
    weight.copy_(torch.stack([weight[0].roll(shift, 0) for shift in range(16)]))
    approximated = approximate_graph(
        exporter.export_graph("fp32"), {"head.regroup": list_approximations(exporter.graph)["head.regroup"][0]}
    )
    assert next(node for node in sort_topologically(approximated.output) if node.name == "up.expand")[
        "weight"
    ].shape == (
        32,
        32,
    )
    np.testing.assert_allclose(
        Program(approximated.output)(torch.tensor(exporter.golden.inputs)), exporter.golden.expected, atol=1e-4
    )


def test_search_skips_key_pooling_for_sensitive_model():
    input_batch = np.random.default_rng(0).integers(256, size=(3, 112, 112, 3), dtype=np.uint8)

    def get_first_candidate(exporter):
        return next(
            iter_approximation_candidates(
                exporter.graph, list(input_batch), Tolerances(**PRECISIONS["fp16"].tolerances), 0.1, 0.5
            )
        )

    assert get_first_candidate(create_attention_exporter(False))[FIRST_ATTENTION] == Approximation(
        28, 1
    ) and FIRST_ATTENTION not in get_first_candidate(create_attention_exporter(True))


@pytest.mark.slow
def test_build_reports_approximations_and_drops_those_failing_parity(tmp_path, monkeypatch):
    data, options = write_dataset(tmp_path / "data", 24, 12, 112), ("--batch", "1,1,1", "--gate-photos", 16)
    monkeypatch.setattr("forgedeploy.hardware.has_cpu_bf16", lambda: False)
    for sharp_attention in (True, False):
        create_attention_exporter(sharp_attention).checkpoint.save(tmp_path / str(sharp_attention))

    def build_and_list_approximations(checkpoint, *extra_options):
        result = run_cli("build", tmp_path / checkpoint, "--out", tmp_path / "b", *options, *extra_options)
        assert result.exit_code == 0 and all(
            line in result.stdout for line in open_bundle(tmp_path / "b").report["shortcuts"]
        )
        return open_bundle(tmp_path / "b").report["shortcuts"]

    assert build_and_list_approximations("False", "--data", data)[0] == "fuse.0.attention attends to 1 of 784 keys"
    assert (
        build_and_list_approximations("False", "--data", data, "--exact")
        == build_and_list_approximations("False", "--data", data, "--precision", "fp32")
        == build_and_list_approximations("False")
        == []
    )
    monkeypatch.setattr(
        variant_search, "iter_approximation_candidates", lambda *_: [{FIRST_ATTENTION: Approximation(28, 1)}, {}]
    )
    assert build_and_list_approximations("True", "--data", data) == []
