"""Labelled images for evaluation, read from a dataset or synthesized on demand."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import numpy as np

from forgedeploy.data import forgery_synthesis, synthetic_images
from forgedeploy.data.samples import Sample
from forgedeploy.images.decode import read_image
from forgedeploy.images.header import ImageSource
from forgedeploy.images.memory_budget import reserve_pixel_budget

_SYNTHESIS_DECODE_SIZE = 512


@dataclass(frozen=True)
class EvalSample:
    """A labelled image that is loaded lazily."""

    name: str
    forged: bool
    read: Callable[[], tuple[ImageSource, np.ndarray | None]]
    """Returns the image in the form that `locate` receives it, and its mask or None."""
    seed: int = 0
    pixel_count: int = 0
    is_generated_image: bool = False
    """Whether this module generated the image, as opposed to reading it from the user's dataset."""
    synthetic: bool = False
    """Whether the forgery was synthesized, by this module or by `synth`."""

    def reserve_pixel_budget(self) -> AbstractContextManager[None]:
        """Return a context manager that reserves memory for the image. Hold it while reading and processing."""
        return reserve_pixel_budget(self.pixel_count)


def from_samples(samples: Sequence[Sample]) -> list[EvalSample]:
    """Convert the dataset's `samples` to evaluation samples."""

    def read_sample(sample: Sample) -> tuple[ImageSource, np.ndarray | None]:
        return sample.image_source, sample.load_mask()

    return [
        EvalSample(
            str(dataset_sample.image),
            dataset_sample.forged,
            partial(read_sample, dataset_sample),
            dataset_sample.digest,
            dataset_sample.pixel_count,
            synthetic=bool(dataset_sample.forged and dataset_sample.source_digest),
        )
        for dataset_sample in samples
    ]


def add_synthetic_forgeries(samples: Sequence[Sample]) -> list[EvalSample]:
    """Convert `samples` and, if none has a mask, append one deterministic forgery of each authentic image."""

    def generate_forgery(index: int) -> tuple[np.ndarray, np.ndarray | None]:
        target, donor = (
            forgery_synthesis.SourceImage(read_image(samples[source_index].image_source, _SYNTHESIS_DECODE_SIZE))
            for source_index in (index, index - 1)
        )
        return forgery_synthesis.synthesize_forgery(np.random.default_rng(samples[index].digest), target, donor)[:2]

    eval_samples = from_samples(samples)
    if any(sample.mask for sample in samples):
        return eval_samples
    return eval_samples + [
        EvalSample(
            f"a forgery of {eval_sample.name}",
            True,
            partial(generate_forgery, sample_index),
            sample_index,
            eval_sample.pixel_count + eval_samples[sample_index - 1].pixel_count,
            True,
            True,
        )
        for sample_index, eval_sample in enumerate(eval_samples)
        if not eval_sample.forged and eval_sample.pixel_count >= forgery_synthesis.MIN_IMAGE_SIZE**2
    ]


def generate_eval_samples(count: int, size: int) -> list[EvalSample]:
    """Return `count` deterministic forgeries of synthetic `size` x `size` images."""

    def generate_forgery(seed: int) -> tuple[np.ndarray, np.ndarray]:
        return synthetic_images.generate_forged_image(seed, size)[:2]

    return [
        EvalSample(f"synthetic forgery {seed}", True, partial(generate_forgery, seed), seed, 0, True, True)
        for seed in range(count)
    ]
