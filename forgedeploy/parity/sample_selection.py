"""Split the user's images between INT8 calibration and the parity check."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from forgedeploy.data import eval_samples
from forgedeploy.data.eval_samples import EvalSample
from forgedeploy.data.samples import Dataset, Sample
from forgedeploy.data.splits import exclude_training_samples, group_related_samples
from forgedeploy.errors import DataError
from forgedeploy.images.lazy_image import open_lazy_image
from forgedeploy.images.tiling import crop_tile
from forgedeploy.metadata import DataLineage, Preprocessing

MIN_INT8_IMAGE_COUNT = 16
_CALIBRATION_IMAGE_COUNT, _APPROXIMATION_IMAGE_COUNT = 48, 12
_MAX_UNIFORM_STD = 2.0


@dataclass(frozen=True)
class DataUsage:
    """These counts account for the files of a dataset. They are stored in the bundle, so no file is named."""

    parity: int
    calibration: int
    """The images reserved for INT8 calibration and for selecting approximations."""
    unsampled: int
    duplicates: int
    skipped: int
    ignored: int
    """The files that are no input of the dataset. The other counts partition its images."""

    def __str__(self) -> str:
        descriptions = {
            "in the parity check": self.parity,
            "reserved for calibrating INT8 or approximations": self.calibration,
            "usable but not sampled for the check": self.unsampled,
            "identical to another": self.duplicates,
            "skipped": self.skipped,
        }
        counts = ", ".join(f"{count} {description}" for description, count in descriptions.items() if count)
        sentences = [f"Of the {sum(descriptions.values())} images in --data: {counts}."]
        if self.ignored:
            sentences.append(f"Other files ignored: {self.ignored}.")
        if self.skipped or self.ignored:
            sentences.append("`forgedeploy data check` lists each excluded file, with the reason.")
        return " ".join(sentences)


@dataclass
class BuildSamples:
    """A build checks parity on the samples in `parity`, whose source `origin` describes."""

    parity: list[EvalSample]
    origin: str
    calibration: list[EvalSample] = field(default_factory=list)
    """These calibrate INT8 ranges and select approximations. They share no source image with `parity`."""
    usage: DataUsage | None = None
    """None if there is no dataset."""


def _select_stratified(samples: Sequence[Sample], count: int) -> list[Sample]:
    """Return the first `count` of `samples` at three forged to one authentic, as far as each class has enough."""
    forged, authentic = ([sample for sample in samples if sample.forged == is_forged] for is_forged in (True, False))
    forged = forged[: max(count - count // 4, count - len(authentic))]
    return forged + authentic[: count - len(forged)]


def select_build_samples(
    dataset: Dataset | None,
    lineage: DataLineage,
    size: int,
    parity_sample_count: int,
    int8: bool = False,
    approximate: bool = False,
) -> BuildSamples:
    """Select parity and calibration samples from `dataset`, or generate parity samples of `size` if it is None.

    The parity check gets up to `parity_sample_count` samples, preferring those that `lineage` does not list as trained
    on. Calibration samples are reserved if `int8` is set, or if `approximate` is set and `dataset` is large enough.
    """
    if dataset is None:
        return BuildSamples(eval_samples.generate_eval_samples(parity_sample_count, size), "synthetic forgeries")
    samples = list({sample.digest: sample for sample in dataset.samples}.values())
    unseen = set(exclude_training_samples(samples, lineage))
    groups = sorted(group_related_samples(samples), key=lambda group: group[0] not in unseen)
    calibration: list[Sample] = []
    if int8 or (approximate and len(samples) >= 2 * MIN_INT8_IMAGE_COUNT):
        # Pop from the end, so that the images unseen in training remain for the parity check.
        while groups and len(calibration) < min(2 * _CALIBRATION_IMAGE_COUNT, len(samples) // 2):
            calibration += groups.pop()
    remaining = [sample for group in groups for sample in group]
    parity_samples = _select_stratified(remaining, parity_sample_count)
    if int8 and len(parity_samples) < MIN_INT8_IMAGE_COUNT:
        raise DataError(
            f"INT8 needs {MIN_INT8_IMAGE_COUNT} images for the parity check in addition to those for calibration, "
            f"and has {len(parity_samples)}. Add images to --data, or raise --gate-photos."
        )
    origin = f"photos from --data, {sum(sample in unseen for sample in parity_samples)} of them unseen in training"
    parity = eval_samples.add_synthetic_forgeries(parity_samples)
    if generated_count := sum(sample.is_generated_image for sample in parity):
        origin = f"{origin}, and {generated_count} of them forged from the others"
    calibration = _select_stratified(calibration, _CALIBRATION_IMAGE_COUNT)
    usage = DataUsage(
        parity=len(parity_samples),
        calibration=len(calibration),
        unsampled=len(samples) - len(parity_samples) - len(calibration),
        duplicates=len(dataset.samples) - len(samples),
        skipped=len(dataset.skipped),
        ignored=len(dataset.ignored),
    )
    return BuildSamples(parity, origin, eval_samples.add_synthetic_forgeries(calibration), usage)


def iter_network_inputs(samples: Sequence[EvalSample], preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    """Yield the network input of each of `samples`, and also its center tile if `preprocessing` is tiled."""
    size = preprocessing.size
    for sample in samples:
        with open_lazy_image(sample.read()[0]) as image:
            input_images = [image.get_network_input(preprocessing)]
            if preprocessing.tiled:
                top, left = (max(0, length - size) // 2 for length in (image.height, image.width))
                input_images.append(crop_tile(image.decode(None), top, left, size))
        yield from input_images


def get_approximation_inputs(build_samples: BuildSamples, preprocessing: Preprocessing) -> list[np.ndarray]:
    """Return the network inputs on which approximations are selected.

    The list is empty if `build_samples.parity` has too few real images to validate that selection.
    """
    if sum(not sample.is_generated_image for sample in build_samples.parity) < MIN_INT8_IMAGE_COUNT:
        return []
    return list(
        iter_network_inputs(
            build_samples.calibration[:: max(1, len(build_samples.calibration) // _APPROXIMATION_IMAGE_COUNT)][
                :_APPROXIMATION_IMAGE_COUNT
            ],
            preprocessing,
        )
    )


def get_calibration_inputs(samples: Sequence[EvalSample], preprocessing: Preprocessing) -> list[np.ndarray]:
    """Return the non-uniform network inputs of `samples`, or raise DataError if there are too few.

    Only the user's images count toward the minimum, because a splice of two uniform images is not uniform.
    """
    non_uniform = [
        (sample, input_image)
        for sample in samples
        for input_image in iter_network_inputs([sample], preprocessing)
        if input_image.std((0, 1)).max() > _MAX_UNIFORM_STD
    ]
    if (
        count := len({sample.name for sample, _ in non_uniform if not sample.is_generated_image})
    ) < MIN_INT8_IMAGE_COUNT:
        raise DataError(
            f"INT8 needs {MIN_INT8_IMAGE_COUNT} non-uniform calibration images, and has {count}. "
            f"Pass --data with at least {2 * MIN_INT8_IMAGE_COUNT} distinct images like those you will screen."
        )
    return [input_image for _, input_image in non_uniform]
