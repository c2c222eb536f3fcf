import numpy as np
import pytest
from PIL import Image
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict

import forgedeploy
from forgedeploy.commands.demo import DEMO_IMAGE_DIRECTORY
from forgedeploy.data import augmentation, forgery_synthesis, polygons
from forgedeploy.data.distortions import DISTORTIONS
from forgedeploy.data.formats import read_dataset
from forgedeploy.errors import UsageError
from forgedeploy.images.decode import read_image
from tests.helpers import make_box_mask, make_image, run_cli, save_image


@pytest.mark.parametrize("kind", forgery_synthesis.KINDS)
def test_forgery_changes_only_pixels_inside_mask(kind):
    forged_fractions = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        target = make_image(seed, *rng.integers(32, 200, 2))
        objects = [polygons.trace_largest_contour(make_box_mask()), None, ()][seed % 3]
        forgery = forgery_synthesis.synthesize_forgery(
            rng,
            forgery_synthesis.SourceImage(target, objects),
            forgery_synthesis.SourceImage(make_image(seed + 99), objects),
            kind,
        )
        changed = (forgery.image != target).any(2)
        assert forgery.mask.any() and not changed[~forgery.mask].any()
        assert changed[forgery.mask].mean() > 0.6
        forged_fractions.append(forgery.mask.mean())
    assert min(forged_fractions) < 0.03 and max(forged_fractions) > (0.3 if kind == "splice" else 0.1)


def test_object_patch_follows_object_contour():
    donor = np.full((200, 200, 3), (0, 0, 255), np.uint8) + np.random.default_rng(0).integers(
        0, 9, (200, 200, 1), np.uint8
    ) * np.uint8([1, 1, 0])
    donor[60:140, 85:115] = donor[85:115, 60:140] = 255, 0, 0
    target = forgery_synthesis.SourceImage(np.zeros((200, 200, 3), np.uint8))

    def count_object_patches(objects):
        forgeries = (
            forgery_synthesis.synthesize_forgery(
                np.random.default_rng(seed), target, forgery_synthesis.SourceImage(donor, objects), "splice"
            )
            for seed in range(40)
        )
        return sum(
            np.mean(forgery.image[forgery.mask, 0] > forgery.image[forgery.mask, 2]) > 0.9 for forgery in forgeries
        )

    assert (
        count_object_patches(()) <= 1
        and count_object_patches(None) >= 8
        and count_object_patches(polygons.trace_largest_contour(donor[..., 0] > 99)) >= 16
    )


@pytest.mark.slow
def test_synth_file_properties_do_not_predict_label(tmp_path):
    source_images = [read_image(path) for path in sorted(DEMO_IMAGE_DIRECTORY.glob("authentic*.jpg"))]
    for index in range(40):
        crop = source_images[index % len(source_images)][index * 2 :, index * 3 :][: 90 + index, : 170 - index]
        save_image(tmp_path / "sources" / f"{index}.{'png' if index % 2 else 'jpg'}", crop)
    forgedeploy.synthesize(tmp_path / "sources", tmp_path / "output", 200)
    samples = read_dataset(tmp_path / "output").samples

    def extract_file_features(path):
        with Image.open(path) as image:
            file_size = path.stat().st_size
            return [
                image.format == "JPEG",
                *image.size,
                sum(image.quantization[0]),
                file_size,
                file_size / np.prod(image.size),
            ]

    labels, features = (
        [sample.forged for sample in samples],
        [extract_file_features(sample.image) for sample in samples],
    )
    cv_options = {"cv": GroupKFold(4), "groups": [sample.source_id for sample in samples], "method": "predict_proba"}
    probabilities = cross_val_predict(RandomForestClassifier(30, random_state=0), features, labels, **cv_options)[:, 1]
    assert sum(labels) == 200 == len(labels) / 2 and roc_auc_score(labels, probabilities) < 0.58
    assert sorted(row[:4] for row, is_forged in zip(features, labels, strict=True) if is_forged) == sorted(
        row[:4] for row, is_forged in zip(features, labels, strict=True) if not is_forged
    )


def test_synth_output_is_deterministic(tmp_path):
    for index in range(3):
        save_image(tmp_path / "sources" / f"{index}.png", make_image(index))
    (tmp_path / "sources" / "broken.jpg").write_text("junk")
    result = run_cli("synth", tmp_path / "sources", "--out", tmp_path / "first", "--count", 6, "--no-recompress")
    assert result.exit_code == 1 and "broken.jpg" in result.stderr
    forgedeploy.synthesize(tmp_path / "sources", tmp_path / "second", 6, recompress=False)
    first_samples, second_samples = (read_dataset(tmp_path / name).samples for name in ("first", "second"))
    assert len(first_samples) == 9 and [sample.digest for sample in first_samples] == [
        sample.digest for sample in second_samples
    ]
    source_images = {sample.source_id: sample.read()[0] for sample in first_samples if not sample.forged}
    for image, mask, source_id in ((*sample.read(), sample.source_id) for sample in first_samples if sample.forged):
        assert np.array_equal(image[~mask], source_images[source_id][~mask])
    with pytest.raises(UsageError, match="not empty"):
        forgedeploy.synthesize(tmp_path / "sources", tmp_path / "sources")


def test_distortions_have_expected_magnitude():
    gray_image = np.full((100, 200, 3), 128, np.uint8)
    assert DISTORTIONS["resize 0.78"](gray_image, 0).shape == (78, 156, 3)
    assert DISTORTIONS["noise 15"](gray_image, 0).std() == pytest.approx(15, rel=0.02)
    assert np.abs(DISTORTIONS["jpeg 100"](make_image(), 0).astype(int) - make_image()).mean() < 6


def test_color_matching_prefers_similar_region(monkeypatch):
    target = np.zeros((120, 120, 3), np.uint8)
    target[:, :60] = 200
    donor = forgery_synthesis.SourceImage(np.random.default_rng(0).integers(180, 220, (120, 120, 3), np.uint8), ())

    def measure_bright_half_fraction(match_probability):
        monkeypatch.setitem(forgery_synthesis._COLOR_MATCH_PROBABILITY, "splice", match_probability)
        masks = (
            forgery_synthesis.synthesize_forgery(
                np.random.default_rng(seed), forgery_synthesis.SourceImage(target), donor, "splice"
            ).mask
            for seed in range(60)
        )
        return np.mean([mask[:, :60].sum() / mask.sum() for mask in masks])

    assert measure_bright_half_fraction(0) < 0.6 < 0.7 < measure_bright_half_fraction(1)


@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (64, 48), (200, 33)])
def test_tiled_pattern_covers_entire_image(shape):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        pattern = augmentation.make_tiled_pattern(rng, rng.integers(100, 140, (*shape, 3), np.uint8))
        assert pattern.shape == (*shape, 3) and pattern.min() > 80
