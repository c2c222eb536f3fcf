"""The training dataset. Each example is a pure function of the seed and its index, so a run can resume at any step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch.utils.data import Dataset

from forgedeploy.data import forgery_synthesis, polygons
from forgedeploy.data.augmentation import (
    RecompressionParams,
    add_rounding_noise,
    apply_photometric_augmentation,
    make_tiled_pattern,
    resize_image,
    sample_log_uniform,
)
from forgedeploy.data.benign_edits import apply_benign_edits
from forgedeploy.data.distortions import apply_jpeg_compression
from forgedeploy.data.forgery_synthesis import SourceImage
from forgedeploy.data.instance_segmentation import segment_objects
from forgedeploy.data.samples import Sample
from forgedeploy.errors import TrainingError
from forgedeploy.images.decode import read_image
from forgedeploy.images.lazy_image import open_lazy_image
from forgedeploy.images.resize import resize_to_input
from forgedeploy.images.tiling import crop_tile
from forgedeploy.metadata import Preprocessing
from forgedeploy.training.recipe import Recipe

_FORGED_DONOR_PROBABILITY = 0.6
_FORGED_CROP_PROBABILITY = 0.7
_RECOMPRESSION_PROBABILITY = 0.8
_MIN_AUGMENT_PROBABILITY = 0.5
"""The lower bound on `Recipe.varied` if no sample has a mask."""
_JOINT_AUGMENT_PROBABILITY = 0.5
"""The probability that photometric augmentation follows compositing, so that the image and its patches match."""
_TILED_PATTERN_PROBABILITY = 0.15
_EDIT_COUNT_PROBABILITIES = 0.55, 0.3, 0.15
"""The probabilities that an augmented synthetic forgery has one, two or three edits."""
_MAX_MULTI_EDIT_FRACTION = 0.3
_BASE_DONOR_WEIGHT = 0.04
"""The sampling weight of a donor without objects. Each object adds its `polygons.get_sampling_weight`."""
_MIN_CROP_SCALE, _MAX_CROP_SCALE = 0.25, 0.8
_LARGE_IMAGE_RATIO = 12
"""An image is large if it has this many times the pixels of the network's input."""
_ROUNDING_NOISE_PROBABILITY = 0.7


class _ExampleSpec(NamedTuple):
    """The inputs from which one example of an epoch is generated."""

    sample: Sample
    synthesize: bool
    seed_index: int
    """A forgery and its original have the same value, so they receive the same augmentation."""


class TrainingDataset(Dataset[tuple[np.ndarray, np.ndarray, bool]]):
    """Each item is a uint8 input image [size, size, 3], its uint8 mask [size, size], and whether the mask is known.

    The mask is 255 at forged pixels. For a forgery with only an image-level label, it is 255 everywhere.
    """

    def __init__(self, samples: Sequence[Sample], recipe: Recipe, preprocessing: Preprocessing) -> None:
        self._recipe, self._preprocessing, self._augment_probability = recipe, preprocessing, recipe.varied
        self._forged_samples = [sample for sample in samples if sample.forged]
        self._masked_samples = [sample for sample in self._forged_samples if sample.mask]
        self._authentic_samples = [sample for sample in samples if not sample.forged]
        self._large_indices = [
            index
            for index, sample in enumerate(self._authentic_samples)
            if sample.pixel_count > _LARGE_IMAGE_RATIO * preprocessing.size**2
        ]
        self._originals_by_id = {sample.source_id: sample for sample in self._authentic_samples}
        self._authentic_count, self._synthetic_count = (
            round(ratio * len(self._authentic_samples)) for ratio in (recipe.authentic, recipe.synthetic)
        )
        if not self._masked_samples:
            self._synthetic_count = max(self._synthetic_count, 2 * len(self._authentic_samples))
            self._augment_probability = max(self._augment_probability, _MIN_AUGMENT_PROBABILITY)
        pairable_count = self._synthetic_count + sum(
            sample.source_id in self._originals_by_id for sample in self._forged_samples
        )
        self._paired_count = round(recipe.originals * pairable_count)
        self.epoch_length = (
            len(self._forged_samples) + self._authentic_count + self._synthetic_count + self._paired_count
        )
        if not self.epoch_length:
            raise TrainingError(
                f"No training examples remain with validation = {recipe.validation} and test = {recipe.test}. "
                "Add images, or lower these fractions."
            )
        self._object_polygons: dict[Sample, list[np.ndarray]] = {}
        if self._synthetic_count and recipe.objects != "none":
            sources = sorted(self._authentic_samples, key=lambda sample: sample.digest)
            self._object_polygons = dict(
                zip(sources, segment_objects([source.image for source in sources], recipe.objects), strict=True)
            )
        donor_weights = np.array(
            [
                _BASE_DONOR_WEIGHT + sum(map(polygons.get_sampling_weight, self._object_polygons.get(donor, ())))
                for donor in self._authentic_samples
            ]
        )
        self._cumulative_donor_weights = donor_weights.cumsum()
        self._cached_plan: tuple[int, list[_ExampleSpec]] = -1, []

    def _get_epoch_plan(self, epoch: int) -> list[_ExampleSpec]:
        """Return the shuffled examples of `epoch`. Each paired original directly follows its forgery."""
        if self._cached_plan[0] != epoch:
            rng = np.random.default_rng([self._recipe.seed, epoch, 0])
            authentic_indices = np.resize(
                rng.permutation(len(self._authentic_samples)), self._authentic_count + self._synthetic_count
            )
            if self._recipe.large_images and self._large_indices:
                is_reserved = rng.random(len(authentic_indices)) < self._recipe.large_images
                authentic_indices[is_reserved] = rng.choice(self._large_indices, is_reserved.sum())
            entries = [(sample, False) for sample in self._forged_samples]
            entries += [
                (self._authentic_samples[index], position >= self._authentic_count)
                for position, index in enumerate(authentic_indices)
            ]
            pairable_indices = [
                entry_index
                for entry_index, (candidate, synthesize) in enumerate(entries)
                if synthesize or (candidate.forged and candidate.source_id in self._originals_by_id)
            ]
            paired_indices, plan = set(rng.permutation(pairable_indices)[: self._paired_count]), []
            for seed_index in rng.permutation(len(entries)).tolist():
                sample, synthesize = entries[seed_index]
                plan.append(_ExampleSpec(sample, synthesize, seed_index))
                if seed_index in paired_indices:
                    plan.append(
                        _ExampleSpec(
                            sample if synthesize else self._originals_by_id[sample.source_id], False, seed_index
                        )
                    )
            self._cached_plan = epoch, plan
        return self._cached_plan[1]

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray, bool]:
        epoch, index_in_epoch = divmod(index, self.epoch_length)
        sample, synthesize, seed_index = self._get_epoch_plan(epoch)[index_in_epoch]
        source_rng, forgery_rng, augment_rng, geometry_rng, benign_rng = np.random.default_rng(
            [self._recipe.seed, epoch, seed_index, 1]
        ).spawn(5)
        augment = source_rng.random() < self._augment_probability
        augment_sources = augment and source_rng.random() > _JOINT_AUGMENT_PROBABILITY
        source = self._load_source(source_rng, sample, augment, augment_sources)
        if augment and not sample.forged and source_rng.random() < _TILED_PATTERN_PROBABILITY:
            source = SourceImage(make_tiled_pattern(source_rng, source.image), ())
        image, binary_mask = source.image, sample.load_mask()
        if synthesize and min(image.shape[:2]) >= forgery_synthesis.MIN_IMAGE_SIZE:
            image, binary_mask = self._apply_edits(forgery_rng, source, augment, augment_sources)
        if augment and not augment_sources:
            image = apply_photometric_augmentation(augment_rng, image)
        mask = (
            np.full(image.shape[:2], 255 * sample.forged, np.uint8)
            if binary_mask is None
            else binary_mask * np.uint8(255)
        )
        is_mask_known = bool(sample.mask) or not sample.forged
        if augment:
            mask = resize_image(mask, *image.shape[:2])
            has_benign_edits = benign_rng.random() < self._recipe.benign_edits
            if has_benign_edits:
                image, mask = apply_benign_edits(benign_rng, image, mask, source.objects or ())
            # A crop would remove the captions, stamps and margins at the border.
            image, mask = _crop_and_recompress(augment_rng, image, mask, crop=is_mask_known and not has_benign_edits)
        size = self._preprocessing.size
        if geometry_rng.random() < self._recipe.native_crops and is_mask_known:
            crop_offset = _sample_crop_offset(geometry_rng.spawn(1)[0], mask, size)
            arrays = [crop_tile(array, *crop_offset, size) for array in (image, mask)]
        else:
            arrays = [resize_to_input(array, size, self._preprocessing.scaling) for array in (image, mask)]
        if augment and augment_rng.random() < _ROUNDING_NOISE_PROBABILITY:
            arrays[0] = add_rounding_noise(augment_rng, arrays[0])
        rotation_count, flip_stride = int(geometry_rng.integers(4)) * self._recipe.turns, geometry_rng.choice((-1, 1))
        if self._recipe.turns or augment:
            arrays = [np.ascontiguousarray(np.rot90(array, rotation_count)[:, ::flip_stride]) for array in arrays]
        return arrays[0], arrays[1], is_mask_known

    def _apply_edits(
        self, rng: np.random.Generator, source: SourceImage, augment: bool, augment_sources: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Apply one synthetic edit to `source`, or up to three if `augment`, and return the image and its bool mask."""
        image, mask = source.image, np.zeros(source.image.shape[:2], bool)
        for _ in range(1 + augment * rng.choice(len(_EDIT_COUNT_PROBABILITIES), p=_EDIT_COUNT_PROBABILITIES)):
            forgery = forgery_synthesis.synthesize_forgery(
                rng, source._replace(image=image), self._sample_donor(rng, augment, augment_sources)
            )
            if mask.any() and (mask | forgery.mask).mean() > _MAX_MULTI_EDIT_FRACTION:
                break
            image, mask = forgery.image, mask | forgery.mask
        return image, mask

    def _load_source(self, rng: np.random.Generator, sample: Sample, augment: bool, photometric: bool) -> SourceImage:
        """Decode `sample`, and apply photometric augmentation if `photometric`.

        If `augment`, a large JPEG is decoded at a reduced scale, since augmentation changes its pixels more than that
        does. A large authentic image is then often cropped, because it contains many distinct scenes.
        """
        preprocessing, objects = self._preprocessing, self._object_polygons.get(sample)
        size, may_reduce = preprocessing.size, augment and not preprocessing.tiled and preprocessing.scaling != "area"
        crop_scale, relative_offset = sample_log_uniform(rng, _MIN_CROP_SCALE, 1), rng.random(2)
        if (
            may_reduce
            and not sample.forged
            and crop_scale < _MAX_CROP_SCALE
            and sample.pixel_count * crop_scale**2 > 2 * size**2
        ):
            image = read_image(sample.image_source, round(size / crop_scale))
            extent = np.ceil(np.multiply(image.shape[:2], crop_scale)).astype(int)
            top, left = (relative_offset * (image.shape[:2] - extent)).astype(int)
            image, objects = image[top : top + extent[0], left : left + extent[1]], None
        elif may_reduce:
            image = read_image(sample.image_source, preprocessing.min_decode_size or 2 * size)
        else:
            with open_lazy_image(sample.image_source, preprocessing) as lazy_image:
                image = lazy_image.decode(preprocessing.get_decode_size(lazy_image.height, lazy_image.width))
        return SourceImage(apply_photometric_augmentation(rng, image) if photometric else image, objects)

    def _sample_donor(self, rng: np.random.Generator, augment: bool, photometric: bool) -> SourceImage:
        """Return a random donor image. A real forgery provides the contour of its ground-truth mask as the object."""
        if self._masked_samples and rng.random() < _FORGED_DONOR_PROBABILITY:
            mask = (sample := self._masked_samples[rng.integers(len(self._masked_samples))]).load_mask()
            assert mask is not None
            return SourceImage(
                self._load_source(rng, sample, augment, photometric).image, polygons.trace_largest_contour(mask)
            )
        index = self._cumulative_donor_weights.searchsorted(rng.random() * self._cumulative_donor_weights[-1])
        return self._load_source(rng, self._authentic_samples[index], augment, photometric)


def _crop_and_recompress(
    rng: np.random.Generator, image: np.ndarray, mask: np.ndarray, crop: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return `image` and `mask` with random border cropping (if `crop`), rescaling and JPEG recompression."""
    top, left, bottom, right = (rng.uniform(0, 0.11, 4) * np.tile(image.shape[:2], 2) * crop).astype(int)
    box, params = (slice(top, -bottom or None), slice(left, -right or None)), RecompressionParams.sample(rng)
    image, mask = params.rescale(image[box]), params.rescale(mask[box])
    return apply_jpeg_compression(image, params.quality) if rng.random() < _RECOMPRESSION_PROBABILITY else image, mask


def _sample_crop_offset(rng: np.random.Generator, mask: np.ndarray, size: int) -> tuple[int, int]:
    """Return the (top, left) of a random `size` x `size` crop, biased to contain a forged pixel of `mask`."""
    max_offset = np.maximum(np.array(mask.shape) - size, 0)
    offset = rng.integers(max_offset + 1)
    if (forged_rows := np.flatnonzero(mask.any(1))).size and rng.random() < _FORGED_CROP_PROBABILITY:
        row = rng.choice(forged_rows)
        forged_pixel = np.array([row, rng.choice(np.flatnonzero(mask[row]))])
        offset = np.clip(forged_pixel - rng.integers(size, size=2), 0, max_offset)
    return int(offset[0]), int(offset[1])
