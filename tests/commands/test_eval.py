"""Test the `eval` command."""

import hashlib
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn_metrics

import forgedeploy
from forgedeploy.data.formats import read_dataset
from forgedeploy.errors import DataError, UsageError
from forgedeploy.evaluation.tables import make_result_tables
from forgedeploy.models.checkpoint import Checkpoint
from tests.helpers import make_image, run_cli, save_image, write_dataset


def test_eval_reports_metrics_robustness_and_escaped_html(bundle, localizer, tmp_path):
    data = write_dataset(tmp_path / "data", 6, 4, size=150)
    (data / "masks" / "f5.png").unlink()
    for subdirectory, suffix in (("images", "jpg"), ("masks", "png")):
        (data / subdirectory / f"f0.{suffix}").rename(data / subdirectory / f"<b>&.{suffix}")
    cli_result = run_cli("eval", bundle, "--data", data, "--robustness", "--out", tmp_path / "e", "--json")
    result = json.loads(cli_result.stdout)
    assert cli_result.exit_code == 1  # f5.jpg has no mask, so it is skipped.
    assert (result["forged"], result["authentic"], result["skipped"], len(result["robustness"])) == (5, 4, 1, 10)
    pairs = [sample.read() for sample in read_dataset(data).samples if sample.forged]
    expected_auc = np.mean(
        [
            sklearn_metrics.roc_auc_score(mask.ravel(), localizer.locate(image).probability.ravel())
            for image, mask in pairs
        ]
    )
    assert result["pixel_auc"] == pytest.approx(expected_auc, abs=1e-3)
    assert result["robustness"]["blur 15"]["pixel_auc"] != result["pixel_auc"]
    html = (tmp_path / "e" / "evaluation.html").read_text()
    assert "<b>&" not in html and html.count("<polyline") == 2 and "http" not in html.replace("http-equiv", "")


@pytest.fixture(scope="module")
def untrained_checkpoint(tmp_path_factory):
    """Return the path of a tiny checkpoint that has no threshold, and decodes JPEG files at a reduced scale."""
    torch.manual_seed(0)
    checkpoint = Checkpoint.create_untrained("dfst-unet-small", size=56, heads=(1, 2))
    checkpoint.card = replace(checkpoint.card, preprocessing=replace(checkpoint.card.preprocessing, scaling="halving"))
    checkpoint.save(path := tmp_path_factory.mktemp("untrained") / "model.safetensors")
    return path


def test_robustness_baseline_is_decoded_like_distorted_images(untrained_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("forgedeploy.commands.eval.DISTORTIONS", {"copy": lambda image, _: image.copy()})
    data = write_dataset(tmp_path, 2, 1, size=250)
    result = forgedeploy.evaluate(untrained_checkpoint, data, robustness=True, backend="pytorch")
    assert result["robustness"]["none"] == result["robustness"]["copy"]
    assert result["robustness"]["none"]["pixel_auc"] != result["pixel_auc"]  # The main result uses reduced decoding.
    _, baseline_row, copy_row = make_result_tables(result)[-1].rows
    assert baseline_row == ["none", *copy_row[1:]]


def test_outputs_hold_relative_paths_and_file_digests(untrained_checkpoint, tmp_path):
    data = write_dataset(tmp_path / "private name" / "data", 3, 1, size=64)
    (data / "images" / "f1.jpg").write_text("not an image")
    (data / "masks" / "f2.png").write_text("not an image")
    result = forgedeploy.evaluate(untrained_checkpoint, data, tmp_path / "out", backend="pytorch")
    assert {record["image"]: record["sha256"] for record in result["images"]} == {
        name: hashlib.sha256((data / name).read_bytes()).hexdigest() for name in ("images/f0.jpg", "authentic/a0.jpg")
    }
    assert [(record["image"], record["reason"].split()[0]) for record in result["skips"]] == [
        ("images/f1.jpg", "f1.jpg"),
        ("images/f2.jpg", "f2.png"),
    ]
    for name in ("evaluation.json", "evaluation.csv"):
        text = (tmp_path / "out" / name).read_text()
        assert "private" not in text and tmp_path.name not in text


def test_against_does_not_report_agreement_without_verdicts(untrained_checkpoint, tmp_path):
    data = write_dataset(tmp_path, 2, 1, size=64)
    arguments = "eval", untrained_checkpoint, "--data", data, "--against", untrained_checkpoint, "--backend", "pytorch"
    stdout = run_cli(*arguments).stdout
    assert "verdicts differ" not in stdout and "Verdicts were not compared.\nThis model: No verdicts" in stdout
    assert json.loads(run_cli(*arguments, "--json").stdout)["against"]["flipped"] is None
    with pytest.raises(UsageError, match="--against is empty"):
        forgedeploy.evaluate(untrained_checkpoint, data, against="")


@pytest.mark.parametrize("model", ["checkpoint", "bundle"])
def test_eval_excludes_training_and_calibration_images(request, checkpoint, dataset, model):
    model = request.getfixturevalue(model)
    result = forgedeploy.evaluate(model, dataset)
    assert [result[key] for key in ("seen_in_training", "seen_by_threshold", "left_out")] == [180, 50, 230]
    assert (result["forged"], result["authentic"], result["false_alarm_rate"]) == (10, 0, None)
    with pytest.raises(DataError, match=r"180 of the 180 images.*--include-seen"):
        forgedeploy.evaluate(model, checkpoint.parent / "train.csv")
    assert forgedeploy.evaluate(model, checkpoint.parent / "validation.csv", include_seen=True)["authentic"] == 50


@pytest.mark.parametrize("recompress", [True, False])
def test_eval_excludes_forgeries_synthesized_from_seen_images(bundle, dataset, tmp_path, recompress):
    for index in range(20):
        save_image(tmp_path / "sources" / f"new{index}.jpg", make_image(70_000 + index, 128, 128))
        shutil.copy(dataset / "authentic" / f"a{index}.jpg", tmp_path / "sources")
    forgedeploy.synthesize(tmp_path / "sources", tmp_path / "synthetic", 40, recompress=recompress)
    (tmp_path / "synthetic" / "manifest.csv").unlink()
    result = forgedeploy.evaluate(bundle, tmp_path / "synthetic")
    assert (result["left_out"], result["forged"], result["authentic"]) == (40, 20, 20)
    assert result["detection_rate"]["synthetic"] == 20
