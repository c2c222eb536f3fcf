import cv2
import numpy as np
import pytest
from torch.utils.data import DataLoader

from forgedeploy.data import augmentation
from forgedeploy.data.formats import read_dataset
from forgedeploy.images.lazy_image import open_lazy_image
from forgedeploy.metadata import Preprocessing
from forgedeploy.training import dataset as dataset_module
from forgedeploy.training.dataset import TrainingDataset
from forgedeploy.training.recipe import Recipe
from tests.helpers import make_box_mask, make_image, save_image, write_dataset


def generate_examples(directory, count, size=32, **overrides):
    dataset = TrainingDataset(
        read_dataset(directory).samples, Recipe(**overrides), Preprocessing(size, tiled="native_crops" in overrides)
    )
    return [dataset[index] for index in range(count)]


@pytest.mark.parametrize("overrides", [{}, {"native_crops": 1.0}, {"varied": 1.0}], ids=str)
def test_augmentation_keeps_mask_aligned_with_image(tmp_path, overrides):
    save_image(tmp_path / "images/a.png", np.dstack([make_box_mask() * np.uint8(255)] * 3))
    save_image(tmp_path / "masks/a.png", make_box_mask())
    examples = generate_examples(tmp_path, 40, **overrides)
    assert max(np.mean((image[..., 1] > 127) != (mask > 127)) for image, mask, _ in examples) <= 0.03 * (
        "varied" in overrides
    )
    assert len({mask.tobytes() for _, mask, _ in examples}) >= 8


@pytest.mark.slow
def test_worker_process_generates_identical_examples(tmp_path):
    """GPU training uses DataLoader workers, which are not forked from the trainer and receive a pickled dataset."""
    dataset = TrainingDataset(
        read_dataset(write_dataset(tmp_path, 2, 3)).samples, Recipe(synthetic=1), Preprocessing(32)
    )
    expected_images = [dataset[index][0] for index in range(6)]
    loader = DataLoader(dataset, None, sampler=range(6), num_workers=1)
    assert np.array_equal([image for image, _, _ in loader], expected_images)


def test_recompression_is_independent_of_label(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset_module, "apply_jpeg_compression", lambda array, quality: array * 0)
    examples = generate_examples(write_dataset(tmp_path, 6, 6, size=48), 900, synthetic=0.5, varied=0.5)
    forged, recompressed = np.array([(mask.any(), image.mean() < 1) for image, mask, _ in examples]).T
    assert recompressed[forged].mean() == pytest.approx(0.4, abs=0.06) == recompressed[~forged].mean()


def test_paired_original_differs_from_forgery_only_inside_mask(tmp_path, monkeypatch):
    for patched_module in (dataset_module, augmentation):
        monkeypatch.setattr(patched_module, "apply_jpeg_compression", lambda array, quality: array ^ np.uint8(quality))
    examples = generate_examples(write_dataset(tmp_path, 0, 5, size=64), 40, authentic=0, originals=1.0, varied=1.0)
    for (forgery, mask, _), (original, original_mask, _) in zip(examples[::2], examples[1::2], strict=True):
        dilated_mask = cv2.dilate(mask, np.ones((7, 7), np.uint8)) > 0  # Sharpening and rescaling spread the edit.
        assert not original_mask.any() and np.array_equal(forgery[~dilated_mask], original[~dilated_mask])
    assert (
        np.mean(
            [
                (forged_example[0] != original_example[0]).any()
                for forged_example, original_example in zip(examples[::2], examples[1::2], strict=True)
            ]
        )
        > 0.9
    )


def test_real_forgery_is_paired_with_its_source_image(tmp_path):
    for subdirectory, array in (("images", make_image(1)), ("masks", make_box_mask()), ("authentic", make_image(2))):
        save_image(tmp_path / subdirectory / "a.png", array)
    save_image(tmp_path / "authentic/other.png", make_image(3))
    examples = generate_examples(tmp_path, 8, authentic=0, originals=1.0, turns=False)
    with open_lazy_image(make_image(2)) as source_image:
        assert all(
            np.array_equal(image, source_image.get_network_input(Preprocessing(32))) for image, _, _ in examples[1::2]
        )


@pytest.mark.parametrize("shape", [(600, 800), (597, 799)])
@pytest.mark.parametrize("scaling", ["full", "aligned", "halving"])
def test_large_jpeg_preprocessing_matches_inference(tmp_path, shape, scaling):
    path = save_image(tmp_path / "images/a.jpg", make_image(1, *shape))
    save_image(tmp_path / "masks/a.png", make_box_mask(*shape))
    preprocessing = Preprocessing(32, scaling=scaling)
    dataset = TrainingDataset(read_dataset(tmp_path).samples, Recipe(turns=False), preprocessing)
    with open_lazy_image(path) as lazy_image:
        assert np.array_equal(dataset[0][0], lazy_image.get_network_input(preprocessing))
        assert lazy_image.decode(32).shape == (75, 100, 3)


def test_benign_edits_apply_to_both_classes_and_leave_authentic_masks_empty(tmp_path):
    directory = write_dataset(tmp_path, 0, 6, size=64) / "authentic"
    settings = {"authentic": 0, "synthetic": 2.0, "originals": 1.0, "varied": 1.0}
    plain, edited = (generate_examples(directory.parent, 24, benign_edits=rate, **settings) for rate in (0.0, 1.0))
    assert not any(np.array_equal(before[0], after[0]) for before, after in zip(plain, edited, strict=True))
    assert sum(mask.any() for _, mask, _ in edited[::2]) >= 10 and not any(mask.any() for _, mask, _ in edited[1::2])


@pytest.mark.parametrize(("large_images", "expected_fraction"), [(0.0, 0.1), (0.5, 0.55)])
def test_large_images_get_their_reserved_draws(tmp_path, large_images, expected_fraction):
    for seed in range(10):
        save_image(tmp_path / f"authentic/{seed}.png", make_image(seed, *[48 if seed else 128] * 2))
    dataset = TrainingDataset(read_dataset(tmp_path).samples, Recipe(large_images=large_images), Preprocessing(32))
    is_large = [spec.sample.pixel_count > 48**2 for epoch in range(30) for spec in dataset._get_epoch_plan(epoch)]
    assert np.mean(is_large) == pytest.approx(expected_fraction, abs=0.05)
