"""Create the test data that a bundle holds: the golden samples, and a sample JPEG for clients."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from forgedeploy.data.synthetic_images import generate_forged_image
from forgedeploy.export.client_spec import describe_client_steps, generate_sample_jpeg
from forgedeploy.runtime.backends.base import Backend
from forgedeploy.runtime.bundle import SAMPLE, Bundle
from forgedeploy.runtime.golden import SAMPLE_COUNT, GoldenSamples
from forgedeploy.runtime.localizer import Localizer

_MIN_SCORE_TOLERANCE = 0.001


def copy_bundle(bundle: Bundle) -> Bundle:
    """Return a copy of `bundle` that a stage may modify. The contents of the files are shared, and not read."""
    return replace(
        bundle, readers=dict(bundle.readers), digests=dict(bundle.digests), report=copy.deepcopy(bundle.report)
    )


def compute_golden_samples(reference: Backend, size: int) -> GoldenSamples:
    """Return synthetic inputs of `size` x `size` pixels, with the outputs of `reference` for them."""
    input_batch = np.stack([generate_forged_image(seed, size).image for seed in range(SAMPLE_COUNT)])
    return GoldenSamples(input_batch, reference.infer(input_batch))


def add_client_sample(bundle: Bundle, reference: Backend, verified_backends: Sequence[Backend]) -> Bundle:
    """Return `bundle` with the client steps, a sample JPEG, and the score of `reference` for that JPEG.

    The score's tolerance covers each of `verified_backends`.
    """
    bundle = copy_bundle(bundle)
    bundle.add_file(SAMPLE, sample_jpeg := generate_sample_jpeg(bundle.card.preprocessing.size))
    reference_score, *backend_scores = (
        Localizer(backend, bundle.card).locate(sample_jpeg).score for backend in (reference, *verified_backends)
    )
    tolerance = max(
        _MIN_SCORE_TOLERANCE, *(2 * abs(backend_score - reference_score) for backend_score in backend_scores)
    )
    sample = {"file": SAMPLE, "score": reference_score, "tolerance": tolerance}
    bundle.client = describe_client_steps(bundle.card) | {"sample": sample}
    return bundle
