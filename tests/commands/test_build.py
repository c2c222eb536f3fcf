"""Test the `build` and `verify` commands."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import forgedeploy
from forgedeploy import hardware
from forgedeploy.commands.build import ParityError
from forgedeploy.errors import BackendError
from forgedeploy.export import exporter, graph_stages
from forgedeploy.images import render
from forgedeploy.models.checkpoint import Checkpoint
from forgedeploy.parity import comparator
from forgedeploy.runtime.bundle import Bundle
from forgedeploy.runtime.trt_builder import get_plugin_unavailable_reason
from tests.helpers import make_image, read_directory, rewrite_bundle, run_cli, write_dataset


def corrupt_weight(model, transform):
    """Apply `transform` to one decoder convolution weight of the ONNX `model`, and return `model`."""
    weight = next(
        tensor
        for tensor in model.graph.initializer
        if tensor.name.startswith("decoder.1.conv") and len(tensor.dims) == 4
    )
    weight.CopyFrom(numpy_helper.from_array(transform(numpy_helper.to_array(weight)), weight.name))
    return model


def test_manifest_records_verification_status(bundle):
    manifest = json.loads((bundle / "manifest.json").read_text())
    statuses = {(check["artefact"], check["backend"]): check["status"] for check in manifest["report"]["checks"]}
    assert statuses["model.cpu.onnx", "openvino"] == "verified"
    if not hardware.list_gpus():
        assert statuses["model.plan", "tensorrt"] == "not verified"
        assert statuses["model.onnx", "onnxruntime"] == "verified"
    assert str(bundle.parent.parent) not in json.dumps(manifest)


def test_false_alarm_rate_holds_on_unseen_images(localizer):
    """With 50 calibration images, the rate on unseen images is Beta(2, 49), whose 99% interval is 0.2% to 14%."""
    assert localizer.card.verdict.photos == 50
    unseen_images = [render.encode_jpeg(make_image(90_000 + index, 128, 128), 92) for index in range(1000)]
    assert 0.002 <= np.mean([result.forged for result in localizer.locate_many(unseen_images)]) <= 0.14


def test_commands_accept_run_directory(checkpoint, bundle_copy, tmp_path):
    assert run_cli("build", checkpoint.parent, "--out", bundle_copy, "--gate-photos", 4).exit_code == 0
    assert run_cli("verify", bundle_copy, "--checkpoint", checkpoint.parent).exit_code == 0
    assert run_cli("export", checkpoint.parent, "--out", tmp_path / "m.onnx").exit_code == 0
    result = run_cli("build", bundle_copy, "--out", tmp_path / "again")
    assert result.exit_code == 2 and "needs a checkpoint" in result.stderr


def test_build_defaults_to_newest_run(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(checkpoint.parent, "runs/mine")
    result = run_cli("build", "--precision", "fp32", "--batch", "1,2,4", "--gate-photos", 4)
    assert result.exit_code == 0 and "runs/mine/best.safetensors" in result.stderr
    assert "4 synthetic forgeries" in result.stdout and "The parity check passed" in result.stdout
    assert Bundle.open(tmp_path / "bundle").profiles == [[1, 2, 4]]
    assert (
        run_cli("verify", "bundle", "--data", "runs/mine/validation.csv").exit_code == 1
    )  # The manifest was copied, so its image paths no longer resolve.
    assert json.loads(run_cli("verify", "bundle", "--data", checkpoint.parent / "validation.csv", "--json").stdout)[
        "passed"
    ]


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("transform", "error_pattern"),
    [
        (lambda weight: weight * np.float16(1.2), r"mean_error \S+ > 0.005|a relative error of"),
        (lambda weight: weight * np.float16("nan"), "NaN or infinity"),
    ],
)
def test_corrupt_weight_fails_build_and_preserves_previous_bundle(
    checkpoint, bundle_copy, monkeypatch, target, transform, error_pattern
):
    original_to_onnx = graph_stages.to_onnx
    monkeypatch.setattr(
        graph_stages,
        "to_onnx",
        lambda *args: (
            corrupt_weight(original_to_onnx(*args), transform) if args[2] == target else original_to_onnx(*args)
        ),
    )
    previous_files = read_directory(bundle_copy)
    result = run_cli("build", checkpoint, "--out", bundle_copy, "--gate-photos", 6)
    assert result.exit_code == 1 and "FAILED" in result.stdout
    corrupt_name, intact_name = ("model.cpu.onnx", "model.onnx")[:: 1 if target == "cpu" else -1]
    assert (
        re.search(rf"{corrupt_name} on onnxruntime[^|]*({error_pattern})", result.stderr)
        and f"{intact_name} on" not in result.stderr
    )
    assert read_directory(bundle_copy) == previous_files and [path.name for path in bundle_copy.parent.iterdir()] == [
        "bundle"
    ]


def test_mismatched_normalization_fails_build(checkpoint, tmp_path, monkeypatch):
    original_lower = exporter.lower
    monkeypatch.setattr(
        exporter,
        "lower",
        lambda network, preprocessing: original_lower(network, replace(preprocessing, mean=(0.5,) * 3, std=(0.5,) * 3)),
    )
    with pytest.raises(ParityError) as exception_info:
        forgedeploy.build(checkpoint, out=tmp_path / "b", gate_photos=6)
    executed_checks = [check for check in exception_info.value.report.checks if check.status != "not verified"]
    assert len(executed_checks) >= 3 and {check.cause for check in executed_checks} == {"accuracy"}
    assert not (tmp_path / "b").exists()


def test_mismatched_tiling_fails_verify(checkpoint, bundle_copy, tmp_path):
    def enable_tiling(loaded_bundle):
        loaded_bundle.card = replace(
            loaded_bundle.card, preprocessing=replace(loaded_bundle.card.preprocessing, tiled=True)
        )

    rewrite_bundle(bundle_copy, enable_tiling)
    assert not forgedeploy.verify(bundle_copy, checkpoint, write_dataset(tmp_path / "large", 4, 0, size=300)).passed


def test_incorrect_graph_fails_golden_check_on_load(bundle_copy):
    """The rewritten bundle has valid digests. The golden samples detect the error, as they would a faulty driver."""

    def negate_weight(loaded_bundle):
        for name in ("model.cpu.onnx", "model.onnx"):
            loaded_bundle.add_file(
                name, corrupt_weight(onnx.load_from_string(loaded_bundle.read(name)), np.negative).SerializeToString()
            )
        loaded_bundle.remove_file("model.plan")

    rewrite_bundle(bundle_copy, negate_weight)
    with pytest.raises(BackendError, match="golden samples"):
        forgedeploy.load(bundle_copy)
    assert run_cli("verify", bundle_copy).exit_code == 1


def test_verify_rejects_checkpoint_of_different_model(bundle, tmp_path):
    Checkpoint.create_untrained("dfst-unet-small").save(other_checkpoint := tmp_path / "other.safetensors")
    result = run_cli("verify", bundle, "--checkpoint", other_checkpoint)
    assert result.exit_code == 2 and "was not built from" in result.stderr


@pytest.mark.parametrize("marks_pixels", [True, False], ids=["non-empty masks", "empty masks"])
def test_flipped_verdicts_fail_build(checkpoint, dataset, tmp_path, monkeypatch, marks_pixels):
    """Every pixel is within the tolerances, but all of the reference's scores are above the threshold."""
    loaded_checkpoint = Checkpoint.load(checkpoint)
    loaded_checkpoint.network.head.bias.data -= 0 if marks_pixels else 12
    loaded_checkpoint.save(tmp_path / "c.safetensors")

    def init_with_maximum_scores(parity_comparator, *arguments, original_init=comparator.ParityComparator.__init__):
        original_init(parity_comparator, *arguments)
        assert parity_comparator.has_enough_marked_pixels == marks_pixels
        parity_comparator._expected = [prediction._replace(score=1.0) for prediction in parity_comparator._expected]

    monkeypatch.setattr(comparator.ParityComparator, "__init__", init_with_maximum_scores)
    with pytest.raises(ParityError, match="flipped_verdicts") as exception_info:
        forgedeploy.build(tmp_path / "c.safetensors", "fp32", dataset, tmp_path / "b", gate_photos=8)
    assert (
        all(len(check.notes) == 1 for check in exception_info.value.report.failures) and not (tmp_path / "b").exists()
    )


@pytest.mark.skipif(not get_plugin_unavailable_reason(), reason="plugins can be built here")
def test_plugins_on_reports_error_when_unavailable(checkpoint, tmp_path):
    result = run_cli("build", checkpoint, "--plugins", "on", "--out", tmp_path / "b")
    assert result.exit_code == 1 and "--plugins off" in result.stderr


def test_too_few_authentic_images_disable_verdicts(checkpoint, dataset, image_directory, tmp_path):
    forgedeploy.build(checkpoint, data=dataset, out=tmp_path / "b", false_alarm_rate=0.01, gate_photos=8)
    result = forgedeploy.load(tmp_path / "b").locate(image_directory / "f0.jpg")
    assert result.forged is None and "requires 200 authentic images" in result.card.verdict.reason


@pytest.mark.parametrize("name", ["model.onnx", "model.cpu.onnx"])
def test_unloadable_graph_fails_verify(bundle_copy, name):
    rewrite_bundle(
        bundle_copy,
        lambda loaded_bundle: (loaded_bundle.add_file(name, b"junk"), loaded_bundle.remove_file("model.plan")),
    )
    assert not forgedeploy.verify(bundle_copy).passed
