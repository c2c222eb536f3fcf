"""Test INT8 calibration, sensitivity analysis and builds."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import forgedeploy
from forgedeploy.errors import DataError, ForgedeployError, UsageError
from forgedeploy.export import graph_stages
from forgedeploy.export.exporter import Exporter
from forgedeploy.export.quantize import list_quantizable_layers, quantize_layers, quantize_weight
from forgedeploy.export.sensitivity import count_macs
from forgedeploy.graph.execute import Program
from forgedeploy.models.checkpoint import Checkpoint
from forgedeploy.runtime.backend_selection import open_backend
from forgedeploy.runtime.backends.base import LoadOptions
from tests.helpers import run_cli, save_image, write_dataset
from tests.networks import create_exporter


@pytest.fixture(scope="module")
def casia_checkpoint(casia, tmp_path_factory):
    settings = {"max_steps": 300, "validations": 1, "learning_rate": 2e-3, "device": "cpu"}
    return forgedeploy.train("fltnet-small", casia, tmp_path_factory.mktemp("casia"), "small-data", **settings)


def compute_expected_coverage(checkpoint_path, fp16_layers):
    """Return the fraction of the exact graph's MACs in quantizable layers other than `fp16_layers`."""
    mac_counts = count_macs(graph := Exporter(Checkpoint.load(checkpoint_path)).graph)
    int8_names = {node.name for node in list_quantizable_layers(graph)} - set(fp16_layers)
    return sum(mac_counts[name] for name in int8_names) / sum(mac_counts.values())


def test_int8_preserves_masks_of_trained_model(casia_checkpoint, casia, tmp_path):
    result = run_cli("build", casia_checkpoint, "--precision", "int8", "--data", casia, "--out", tmp_path / "b")
    assert result.exit_code == 0, result.output
    assert "64 of them unseen" in result.stdout and "in INT8" in result.stdout and "the speed of FP16" in result.stdout
    assert forgedeploy.load(tmp_path / "b").backend.precision.startswith("int8")


def test_split_cpu_layer_range_covers_inputs_before_resize():
    exporter = create_exporter("fltnet-small", widths=(32, 64, 128))
    input_batch, expected = exporter.golden
    quantized = quantize_layers(exporter.graph, input_batch[:1])
    node_inputs = {}
    Program(exporter.graph)(
        torch.tensor(input_batch[:1]), lambda node, inputs, _: node_inputs.update({node.name: inputs[0]})
    )
    assert quantized["decoder.1.conv"].input_max >= node_inputs["decoder.1.resize"].max() > 0
    backend = open_backend(LoadOptions(exporter.create_bundle("int8", quantized)), "openvino")
    assert sum("decoder.1.conv/Conv_" in layer for layer in backend.list_int8_layers()) == 2
    assert np.abs(backend.infer(input_batch[:1]) - expected[:1]).mean() < 0.01


def test_sensitive_layer_stays_fp16_and_is_reported(casia_checkpoint, casia, tmp_path, monkeypatch):
    sensitive_layer = "conv3"

    def quantize_with_inflated_range(graph, input_batch):
        layers = quantize_layers(graph, input_batch)
        return layers | {
            sensitive_layer: replace(layers[sensitive_layer], input_max=layers[sensitive_layer].input_max * 200)
        }

    monkeypatch.setattr(graph_stages, "quantize_layers", quantize_with_inflated_range)
    report = forgedeploy.build(casia_checkpoint, "int8", casia, tmp_path / "b")
    assert report.details["kept_in_fp16"] == [sensitive_layer]
    expected_coverage = compute_expected_coverage(casia_checkpoint, [sensitive_layer])
    assert report.details["int8_share"]["openvino"] == pytest.approx(expected_coverage)


@pytest.mark.slow
def test_dfst_unet_passes_default_tolerances(dataset, tmp_path):
    settings = {"max_steps": 120, "validations": 1, "learning_rate": 1e-3, "synthetic": 0.0, "device": "cpu"}
    trained_checkpoint = forgedeploy.train(
        "dfst-unet-small", dataset, tmp_path / "run", "small-data", rate_factors={}, **settings
    )
    report = forgedeploy.build(trained_checkpoint, "int8", dataset, tmp_path / "b")
    assert report.passed and report.details["kept_in_fp16"] == []
    # Only the layers that read pixels or write logits stay in floating point, and they hold 1.6% of the MACs.
    assert report.details["int8_share"]["openvino"] == pytest.approx(0.984, abs=0.003)
    differences = [check.difference for check in report.checks if check.is_verified]
    assert len(differences) >= 3
    for difference in differences:  # An error as small as FP32's would mean that the backend did not run INT8.
        assert 1e-5 < difference.mean_error < 0.003 and difference.flipped_pixels < 0.001


def test_int8_build_rejects_unverifiable_data_and_models(checkpoint, dataset, tmp_path):
    output_directory = tmp_path / "b"
    with pytest.raises(UsageError, match="--data"):
        forgedeploy.build(checkpoint, "int8", out=output_directory)
    with pytest.raises(DataError, match="needs 16"):
        forgedeploy.build(checkpoint, "int8", write_dataset(tmp_path / "few", 6, 6), output_directory)
    for index, color in enumerate(np.random.default_rng(0).integers(255, size=(100, 3))):
        save_image(tmp_path / "flat" / "authentic" / f"{index}.png", np.full((64, 64, 3), color, np.uint8))
    with pytest.raises(DataError, match="non-uniform calibration images"):
        forgedeploy.build(checkpoint, "int8", tmp_path / "flat", output_directory)
    empty_mask_checkpoint = Checkpoint.load(checkpoint)
    empty_mask_checkpoint.network.head.bias.data -= 100
    empty_mask_checkpoint.save(tmp_path / "silent.safetensors")
    with pytest.raises(ForgedeployError, match="marks almost no pixel"):
        forgedeploy.build(tmp_path / "silent.safetensors", "int8", dataset, output_directory)
    assert not output_directory.exists()


@pytest.mark.parametrize("shape", [(8, 96), (8, 33), (8, 32, 3, 3)])
def test_adjacent_quantized_weights_cannot_saturate(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)) + 1
    quantized_weight, scales = quantize_weight(weight)
    pair_sums = quantized_weight.int()[:, : shape[1] // 2 * 2].unflatten(1, (-1, 2)).sum(2)
    assert 120 < pair_sums.abs().max() <= 32767 // 255
    scales = scales.reshape(-1, *[1] * (len(shape) - 1))
    assert ((quantized_weight * scales - weight).abs() <= scales * 0.6).all()


@pytest.mark.slow
@pytest.mark.parametrize("as_convolutions", [False, True])
def test_quantized_linear_runs_on_openvino_as_matmul_and_convolution(tmp_path, monkeypatch, as_convolutions):
    monkeypatch.setattr("forgedeploy.hardware.is_x86_without_vnni", lambda: as_convolutions)
    monkeypatch.setattr("forgedeploy.hardware.has_cpu_bf16", lambda: False)
    exporter = create_exporter("dfst-unet-small")
    layers = quantize_layers(exporter.graph, exporter.golden.inputs)
    backend = open_backend(LoadOptions(exporter.create_bundle("int8", layers)), "openvino")
    assert len(backend.list_int8_layers()) == len(layers)
    assert exporter.golden.compute_errors(backend.infer(exporter.golden.inputs)).diagonal().max() < 0.1
