"""Test the packaged starter model and the demo images."""

import csv
import html
from dataclasses import asdict
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from forgedeploy.commands import build
from forgedeploy.commands.demo import DEMO_IMAGE_DIRECTORY
from forgedeploy.data import instance_segmentation
from forgedeploy.data.provenance import compute_digest
from forgedeploy.evaluation.metrics import compute_auc, compute_pixel_scores
from forgedeploy.images.decode import read_image
from forgedeploy.loading import STARTER_FILE, open_checkpoint, open_model, resolve_model_path
from forgedeploy.runtime.backends.pytorch import TorchBackend
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.training.recipe import Recipe, load_recipe
from forgedeploy.utils.checkpoint_file import read_header

MIN_QUALITY = {"image_auc": 0.8, "detection_rate": 0.5, "specificity": 0.875, "pixel_f1": 0.7}
"""Lower bounds for any packaged starter. A better model passes, whichever images it flags."""


def test_starter_fits_size_limit_and_matches_packaged_recipe():
    starter, recipe = open_model("starter"), asdict(load_recipe("dfst-unet", "starter"))
    recipe["scaling"] = recipe["scaling"] or starter.card.preprocessing.scaling
    recipe |= {key: Path(recipe[key]).name for key in ("pretrained", "objects")}
    assert STARTER_FILE.stat().st_size <= 30_000_000 and asdict(Recipe()) | starter.training["recipe"] == recipe
    verdict = starter.card.verdict
    assert "synthetic forgeries" in str(verdict)
    assert verdict.false_alarm_rate.low <= verdict.target_false_alarm_rate
    assert verdict.detection_rate.low > verdict.false_alarm_rate.high


def test_images_are_credited_and_demo_images_are_held_out():
    def read_credited_filenames(directory):
        with (directory / "credits.csv").open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        assert all(row["author"] == html.unescape(row["author"]) for row in rows)
        return {row["file"] for row in rows if row["author"] and row["licence"]}

    lineage = open_model("starter").lineage
    assert len(read_credited_filenames(STARTER_FILE.parent)) == len(
        lineage.trained | lineage.threshold | lineage.reserved
    )
    assert read_credited_filenames(DEMO_IMAGE_DIRECTORY) == {path.name for path in DEMO_IMAGE_DIRECTORY.glob("*.jpg")}
    assert {compute_digest(path) for path in DEMO_IMAGE_DIRECTORY.glob("authentic-*")} <= lineage.reserved


def test_starter_lineage_excludes_casia(casia):
    lineage = open_model("starter").lineage
    assert (lineage.trained | lineage.threshold).isdisjoint(map(compute_digest, casia.rglob("*.jpg")))


def test_local_path_shadows_starter_and_build_warns_on_fallback(tmp_path, monkeypatch, warnings):
    monkeypatch.chdir(tmp_path)
    assert resolve_model_path("starter") == STARTER_FILE
    assert build._open_default_checkpoint(Path("bundle"), False).identity == read_header(STARTER_FILE)["sha256"]
    assert "Building the starter" in warnings()[0]
    (tmp_path / "starter").touch()
    assert resolve_model_path("starter") == Path("starter")


def make_splices():
    """Yield four held-out demo images with an ellipse of another one pasted in, each with its mask."""
    images = [cv2.resize(read_image(path), (299, 299)) for path in sorted(DEMO_IMAGE_DIRECTORY.glob("authentic-*"))]
    for index, center in enumerate([(90, 100), (200, 110), (110, 200), (190, 190)]):
        mask = cv2.ellipse(np.zeros((299, 299), np.uint8), center, (65, 45), 40 * index, 0, 360, 1, -1).astype(bool)
        yield np.where(mask[..., None], images[index + 4], images[index]), mask


def measure_quality(checkpoint):
    """Return the metrics of `checkpoint` on the demo images and on `make_splices`."""
    localizer = Localizer(TorchBackend(checkpoint.network, checkpoint.card.preprocessing), checkpoint.card)
    forged, authentic = (
        list(localizer.locate_many(sorted(DEMO_IMAGE_DIRECTORY.glob(f"{label}-*"))))
        for label in ("forged", "authentic")
    )
    return {
        "image_auc": compute_auc(*(np.array([result.score for result in results]) for results in (forged, authentic))),
        "detection_rate": np.mean([result.forged for result in forged]),
        "specificity": np.mean([not result.forged for result in authentic]),
        "pixel_f1": np.mean(
            [compute_pixel_scores(localizer.locate(image).probability, mask).f1 for image, mask in make_splices()]
        ),
    }


def find_failed_metrics(checkpoint):
    """Return the name and value of each metric of `checkpoint` that is below its `MIN_QUALITY`."""
    return {name: value for name, value in measure_quality(checkpoint).items() if not value >= MIN_QUALITY[name]}


@pytest.mark.slow
def test_starter_meets_minimum_quality():
    assert find_failed_metrics(open_checkpoint("starter")) == {}


@pytest.mark.slow
def test_degraded_starter_fails_minimum_quality():
    starter, generator = open_checkpoint("starter"), torch.Generator().manual_seed(0)
    for parameter in starter.network.parameters():
        if parameter.ndim > 1:
            parameter.data += 0.5 * parameter.data.std() * torch.randn(parameter.shape, generator=generator)
    assert "pixel_f1" in find_failed_metrics(starter)


@pytest.mark.slow
def test_segment_anything_finds_object_and_caches_polygons(monkeypatch):
    pytest.importorskip("transformers")
    arguments = [DEMO_IMAGE_DIRECTORY / "authentic-4.jpg"], "facebook/sam2.1-hiera-tiny"
    (polygons,) = instance_segmentation.segment_objects(*arguments)
    alligator, grass, water = (0.42, 0.62), (0.5, 0.3), (0.5, 0.85)
    containing_polygon_counts = [
        sum(cv2.pointPolygonTest(polygon, point, False) > 0 for polygon in polygons)
        for point in (alligator, grass, water)
    ]
    assert containing_polygon_counts == [1, 0, 0]
    monkeypatch.setattr(instance_segmentation, "_load_segmenter", None)
    assert [polygon.tolist() for polygon in instance_segmentation.segment_objects(*arguments)[0]] == [
        polygon.tolist() for polygon in polygons
    ]
