"""Test the control flow of `build`, `verify` and `export` on a tiny untrained network, with no TensorRT plan."""

import json
import os
import shutil
from dataclasses import replace

import onnx
import pytest

import forgedeploy
from forgedeploy.commands import build
from forgedeploy.errors import UsageError
from forgedeploy.evaluation.chance_test import apply_chance_test
from forgedeploy.export import bundle_stages, bundle_threshold, tensorrt_engines
from forgedeploy.metadata import DecisionThreshold
from forgedeploy.parity import verifier
from forgedeploy.parity.comparator import ParityComparator
from forgedeploy.runtime.bundle import PLUGIN_PLAN, Bundle
from tests.helpers import make_image, read_directory, run_cli, save_image, write_dataset
from tests.networks import create_exporter

FAST_SETTINGS = {"precision": "fp32", "gate_photos": 2}


@pytest.fixture(autouse=True)
def _use_only_onnx_runtime(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tensorrt_engines, "select_builder_library", lambda _: "the test disables TensorRT")
    monkeypatch.setattr(verifier, "list_backend_names", lambda _: ["onnxruntime"])


def save_checkpoint(path, verdict=DecisionThreshold(0.5, photos=40, reason=None), bias=0.0):  # noqa: B008
    """Save a tiny checkpoint with the threshold `verdict` and with `bias` added to its logits, and return `path`."""
    checkpoint = create_exporter("fltnet-small", size=64).checkpoint
    checkpoint.network.head.bias.data += bias
    checkpoint.card = replace(checkpoint.card, verdict=verdict)
    path.parent.mkdir(parents=True, exist_ok=True)
    checkpoint.save(path)
    return path


@pytest.fixture
def starter(tmp_path, monkeypatch):
    """Replace the starter with a tiny checkpoint, and return its path."""
    monkeypatch.setattr(build, "STARTER_FILE", path := save_checkpoint(tmp_path / "starter.safetensors"))
    return path


def test_default_starter_does_not_replace_bundle_of_another_model(starter, tmp_path):
    forgedeploy.build(save_checkpoint(tmp_path / "mine.safetensors", bias=1), **FAST_SETTINGS)
    previous_files = read_directory(tmp_path / "bundle")
    result = run_cli("build")
    assert result.exit_code == 2 and "`forgedeploy build starter`" in result.stderr
    assert read_directory(tmp_path / "bundle") == previous_files
    forgedeploy.build(starter, **FAST_SETTINGS)
    assert forgedeploy.build(**FAST_SETTINGS).passed


def test_default_starter_does_not_replace_calibrated_threshold(starter, tmp_path):
    forgedeploy.build(data=write_dataset(tmp_path / "data", 0, 4, 64), false_alarm_rate=0.5, **FAST_SETTINGS)
    with pytest.raises(UsageError, match="another model or threshold"):
        forgedeploy.build(**FAST_SETTINGS)
    assert Bundle.open(tmp_path / "bundle").card.verdict.photos == 4


def test_default_run_replaces_bundle_of_another_model_only_if_newer(starter, tmp_path):
    forgedeploy.build(starter, **FAST_SETTINGS)
    run_checkpoint = save_checkpoint(tmp_path / "runs" / "a" / "best.safetensors", bias=1)
    bundle_time = (tmp_path / "bundle" / "manifest.json").stat().st_mtime
    os.utime(run_checkpoint, (bundle_time - 60,) * 2)
    with pytest.raises(UsageError, match=r"forgedeploy build runs/a/best\.safetensors"):
        forgedeploy.build(**FAST_SETTINGS)
    os.utime(run_checkpoint, (bundle_time + 60,) * 2)
    forgedeploy.build(**FAST_SETTINGS)
    assert Bundle.open(tmp_path / "bundle").checkpoint == forgedeploy.inspect(run_checkpoint)["identity"]
    os.utime(run_checkpoint, (bundle_time - 60,) * 2)
    assert forgedeploy.build(**FAST_SETTINGS).passed


def test_build_and_verify_account_for_each_file_in_data(starter, tmp_path):
    data = write_dataset(tmp_path / "data", 0, 5, 64)
    shutil.copy(data / "authentic" / "a0.jpg", data / "authentic" / "copy.jpg")
    (data / "authentic" / "private-name.jpg").write_bytes(b"not a JPEG")
    (data / "notes.txt").write_text("not an image")
    for index in range(3):
        save_image(data / "holiday" / f"{index}.jpg", make_image(index))
    expected = {"parity": 2, "calibration": 0, "unsampled": 3, "duplicates": 1, "skipped": 4, "ignored": 1}
    result = run_cli("build", starter, "--data", data, "--precision", "fp32", "--gate-photos", 2)
    assert "Of the 10 images in --data: 2 in the parity check" in result.stdout and "4 skipped" in result.stdout
    manifest = (tmp_path / "bundle" / "manifest.json").read_text()
    assert json.loads(manifest)["report"]["data"] == expected and "private-name" not in manifest
    assert sum(forgedeploy.verify("bundle", starter, data).to_json()["data"].values()) == 11


def move_first_reference_score(monkeypatch):
    """Give the first of the parity check's images a reference score of 1, and leave its pixels unchanged."""

    def init_comparator(comparator, *arguments, original_init=ParityComparator.__init__):
        original_init(comparator, *arguments)
        comparator._expected[0] = comparator._expected[0]._replace(score=1.0)

    monkeypatch.setattr(ParityComparator, "__init__", init_comparator)


def test_one_flipped_verdict_fails_unless_limit_allows_it(tmp_path, monkeypatch):
    checkpoint = save_checkpoint(tmp_path / "c.safetensors", DecisionThreshold(0.99, photos=40, reason=None))
    move_first_reference_score(monkeypatch)
    with pytest.raises(build.ParityError, match=r"flipped_verdicts 0\.0833 > 0\b"):
        forgedeploy.build(checkpoint, "fp32", gate_photos=12)
    assert not (tmp_path / "bundle").exists()
    forgedeploy.build(checkpoint, "fp32", gate_photos=12, limits={"flipped_verdicts": 0.1})
    assert forgedeploy.verify("bundle", checkpoint).passed


def test_optional_variant_that_flips_verdict_is_removed_and_does_not_set_threshold(starter, tmp_path, monkeypatch):
    """ONNX Runtime stands in for a plugin plan, which is within each tolerance but that for verdicts."""
    calibration_backends = []

    def compile_plugin_plan(bundle, *_):
        bundle.add_file(PLUGIN_PLAN, b"plan")
        return tensorrt_engines.Compilation(bundle, {}, [])

    def list_candidates(*arguments, original=verifier.list_candidates):
        (candidate,) = original(*arguments)
        return [candidate._replace(artefact=PLUGIN_PLAN), candidate]

    def calibrate_bundle(bundle, backend, *arguments):
        calibration_backends.append(backend)
        return bundle_threshold.calibrate_bundle(bundle, backend, *arguments)

    def verify_verdicts(runs, *arguments):
        flipped_runs = [
            replace(run, scores=[float(score <= 0.5) for score in run.scores])
            if run.result.artefact == PLUGIN_PLAN
            else run
            for run in runs
        ]
        return verifier.verify_verdicts(flipped_runs, *arguments)

    monkeypatch.setattr(verifier, "list_candidates", list_candidates)
    monkeypatch.setattr(bundle_stages, "compile_plans", compile_plugin_plan)
    monkeypatch.setattr(bundle_stages, "calibrate_bundle", calibrate_bundle)
    monkeypatch.setattr(bundle_stages, "verify_verdicts", verify_verdicts)
    report = forgedeploy.build(starter, **FAST_SETTINGS)
    assert report.passed and report.checks[0].is_unused and report.checks[0].notes == ["flipped_verdicts 1 > 0"]
    assert len(set(calibration_backends)) == 2 and not (tmp_path / "bundle" / PLUGIN_PLAN).exists()


@pytest.mark.parametrize("authentic_count", [0, 3, 4], ids=["no data", "too few to calibrate", "enough to calibrate"])
def test_bundle_of_model_at_chance_gives_no_verdicts(tmp_path, authentic_count):
    verdict = apply_chance_test(DecisionThreshold(), [], DecisionThreshold(), "", require_evidence=True)
    data = write_dataset(tmp_path / "data", 0, authentic_count, 64) if authentic_count else None
    forgedeploy.build(save_checkpoint(tmp_path / "c", verdict), data=data, false_alarm_rate=0.5, **FAST_SETTINGS)
    assert Bundle.open(tmp_path / "bundle").card.verdict.is_at_chance


def test_export_replaces_its_onnx_file_only_if_unedited(starter, tmp_path):
    for precision in ("fp16", "fp32"):
        assert run_cli("export", starter, "--out", "m.onnx", "--precision", precision).exit_code == 0
    model = onnx.load("m.onnx")
    model.graph.name = "edited"
    onnx.save(model, "m.onnx")
    result = run_cli("export", starter, "--out", "m.onnx")
    assert result.exit_code == 2 and "has been changed since" in result.stderr
    assert onnx.load("m.onnx").graph.name == "edited"
