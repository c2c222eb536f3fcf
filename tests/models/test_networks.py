"""Tests of the networks against timm and the papers' equations."""

import importlib
import sys
from unittest.mock import MagicMock, patch

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from forgedeploy import models
from forgedeploy.errors import TrainingError, UsageError
from forgedeploy.models.filters import Bayar, Hfem, Srm
from forgedeploy.models.swin import SwinBlock


@pytest.fixture(scope="module")
def timm_swin():
    """Yield timm's Swin module with torchvision mocked: other timm modules import it, but Swin does not use it."""
    submodules = [
        "",
        ".ops",
        ".ops.misc",
        ".transforms",
        ".transforms.functional",
        ".models",
        ".models.feature_extraction",
        ".datasets",
    ]
    mock_modules = {f"torchvision{submodule}": MagicMock(FrozenBatchNorm2d=torch.nn.Module) for submodule in submodules}
    importlib.import_module("torch._dynamo")  # Import it first, so that patch.dict does not unload it.

    with patch.dict(sys.modules, mock_modules):
        from timm.models import swin_transformer

        yield swin_transformer


def test_dfst_unet_has_expected_parameter_count():
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in models.create("dfst-unet").parameters()) == 51_503_891


@pytest.mark.parametrize("name", models.list_presets())
def test_output_size_equals_input_size(name):
    network = models.create(name).eval()
    size = network.config.size
    assert network(torch.zeros(1, 3, size, size)).shape == (1, 1, size, size)


@pytest.mark.parametrize(
    ("resolution", "window_size", "shifted"), [(14, 7, False), (21, 7, True), (7, 7, True), (10, 5, True)]
)
def test_swin_block_matches_timm(timm_swin, resolution, window_size, shifted):
    torch.manual_seed(0)
    reference = timm_swin.SwinTransformerBlock(
        48, (resolution, resolution), 3, window_size=window_size, shift_size=window_size // 2 * shifted
    ).eval()
    for parameter in reference.parameters():
        parameter.data.normal_(std=0.2)
    block = SwinBlock(48, 3, resolution, window_size, shifted).eval()
    block.load_state_dict(reference.state_dict())
    x = torch.randn(2, resolution, resolution, 48)
    torch.testing.assert_close(block(x), reference(x), atol=2e-5, rtol=1e-4)


@pytest.mark.slow
def test_pretrained_encoder_matches_timm(timm_swin, tmp_path):
    reference = timm_swin.SwinTransformer(112, embed_dim=32, depths=(2, 2, 2), num_heads=(1, 2, 4)).eval()
    save_file(reference.state_dict(), path := str(tmp_path / "swin.safetensors"))
    (network := models.create("dfst-unet-small").eval()).load_pretrained(path)
    x = torch.randn(1, 3, 112, 112)
    for encoder in (network.rgb, network.detail):
        torch.testing.assert_close(encoder(x)[-1], reference.layers(reference.patch_embed(x)), atol=1e-4, rtol=1e-4)
    assert torch.equal(network.decoder[1].blocks[1].mlp.fc1.weight, reference.layers[1].blocks[1].mlp.fc1.weight)
    with pytest.raises(TrainingError, match="match this network"):
        models.create("dfst-unet-small", width=16).load_pretrained(path)


@pytest.mark.parametrize("size", [224, 45])
def test_hfem_matches_paper_equations(size):
    x = np.random.default_rng(0).normal(size=(2, 3, size, size))
    index = np.arange(size)
    dft = np.exp(-2j * np.pi * np.outer(index, index) / size)
    frequencies = np.fft.ifftshift(index - size // 2)
    response = 1 - np.exp(-(frequencies[:, None] ** 2 + frequencies**2) / (2 * 30**2))
    expected = dft.conj() @ (dft @ x @ dft * response) @ dft.conj() / size**2
    np.testing.assert_allclose(Hfem(size, 30)(torch.tensor(x)), expected.real, atol=1e-6)


@pytest.mark.parametrize("filter_class", [Srm, Bayar])
def test_residual_filters_output_zero_for_constant_input(filter_class):
    assert filter_class()(torch.ones(1, 3, 9, 9))[..., 2:-2, 2:-2].abs().max() < 1e-5


def test_invalid_model_name_or_size_suggests_valid_value():
    with pytest.raises(UsageError, match="Did you mean 'dfst-unet'"):
        models.create("dfst_unet")
    with pytest.raises(UsageError, match="multiple of 224"):
        models.create("dfst-unet", size=256)
