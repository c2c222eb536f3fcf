"""Tests that lowering either preserves each layer setting in the exported ONNX model or rejects it."""

import pytest
import torch
from torch import nn

from forgedeploy import models
from forgedeploy.errors import UsageError
from forgedeploy.export.onnx_model import to_onnx
from forgedeploy.graph.execute import Program
from forgedeploy.graph.lower import LOWERINGS, lower
from forgedeploy.graph.networks.layers import Lowering
from forgedeploy.graph.node import Node, count_uses
from forgedeploy.graph.rewrites import optimize_graph
from forgedeploy.graph.rewrites.convert_patch_conv_to_linear import convert_patch_conv_to_linear
from forgedeploy.metadata import ModelMetadata, Preprocessing
from forgedeploy.models.swin import PatchExpanding
from forgedeploy.utils.telemetry import import_onnxruntime
from tests.networks import create_perturbed_network

DFST, FLT = "dfst-unet-small", "fltnet-small"
ARCHITECTURES = {DFST: {"size": 16, "window": 2, "heads": (1, 2), "width": 12}, FLT: {"size": 64}}


class StandardizedConv(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight / self.weight.std(), self.bias)


def create_network_with_layer(model, layer_name, layer):
    network = create_perturbed_network(model, **ARCHITECTURES[model])
    network.set_submodule(layer_name, layer)
    return network.eval()


def assert_exports_match(network, input_batch, expected):
    preprocessing = Preprocessing(network.config.size)
    graph = optimize_graph(lower(network, preprocessing))
    for target in ("gpu", "cpu"):
        content = to_onnx(graph, ModelMetadata("test", {}, preprocessing), target).SerializeToString()
        session = import_onnxruntime().InferenceSession(content, providers=["CPUExecutionProvider"])
        (actual,) = session.run(["probability"], {"images": input_batch.numpy()})
        torch.testing.assert_close(torch.tensor(actual), expected, atol=2e-5, rtol=0)


SUPPORTED_LAYERS = {
    "dilation": (FLT, "conv2", lambda: nn.Conv2d(16, 32, 3, 2, padding=2, dilation=2)),
    "rectangular kernel": (FLT, "conv2", lambda: nn.Conv2d(16, 32, (1, 5), 2, padding=(0, 2))),
    "valid padding": (FLT, "head", lambda: nn.Conv2d(16, 1, 1, padding="valid")),
    "same padding after resize": (FLT, "decoder.2.conv", lambda: nn.Conv2d(48, 16, 3, padding="same", dilation=3)),
    "groups after resize": (FLT, "decoder.2.conv", lambda: nn.Conv2d(48, 16, 3, padding=1, groups=4)),
    "weight norm": (FLT, "head", lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(16, 1, 1))),
    "BatchNorm without affine": (FLT, "decoder.0.norm", lambda: nn.BatchNorm2d(64, eps=0.5, affine=False)),
    "grouped patch embedding": (DFST, "rgb.down.0.proj", lambda: nn.Conv2d(3, 12, 4, 4, groups=3)),
    "LayerNorm without affine": (DFST, "rgb.stages.0.0.norm1", lambda: nn.LayerNorm(12, elementwise_affine=False)),
    "different eps per encoder": (DFST, "detail.stages.0.0.norm1", lambda: nn.LayerNorm(12, eps=2.0, bias=False)),
    "qkv without bias": (DFST, "rgb.stages.0.0.attn.qkv", lambda: nn.Linear(12, 36, bias=False)),
}


@pytest.mark.parametrize("case", SUPPORTED_LAYERS)
@torch.no_grad()
def test_layer_setting_is_preserved_in_onnx(case):
    model, layer_name, create_layer = SUPPORTED_LAYERS[case]
    torch.manual_seed(0)
    network = create_network_with_layer(model, layer_name, create_layer())
    size = network.config.size
    input_batch = torch.randint(256, (1, size, size, 3), dtype=torch.uint8)
    assert_exports_match(network, input_batch, models.predict(network, input_batch, Preprocessing(size)))


@pytest.mark.parametrize(
    ("layer_name", "layer", "message"),
    [
        ("conv2", nn.Conv2d(16, 32, 3, 2, 1, padding_mode="reflect"), "padding_mode is 'reflect'"),
        ("conv2", nn.Conv2d(16, 32, 3, (2, 1), 1), "not square"),
        ("conv2", nn.Conv2d(16, 32, (1, 3), 2, 1), "not square"),
        ("conv2", nn.Conv2d(16, 32, 2, padding="same"), "asymmetric"),
        ("conv2", StandardizedConv(16, 32, 3, 2, 1), "StandardizedConv has its own forward"),
        ("conv2", nn.utils.spectral_norm(nn.Conv2d(16, 32, 3, 2, 1)), "forward hook"),
        ("decoder.0.norm", nn.BatchNorm2d(64, track_running_stats=False), "track_running_stats"),
        ("decoder.0.norm", nn.GroupNorm(2, 64), "GroupNorm has its own forward"),
        ("transformer.blocks.0.norm1", nn.LayerNorm((2, 64)), "normalized_shape"),
    ],
)
def test_unsupported_layer_setting_is_rejected(layer_name, layer, message):
    with pytest.raises(UsageError, match=f"Cannot export {layer_name}: .*{message}"):
        lower(create_network_with_layer(FLT, layer_name, layer), Preprocessing(64))


def test_reused_layer_and_unregistered_network_are_rejected(monkeypatch):
    network = models.create(FLT)
    network.transformer.blocks[1].norm1 = network.transformer.blocks[0].norm1
    with pytest.raises(UsageError, match=r"2 graph nodes are named 'transformer\.blocks\.0\.norm1'"):
        lower(network, Preprocessing(128))
    monkeypatch.delitem(LOWERINGS, type(network))
    with pytest.raises(UsageError, match="FltNet has no lowering"):
        lower(network, Preprocessing(128))


@torch.no_grad()
def test_patch_expanding_supports_any_factor():
    layer, x = PatchExpanding(8, 4, 3), torch.randn(1, 2, 2, 8)
    graph = Lowering(layer).lower_patch_expanding(Node("input", "x"), layer, 2)
    torch.testing.assert_close(Program(graph)(x.flatten(1, 2)), layer(x).flatten(1, 2))


@pytest.mark.parametrize("settings", [{"dilation": 2}, {"groups": 3}])
def test_dilated_or_grouped_patch_conv_is_not_converted_to_linear(settings):
    layer = nn.Conv2d(3, 6, 2, 2, **settings)
    graph = Lowering(layer).lower_conv(Node("input", "x"), layer).append_op("flatten_to_tokens", "tokens")
    assert convert_patch_conv_to_linear(graph, count_uses(graph)) is None


@torch.no_grad()
def test_batch_norm_that_cannot_be_folded_exports(monkeypatch):
    network = create_perturbed_network(FLT, size=64)
    network.decoder[0].norm = norm = nn.BatchNorm2d(1, eps=3.0).eval()
    network.head = head = nn.Conv2d(3, 1, 1)

    def lower_network(lowering, x, _):
        x = lowering.lower_conv(x, head)
        return lowering.lower_batch_norm(x, norm).append_op("add", "residual", x)  # The residual prevents folding.

    monkeypatch.setitem(LOWERINGS, type(network), lower_network)
    input_batch, preprocessing = torch.randint(256, (1, 64, 64, 3), dtype=torch.uint8), Preprocessing(64)
    x = head(models.normalize_input(input_batch, preprocessing))
    assert_exports_match(network, input_batch, (norm(x) + x)[:, 0].sigmoid())
