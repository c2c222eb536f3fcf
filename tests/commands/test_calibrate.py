"""Test the `calibrate` command and threshold calibration in `train` and `build`."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import forgedeploy
from forgedeploy.data.formats import read_dataset
from forgedeploy.errors import DataError, UsageError
from forgedeploy.evaluation.chance_test import apply_chance_test
from forgedeploy.evaluation.threshold_calibration import check_flag_rate
from forgedeploy.loading import open_model
from forgedeploy.metadata import DecisionThreshold
from forgedeploy.models.checkpoint import Checkpoint
from tests.helpers import make_image, read_directory, read_result_rows, run_cli, run_python, save_image, write_dataset


def write_noisy_images(directory, seeds):
    """Write one noisy authentic image per seed to `directory`. The test model classifies such images as forged."""
    for seed in seeds:
        noise = np.random.default_rng(seed).normal(0, 25, (128, 128, 1))
        save_image(
            directory / f"{seed}.jpg",
            (make_image(20_000 + seed, 128, 128) + noise).clip(0, 255).astype(np.uint8),
            quality=92,
        )
    return directory


@pytest.mark.parametrize("fixture_name", ["bundle", "checkpoint"])
def test_high_flag_rate_warns_until_model_is_calibrated(request, tmp_path, fixture_name):
    model, calibrated_path = request.getfixturevalue(fixture_name), tmp_path / "calibrated"
    calibration_directory, test_directory = (
        write_noisy_images(tmp_path / "a", range(120)),
        write_noisy_images(tmp_path / "b", range(200, 300)),
    )
    before = run_cli("locate", model, test_directory, "--out", tmp_path / "r1", "--write", "none")
    assert (
        "forgedeploy calibrate" in before.stderr
        and "forgedeploy calibrate" in (tmp_path / "r1/report.html").read_text()
    )
    summary = json.loads(
        run_cli(
            "calibrate",
            model,
            "--data",
            calibration_directory,
            "--out",
            calibrated_path,
            "--origin",
            "our claims",
            "--json",
        ).stdout
    )
    assert "aims at 5% false alarms, and was set on 120 authentic photos from our claims" in summary["verdict"]
    assert (
        "False alarms on other photos: not measured" in summary["verdict"] and str(tmp_path) not in summary["verdict"]
    )
    after = forgedeploy.locate(calibrated_path, test_directory, tmp_path / "r2", outputs=[])
    assert after["flagged"] <= 14 and after["warning"] is None
    assert [row["score"] for row in read_result_rows(tmp_path / "r1")] == [
        row["score"] for row in read_result_rows(tmp_path / "r2")
    ]
    assert (
        forgedeploy.evaluate(
            calibrated_path,
            [shutil.move(calibration_directory, tmp_path / "authentic") and tmp_path],
            include_seen=True,
        )["seen_by_threshold"]
        == 120
    )


def test_calibrate_bundle_needs_no_torch_and_preserves_engines(bundle, tmp_path):
    code = "import sys; sys.modules['torch'] = None; import forgedeploy; forgedeploy.calibrate(*sys.argv[1:])"
    run_python(code, bundle, write_noisy_images(tmp_path / "a", range(40)), tmp_path / "calibrated")
    before, after = read_directory(bundle), read_directory(tmp_path / "calibrated")
    assert {name for name in before if before[name] != after[name] and name[0] != "."} == {"manifest.json", "seen.npz"}


def test_calibrate_excludes_training_images_and_duplicates(bundle, checkpoint, tmp_path):
    with pytest.raises(DataError, match=r"requires 40 distinct.*has 0"):
        forgedeploy.calibrate(bundle, checkpoint.parent / "train.csv", tmp_path / "calibrated")
    shutil.copytree(write_noisy_images(tmp_path / "a/1", range(30)), tmp_path / "a/2")
    with pytest.raises(DataError, match="has 30"):
        forgedeploy.calibrate(bundle, tmp_path / "a", tmp_path / "calibrated")
    with pytest.raises(UsageError, match="the model itself"):
        forgedeploy.calibrate(checkpoint.parent, tmp_path / "a", checkpoint)
    assert not (tmp_path / "calibrated").exists()


def test_build_retains_threshold_fitted_on_many_more_images(checkpoint, tmp_path):
    forgedeploy.calibrate(
        checkpoint,
        write_noisy_images(tmp_path / "a", range(100)),
        calibrated_path := tmp_path / "calibrated.safetensors",
    )
    small_dataset = write_noisy_images(tmp_path / "few/authentic", range(300, 345)).parent
    notes = forgedeploy.build(calibrated_path, "fp32", small_dataset, tmp_path / "b", gate_photos=2).notes
    assert open_model(tmp_path / "b").card.verdict == open_model(calibrated_path).card.verdict
    assert (
        "calibrated on 100 photos: --data has 45" in " ".join(notes)
        and len(open_model(tmp_path / "b").lineage.threshold) == 100
    )
    notes = forgedeploy.build(checkpoint, "fp32", small_dataset, tmp_path / "b", gate_photos=2).notes
    assert open_model(tmp_path / "b").card.verdict.photos == 45 and "calibrated on 50 photos" in " ".join(notes)


def test_calibrate_uses_images_beside_authentic_directory_and_counts_the_rest(bundle, checkpoint, tmp_path):
    write_noisy_images(tmp_path / "data/authentic", range(10))
    directory = write_noisy_images(tmp_path / "data/2026", range(10, 45))
    shutil.copy(directory / "10.jpg", directory / "copy.jpg")
    (directory / "notes.txt").write_text("text")
    training_sample = read_dataset(checkpoint.parent / "train.csv").samples[0]
    save_image(directory / "resaved.jpg", training_sample.read()[0], quality=85)
    result = run_cli("calibrate", bundle, "--data", tmp_path / "data", "--out", tmp_path / "calibrated")
    assert result.exit_code == 0 and "Fitted on 45 photos" in result.stdout
    assert "Excluded: 1 used in training, 1 duplicates" in result.stdout and "1 other files" in result.stdout


def test_calibrate_writes_nothing_for_model_at_chance(checkpoint, tmp_path):
    model = Checkpoint.load(checkpoint)
    verdict = apply_chance_test(DecisionThreshold(), [], DecisionThreshold(), "", require_evidence=True)
    replace(model, card=replace(model.card, verdict=verdict)).save(tmp_path / "model")
    with pytest.raises(DataError, match="chance"):
        forgedeploy.calibrate(
            tmp_path / "model", write_noisy_images(tmp_path / "a", range(40)), tmp_path / "out", backend="pytorch"
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_threshold_is_measured_but_not_fitted_on_test_split(tmp_path, monkeypatch):
    # A model is at chance after one step. This test is about which images fit and measure its threshold.
    monkeypatch.setattr("forgedeploy.evaluation.chance_test._CHANCE_AUC", 0.0)
    data = write_dataset(tmp_path / "data", 0, 60, size=48)
    settings = {"max_steps": 1, "batch_size": 2, "validation": 0.3, "test": 0.2, "false_alarm_rate": 0.2}
    checkpoint_path = forgedeploy.train("fltnet-small", data, tmp_path / "run", device="cpu", **settings)
    decision_threshold = open_model(checkpoint_path).card.verdict
    assert (decision_threshold.photos, decision_threshold.false_alarm_rate.photos) == (18, 12)
    assert "of 12 synthetic forgeries in training's test split" in str(decision_threshold)
    forgedeploy.build(checkpoint_path, "fp32", data, tmp_path / "b", gate_photos=2)
    result = forgedeploy.evaluate(tmp_path / "b", tmp_path / "run/test.csv")
    assert (result["left_out"], result["authentic"], open_model(tmp_path / "b").card.verdict.photos) == (0, 12, 18)


@pytest.mark.parametrize(
    ("flagged_count", "image_count", "expects_warning"),
    [(15, 15, True), (2, 2, False), (3, 20, False), (90, 1000, False), (200, 1000, True)],
)
def test_flag_rate_warns_only_far_above_target_rate(flagged_count, image_count, expects_warning):
    assert (
        bool(check_flag_rate(DecisionThreshold(0.5, photos=100, reason=None), flagged_count, image_count))
        == expects_warning
    )
