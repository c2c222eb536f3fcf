import numpy as np
import pytest

from forgedeploy.data.benign_edits import BENIGN_EDITS, apply_benign_edits
from tests.helpers import make_image


@pytest.mark.parametrize("name", BENIGN_EDITS)
def test_edit_changes_image_and_marks_nothing(name):
    image, changed_count = make_image(0, 90, 120), 0
    for seed in range(12):
        edited, mask = BENIGN_EDITS[name][0](np.random.default_rng(seed), image.copy(), np.zeros((90, 120), np.uint8))
        assert (edited.dtype, mask.dtype, edited.shape) == (np.uint8, np.uint8, (*mask.shape, 3)) and not mask.any()
        changed_count += not np.array_equal(edited, image)
    assert changed_count >= 10


def test_mask_follows_forged_region_and_edits_do_not_depend_on_label():
    authentic, mask = np.full((96, 128, 3), 40, np.uint8), np.zeros((96, 128), np.uint8)
    mask[20:60, 30:70] = 255
    forged, overlaps = np.where(mask[..., None], np.uint8(220), authentic), []
    for seed in range(120):
        edited_forged, edited_mask = apply_benign_edits(np.random.default_rng(seed), forged, mask)
        edited_authentic, _ = apply_benign_edits(np.random.default_rng(seed), authentic, np.zeros_like(mask))
        differs, is_marked = edited_forged.mean(2) - edited_authentic.mean(2) > 60, edited_mask > 127
        overlaps.append((differs & is_marked).sum() / max(1, (differs | is_marked).sum()))
    assert np.percentile(overlaps, 10) > 0.85 and min(overlaps) > 0.5


@pytest.mark.parametrize("shape", [(1, 1), (2, 300), (300, 2), (33, 32)])
def test_edits_accept_any_image_shape(shape):
    for seed in range(60):
        image, mask = apply_benign_edits(np.random.default_rng(seed), make_image(0, *shape), np.zeros(shape, np.uint8))
        assert image.shape == (*mask.shape, 3) and mask.size
