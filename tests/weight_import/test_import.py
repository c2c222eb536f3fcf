"""Tests of importing weights that were trained with other code."""

import argparse
import json
import os
import pathlib
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import forgedeploy
from forgedeploy.errors import ArtefactError, DataError, UsageError
from forgedeploy.models.checkpoint import Checkpoint
from tests.helpers import make_image, run_cli, save_image, write_dataset
from tests.networks import create_perturbed_network

DFST = "dfst-unet-small"


@pytest.fixture(scope="module")
def network():
    return create_perturbed_network(DFST)


def make_prefixed_state_dict(prefix, network, factor=1):
    return {prefix + name: factor * value for name, value in network.state_dict().items()}


def has_same_weights(path, network):
    imported = Checkpoint.load(path).network.state_dict()
    return imported.keys() == network.state_dict().keys() and all(
        map(torch.equal, imported.values(), network.state_dict().values())
    )


CHECKPOINT_LAYOUTS = {
    "plain": lambda network: network.state_dict(),
    "parallel and compiled": lambda network: {
        "model": make_prefixed_state_dict("module._orig_mod.", network),
        "args": argparse.Namespace(lr=1),
        "best": np.float64(1),
    },
    "Lightning": lambda network: {
        "state_dict": make_prefixed_state_dict("net.", network),
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(1)}}}],
    },
    "EMA state dict": lambda network: {
        "state_dict": make_prefixed_state_dict("", network, 2),
        "state_dict_ema": make_prefixed_state_dict("module.", network) | {"n_averaged": torch.ones(())},
    },
    "nested EMA model": lambda network: {
        "state_dict": make_prefixed_state_dict("", network, 2) | make_prefixed_state_dict("ema_model.", network)
    },
}


@pytest.mark.parametrize("layout", CHECKPOINT_LAYOUTS)
def test_import_unwraps_common_checkpoint_layouts(network, tmp_path, layout):
    torch.save(CHECKPOINT_LAYOUTS[layout](network), tmp_path / "w.pth")
    assert run_cli("import", tmp_path / "w.pth", "--model", DFST, "--out", tmp_path / "c.safetensors").exit_code == 0
    assert has_same_weights(tmp_path / "c.safetensors", network)


@pytest.mark.parametrize("module", ["pathlib", "pathlib._local"])
def test_import_accepts_paths_pickled_by_any_python_version(network, tmp_path, monkeypatch, module):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module, pathlib)
        patch.setattr(pathlib.PosixPath, "__module__", module)
        torch.save({"model": network.state_dict(), "out": pathlib.PosixPath("runs")}, tmp_path / "w.pth")
    forgedeploy.import_weights(tmp_path / "w.pth", DFST, tmp_path / "c")
    assert has_same_weights(tmp_path / "c", network)


def test_legacy_format_is_rejected_and_imports_after_conversion(network, tmp_path):
    torch.save(network.state_dict(), legacy_path := tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(ArtefactError, match=r"before 1\.6"):
        forgedeploy.import_weights(legacy_path, DFST, tmp_path / "c")
    torch.save(torch.load(legacy_path, weights_only=False), tmp_path / "new.pth")
    forgedeploy.import_weights(tmp_path / "new.pth", DFST, tmp_path / "c")
    assert has_same_weights(tmp_path / "c", network)


@pytest.mark.parametrize(
    ("model", "architecture"),
    [
        (DFST, {"width": 16, "heads": (2, 4), "rgb_depths": (1, 3), "decoder_depths": (0,)}),
        (DFST, {"streams": "detail", "filter": "bayar"}),
        (DFST, {"fusion": "add"}),
        ("fltnet-small", {"widths": (8, 24, 48), "heads": 3}),
    ],
    ids=str,
)
def test_architecture_is_inferred_from_shapes(tmp_path, model, architecture):
    network = create_perturbed_network(model, **architecture)
    save_file(network.state_dict(), tmp_path / "w.safetensors")
    x = torch.randn(2, 3, network.config.size, network.config.size)
    report = forgedeploy.import_weights(
        tmp_path / "w.safetensors", model, tmp_path / "c", check_input=x, check_output=network(x)
    )
    assert architecture.items() <= report["architecture"].items() and report["check_error"] < 1e-4


def test_import_from_module_preserves_config(tmp_path):
    network = create_perturbed_network(DFST, filter="srm", size=224)
    forgedeploy.import_weights(torch.nn.DataParallel(network), DFST, tmp_path / "c")
    assert Checkpoint.load(tmp_path / "c").network.config == network.config and has_same_weights(
        tmp_path / "c", network
    )


def test_mismatched_keys_are_listed_and_resolved_by_name_mapping(network, tmp_path):
    renamed = {
        name.replace("rgb.", "backbone.enc.").replace(".fc1", ".lin1"): value
        for name, value in network.state_dict().items()
    }
    torch.save(renamed, path := tmp_path / "w.ckpt")
    base_arguments = "import", path, "--model", DFST, "--out", tmp_path / "c"
    result = run_cli(*base_arguments, "--rename", "backbone.enc=rgb")
    assert (
        result.exit_code == 1
        and "Missing (32): rgb.stages.0.0.mlp.fc1.weight" in result.stderr
        and "Unexpected (32)" in result.stderr
    )
    (tmp_path / "names.json").write_text(json.dumps({"backbone.enc.": "rgb.", "lin1": "fc1"}))
    assert run_cli(*base_arguments, "--names", tmp_path / "names.json").exit_code == 0 and has_same_weights(
        tmp_path / "c", network
    )
    with pytest.raises(ArtefactError, match=r"head.weight is \[2, 32\], not \[1, 32\]"):
        forgedeploy.import_weights(
            make_prefixed_state_dict("", network) | {"head.weight": torch.ones(2, 32)}, DFST, tmp_path / "c"
        )
    with pytest.raises(UsageError, match="teacher, student"):
        forgedeploy.import_weights(
            {"teacher": make_prefixed_state_dict("", network, 2), "student": make_prefixed_state_dict("", network)},
            DFST,
            tmp_path / "c",
        )


@pytest.mark.slow
def test_custom_preprocessing_is_verified_and_used_by_every_backend(network, tmp_path):
    image, mean, std = make_image(3, 112, 112), [104.0, 117.0, 124.0], [57.0, 50.0, 64.0]
    x = (torch.tensor(image[..., ::-1].copy()) - torch.tensor(mean)) / torch.tensor(std)
    np.save(tmp_path / "y.npy", expected := network(x.permute(2, 0, 1)[None]).sigmoid().detach().numpy())
    check_options = {
        "check_input": save_image(tmp_path / "x.png", image),
        "check_output": tmp_path / "y.npy",
        "mean": mean,
        "std": std,
    }
    with pytest.raises(ArtefactError, match="does not reproduce --check-output"):
        forgedeploy.import_weights(network, DFST, tmp_path / "c", **check_options)
    assert not (tmp_path / "c").exists()
    forgedeploy.import_weights(network, DFST, tmp_path / "c", channels="bgr", **check_options)
    for backend in ("pytorch", "openvino", "onnxruntime"):
        np.testing.assert_allclose(
            forgedeploy.load(tmp_path / "c", backend).locate(image).raw, expected[0, 0], atol=1e-4
        )


@pytest.mark.slow
def test_trained_on_images_are_excluded_from_evaluation(network, tmp_path):
    write_dataset(tmp_path / "data", 3, 3, size=48)
    (list_path := tmp_path / "data/train.txt").write_text("images/f0.jpg masks/f0.png\r\nauthentic/a1.jpg\r\n")
    assert forgedeploy.import_weights(network, DFST, tmp_path / "c", trained_on=list_path)["trained_on"] == 2
    assert forgedeploy.evaluate(tmp_path / "c", tmp_path / "data", backend="pytorch")["left_out"] == 2
    list_path.write_text("missing.jpg\n")
    with pytest.raises(DataError, match="does not exist"):
        forgedeploy.import_weights(network, DFST, tmp_path / "c", trained_on=list_path)


def test_pickled_code_is_not_executed_and_other_commands_suggest_import(network, tmp_path):
    class PicklePayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content in ({"model": network.state_dict(), "hook": PicklePayload()}, network):
        torch.save(content, path := tmp_path / "w.pth")
        result = run_cli("import", path, "--model", DFST, "--out", tmp_path / "c")
        assert result.exit_code == 1 and "state_dict()" in result.stderr and not (tmp_path / "ran").exists()
    for command in (
        ["locate", path, save_image(tmp_path / "a.png", make_image()), "--out", tmp_path / "o"],
        ["inspect", path],
        ["bench", path],
    ):
        assert "`forgedeploy import`" in run_cli(*command).stderr
    path.write_bytes(path.read_bytes()[:9999])
    assert "truncated" in run_cli("import", path, "--model", DFST, "--out", tmp_path / "c").stderr


IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.fixture(scope="module")
def fltnet():
    return create_perturbed_network("fltnet-small")


@pytest.fixture
def import_fltnet(fltnet, tmp_path):
    """Return a function that runs `import` with `options` on FLTNet's weights, after applying `replacements`."""

    def run_import(*options, replacements=None):
        torch.save(fltnet.state_dict() | (replacements or {}), tmp_path / "w.pth")
        return run_cli("import", tmp_path / "w.pth", "--model", "fltnet-small", "--out", tmp_path / "c", *options)

    return run_import


@pytest.mark.parametrize(
    ("options", "mean", "std"),
    [
        ("", IMAGENET_MEAN, IMAGENET_STD),
        ("--mean 123.675,116.28,103.53", IMAGENET_MEAN, IMAGENET_STD),
        ("--std 58.395,57.12,57.375", IMAGENET_MEAN, IMAGENET_STD),
        ("--mean 123.675,116.28,103.53 --std 58.395,57.12,57.375", IMAGENET_MEAN, IMAGENET_STD),
        ("--channels bgr", IMAGENET_MEAN[::-1], IMAGENET_STD[::-1]),
        ("--channels bgr --mean 103.53,116.28,123.675", IMAGENET_MEAN[::-1], IMAGENET_STD[::-1]),
        ("--mean 0 --std 255", (0,) * 3, (1,) * 3),
        ("--mean 0 --std 1", (0,) * 3, (1,) * 3),
        ("--mean 127.5 --std 1", (0.5,) * 3, (1 / 255,) * 3),
        ("--mean 0.5 --std 0.25", (0.5,) * 3, (0.25,) * 3),
    ],
)
def test_mean_and_std_are_stored_on_unit_scale(import_fltnet, tmp_path, options, mean, std):
    assert f"and std {std[0]:.3g}," in import_fltnet(*options.split()).stdout
    preprocessing = Checkpoint.load(tmp_path / "c").card.preprocessing
    assert (*preprocessing.mean, *preprocessing.std) == pytest.approx((*mean, *std))


@pytest.mark.parametrize("options", ["--mean 123.675 --std 0.229", "--mean 0.485 --std 58.4", "--mean 0.485,116,103"])
def test_mixed_scales_are_rejected(import_fltnet, tmp_path, options):
    result = import_fltnet(*options.split())
    assert result.exit_code == 2 and "mix the scales" in result.stderr and not (tmp_path / "c").exists()


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_sparse_and_float8_tensors_are_imported_with_their_values(import_fltnet, fltnet, tmp_path):
    replacements = {
        "conv1.weight": fltnet.conv1.weight.data.to_sparse(),
        "transformer.embed.weight": fltnet.transformer.embed.weight.data.to_sparse_csr(),
        "head.bias": torch.tensor([0.5]).to(torch.float8_e4m3fn),
    }
    assert import_fltnet(replacements=replacements).exit_code == 0
    expected = fltnet.state_dict() | {"head.bias": torch.tensor([0.5])}
    torch.testing.assert_close(Checkpoint.load(tmp_path / "c").network.state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("create_tensor", "message"),
    [
        (lambda: torch.empty(1, device="meta"), "head.bias has no values"),
        (lambda: torch.ones(1, dtype=torch.int8), "head.bias is torch.int8, not floating-point"),
        (lambda: torch.ones(1, dtype=torch.complex64), "head.bias is torch.complex64, not floating-point"),
        (lambda: torch.tensor([1e300], dtype=torch.float64), "head.bias contains NaN or infinity"),
        (lambda: torch.sparse_coo_tensor([[5]], [1.0], (1,), check_invariants=False), "is truncated"),
    ],
)
def test_tensor_without_usable_values_is_rejected(import_fltnet, tmp_path, create_tensor, message):
    result = import_fltnet(replacements={"head.bias": create_tensor()})
    assert result.exit_code == 1 and message in result.stderr and not (tmp_path / "c").exists()


def test_uninitialized_module_and_meta_reference_are_rejected(fltnet, tmp_path):
    lazy_network = forgedeploy.models.create("fltnet-small")
    lazy_network.head = torch.nn.LazyConv2d(1, 1)
    with pytest.raises(ArtefactError, match=r"head\.weight has no values"):
        forgedeploy.import_weights(lazy_network, "fltnet-small", tmp_path / "c")
    x = torch.empty(1, 3, 128, 128, device="meta")
    with pytest.raises(ArtefactError, match="check_input or check_output has no values"):
        forgedeploy.import_weights(fltnet, "fltnet-small", tmp_path / "c", check_input=x, check_output=x[:, :1])


def test_module_with_dilated_convolution_is_rejected(tmp_path):
    source = forgedeploy.models.create("fltnet-small")
    source.encoder = torch.nn.Conv2d(16, 32, 3, stride=2, padding=2, dilation=2)
    del source.conv2
    with pytest.raises(ArtefactError, match=r"conv2 has dilation=\(2, 2\), but FltNet has \(1, 1\)"):
        forgedeploy.import_weights(source, "fltnet-small", tmp_path / "c", names={"encoder": "conv2"})
