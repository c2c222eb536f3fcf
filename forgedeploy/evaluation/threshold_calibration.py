"""Fit the image-score threshold to a target false-alarm rate, and measure its error rates on held-out images."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from forgedeploy.data.eval_samples import from_samples
from forgedeploy.data.samples import Sample, collect_digests
from forgedeploy.data.splits import exclude_training_samples
from forgedeploy.errors import UsageError
from forgedeploy.evaluation.chance_test import apply_chance_test
from forgedeploy.evaluation.metrics import compute_wilson_interval
from forgedeploy.evaluation.scoring import SampleResult, compute_error_rates, score_samples, split_image_scores
from forgedeploy.metadata import DataLineage, DecisionThreshold
from forgedeploy.runtime.localizer import Localizer

_WARNING_RATE_FACTOR = 2


def get_min_calibration_size(false_alarm_rate: float) -> int:
    """Return the number of authentic images that a threshold for `false_alarm_rate` requires.

    That number puts two images at or above the threshold; with fewer, a single outlier would determine it.
    """
    if not 1e-6 <= false_alarm_rate < 1:
        raise UsageError(
            f"The false-alarm rate must be at least 1e-6 and below 1, such as 0.05, got {false_alarm_rate}."
        )
    return math.ceil(2 / false_alarm_rate)


def fit_threshold(authentic_scores: Sequence[float], false_alarm_rate: float, origin: str) -> DecisionThreshold:
    """Return the threshold for `false_alarm_rate`, from the `authentic_scores` of images not used in training.

    A new authentic image exceeds the k-th highest of n scores with probability k / (n + 1), so the threshold is the
    lowest score that keeps this probability within the rate. With too few scores, the result holds only a reason.
    """
    if len(authentic_scores) < (min_sample_count := get_min_calibration_size(false_alarm_rate)):
        reason = (
            f"a false-alarm rate of {false_alarm_rate:.3g} requires {min_sample_count} authentic images not used in "
            f"training, got {len(authentic_scores)}; run `forgedeploy calibrate` on more"
        )
        return DecisionThreshold(target_false_alarm_rate=false_alarm_rate, reason=reason)
    threshold = sorted(authentic_scores)[-int(false_alarm_rate * (len(authentic_scores) + 1) + 1e-9)]
    return DecisionThreshold(threshold, false_alarm_rate, len(authentic_scores), origin, reason=None)


def measure_error_rates(
    decision_threshold: DecisionThreshold, results: Sequence[SampleResult], origin: str
) -> DecisionThreshold:
    """Return `decision_threshold` with its error rates on `results`, which must not have been used to fit it."""
    false_alarm_rate, detection_rate = compute_error_rates(
        [replace(result, predicted_forged=decision_threshold.classify(result.score)) for result in results], origin
    )
    return replace(decision_threshold, false_alarm_rate=false_alarm_rate, detection_rate=detection_rate)


class CalibrationSplit(NamedTuple):
    """This tuple holds the samples that fit the threshold, and those that measure its error rates."""

    fit_samples: list[Sample]
    held_out_samples: list[Sample]
    """Forgeries, and authentic images that are not used to fit the threshold."""


def deduplicate_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Return `samples` without duplicates. Copies of an authentic image add no information about false alarms."""
    samples_by_key = {
        (sample.forged, sample.digest if sample.forged else sample.source_digest or sample.digest): sample
        for sample in samples
    }
    return list(samples_by_key.values())


def split_calibration_samples(
    samples: Sequence[Sample], lineage: DataLineage, false_alarm_rate: float
) -> CalibrationSplit:
    """Split the distinct `samples` outside `lineage.trained` into fit samples and held-out samples.

    The training run's test split is held out, unless the other authentic images are too few for `false_alarm_rate`.
    """
    unseen = deduplicate_samples(exclude_training_samples(samples, lineage))
    authentic, forged = ([sample for sample in unseen if sample.forged == is_forged] for is_forged in (False, True))
    test_samples = [
        sample for sample in unseen if sample.split_name == "test" or not lineage.reserved.isdisjoint(sample.digests)
    ]
    fit_samples = sorted(set(authentic) - set(test_samples), key=lambda sample: sample.digest)
    if len(fit_samples) < get_min_calibration_size(false_alarm_rate):
        return CalibrationSplit(authentic, forged)
    return CalibrationSplit(
        fit_samples, test_samples if any(sample.forged for sample in test_samples) else test_samples + forged
    )


def calibrate_threshold(
    localizer: Localizer, split: CalibrationSplit, false_alarm_rate: float, origin: str
) -> tuple[DecisionThreshold, DataLineage]:
    """Fit and measure a threshold for `false_alarm_rate` on `split`, and return it with the updated lineage.

    The result gives no verdicts if the model fails the chance test.
    """
    results = score_samples(
        localizer,
        from_samples(split.fit_samples + split.held_out_samples),
        "Calibrating the threshold",
        pixel_metrics=False,
    )
    decision_threshold = fit_threshold(
        split_image_scores(results[: len(split.fit_samples)])[1], false_alarm_rate, origin
    )
    decision_threshold = apply_chance_test(decision_threshold, results, localizer.card.verdict, origin)
    lineage = replace(
        localizer.lineage, threshold=collect_digests(split.fit_samples if decision_threshold.photos else [])
    )
    return measure_error_rates(decision_threshold, results[len(split.fit_samples) :], origin), lineage


def check_flag_rate(decision_threshold: DecisionThreshold, flagged_count: int, image_count: int) -> str | None:
    """Return a warning if `flagged_count` of `image_count` is far above the expected false-alarm rate, or None.

    The test uses the lower bound of the Wilson interval, so that sampling noise does not trigger it.
    """
    flag_rate = compute_wilson_interval(flagged_count, max(1, image_count))
    expected_rate = max(
        decision_threshold.target_false_alarm_rate,
        decision_threshold.false_alarm_rate.value if decision_threshold.false_alarm_rate else 0,
    )
    if not (decision_threshold.photos and flagged_count > 2 and flag_rate.low > _WARNING_RATE_FACTOR * expected_rate):
        return None
    return (
        f"{flag_rate.value:.0%} of these photos are flagged, "
        f"where false alarms should be about {100 * expected_rate:.2g}%. "
        "Unless that many are forged, they differ from the photos that set the threshold. "
        "Fit it on your own authentic photos with `forgedeploy calibrate`."
    )


def compute_warning_levels(decision_threshold: DecisionThreshold) -> list[tuple[int, int]]:
    """Return (batch size, flagged count) pairs, so that a web page can apply `check_flag_rate` to its own batch.

    In a batch of up to that size, at least that many flagged images trigger the warning.
    """
    batch_sizes = sorted({math.ceil(3 * 1.1**step) for step in range(120)})
    return [
        (
            batch_size,
            bisect.bisect(
                range(batch_size + 1),
                0,
                key=lambda flagged_count: bool(check_flag_rate(decision_threshold, flagged_count, batch_size)),
            ),
        )
        for batch_size in batch_sizes
    ]
