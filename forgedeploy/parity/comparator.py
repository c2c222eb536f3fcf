"""Compare a backend's outputs with PyTorch's on the same images."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from forgedeploy.data.eval_samples import EvalSample
from forgedeploy.evaluation.metrics import PixelScores, compute_pixel_scores
from forgedeploy.images.resize import resize_to_original
from forgedeploy.metadata import DecisionThreshold
from forgedeploy.parity.tolerances import ParityMetrics
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.runtime.precisions import PRECISIONS
from forgedeploy.utils.concurrency import map_ordered
from forgedeploy.utils.progress import track_progress


class _Prediction(NamedTuple):
    raw: np.ndarray
    score: float
    pixel_metrics: PixelScores | None
    marked_fraction: float


class ParityComparator:
    """A comparator holds the predictions of the `reference` localizer for `samples`, and compares backends with them.

    The reference and the backend each run through a `Localizer` with separate metadata, so preprocessing is compared
    too.
    """

    def __init__(self, reference: Localizer, samples: Sequence[EvalSample]) -> None:
        self.samples, self._threshold = samples, reference.card.threshold

        def predict_reference(sample: EvalSample) -> _Prediction:
            with sample.reserve_pixel_budget():
                return self._predict(reference, sample)[0]

        predictions = map_ordered(predict_reference, samples, reference.thread_count)
        self._expected = list(track_progress(predictions, "PyTorch reference", len(samples)))

    @property
    def has_enough_marked_pixels(self) -> bool:
        """Return whether the reference marks a larger fraction of pixels than INT8 may flip.

        Otherwise an engine that marks no pixel would be within the `flipped_pixels` tolerance.
        """
        return (
            fmean(prediction.marked_fraction for prediction in self._expected)
            > PRECISIONS["int8"].tolerances["flipped_pixels"]
        )

    @staticmethod
    def _predict(localizer: Localizer, sample: EvalSample) -> tuple[_Prediction, np.ndarray]:
        image, ground_truth = sample.read()
        result = localizer.locate(image)
        pixel_metrics = (
            None
            if ground_truth is None
            else compute_pixel_scores(result.probability, ground_truth, localizer.card.threshold)
        )
        return _Prediction(result.raw, result.score, pixel_metrics, float(result.mask.mean())), result.probability

    def compare(self, localizer: Localizer) -> tuple[ParityMetrics, list[float]]:
        """Return the parity metrics of `localizer`, and each image's score for `count_flipped_verdicts`."""

        def compare_within_pixel_budget(index: int) -> dict[str, float]:
            with self.samples[index].reserve_pixel_budget():
                return compare_sample(index)

        def compare_sample(index: int) -> dict[str, float]:
            expected = self._expected[index]
            prediction, probability = self._predict(localizer, self.samples[index])
            reference = resize_to_original(expected.raw, *probability.shape)
            error = np.abs(probability - reference)
            metrics = {
                "max": error.max(),
                "mean": error.mean(),
                "flipped": np.mean((probability > localizer.card.threshold) != (reference > self._threshold)),
                "score": prediction.score,
            }
            if prediction.pixel_metrics and expected.pixel_metrics:
                metrics["f1"] = prediction.pixel_metrics.f1 - expected.pixel_metrics.f1
                metrics["auc"] = (prediction.pixel_metrics.auc or 0) - (expected.pixel_metrics.auc or 0)
            return {key: float(value) for key, value in metrics.items()}

        sample_count = len(self.samples)
        rows = list(
            track_progress(
                map_ordered(compare_within_pixel_budget, range(sample_count), localizer.thread_count),
                f"Checking {localizer.backend.name}",
                sample_count,
            )
        )
        columns = {
            key: [row[key] for row in rows if key in row] for key in ("max", "mean", "flipped", "score", "f1", "auc")
        }
        parity_metrics = ParityMetrics(
            sample_count,
            max(columns["max"]),
            fmean(columns["mean"]),
            fmean(columns["flipped"]),
            fmean(columns["f1"]) if columns["f1"] else None,
            fmean(columns["auc"]) if columns["auc"] else None,
        )
        return parity_metrics, columns["score"]

    def count_flipped_verdicts(
        self, scores: Sequence[float], decision_threshold: DecisionThreshold, score_tolerance: float
    ) -> int | None:
        """Return how many of `scores` are classified differently from the reference's, or None with no threshold.

        A score that moved by at most `score_tolerance` is not counted: an image close enough to the threshold crosses
        it at any rounding error, and a calibrated threshold equals the score of one of the user's images.
        """
        if decision_threshold.threshold is None:
            return None
        score_pairs = zip(scores, (prediction.score for prediction in self._expected), strict=True)
        return sum(
            decision_threshold.classify(actual) != decision_threshold.classify(expected)
            and abs(actual - expected) > score_tolerance
            for actual, expected in score_pairs
        )
