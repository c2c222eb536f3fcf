"""The calibrate stage, which fits a bundle's decision threshold in its deployed precision."""

from dataclasses import replace
from typing import NamedTuple

from forgedeploy.data.samples import Dataset
from forgedeploy.evaluation.chance_test import apply_chance_test
from forgedeploy.evaluation.threshold_calibration import (
    CalibrationSplit,
    calibrate_threshold,
    fit_threshold,
    get_min_calibration_size,
    split_calibration_samples,
)
from forgedeploy.export.bundle_files import copy_bundle
from forgedeploy.runtime.backends.base import Backend
from forgedeploy.runtime.bundle import Bundle
from forgedeploy.runtime.localizer import Localizer

_MAX_FIT_SAMPLES, _MAX_MEASUREMENT_SAMPLES_PER_CLASS = 1000, 200
_MIN_SAMPLE_RATIO = 0.5


class Calibration(NamedTuple):
    """A `bundle` with its final decision threshold, and `notes` that tell the user where that came from."""

    bundle: Bundle
    notes: list[str]


def calibrate_bundle(
    bundle: Bundle, backend: Backend, dataset: Dataset | None, target_false_alarm_rate: float
) -> Calibration:
    """Return `bundle` with its threshold fitted on `dataset`, as scored by `backend`.

    The checkpoint's threshold is retained if it has the same `target_false_alarm_rate` and `dataset` has too few unseen
    authentic images, or fewer than `_MIN_SAMPLE_RATIO` times as many as that threshold was fitted on.
    """
    previous, min_count = bundle.card.verdict, get_min_calibration_size(target_false_alarm_rate)
    fit_samples, measurement_samples = split_calibration_samples(
        dataset.samples if dataset else [], bundle.lineage, target_false_alarm_rate
    )
    fit_count = len(fit_samples)
    if (
        previous.photos
        and previous.target_false_alarm_rate == target_false_alarm_rate
        and fit_count < max(min_count, _MIN_SAMPLE_RATIO * previous.photos)
    ):
        note = (
            f"The threshold is still the checkpoint's, which was calibrated on {previous.photos} photos"
            f"{f': --data has {fit_count} unseen authentic photos' if dataset else ''}. "
            "Run `forgedeploy calibrate` to calibrate it on your data."
        )
        return Calibration(bundle, [note])
    bundle = copy_bundle(bundle)
    if dataset and fit_count >= min_count:
        authentic, forged = (
            [sample for sample in measurement_samples if sample.forged == is_forged] for is_forged in (False, True)
        )
        calibration_split = CalibrationSplit(
            fit_samples[: max(_MAX_FIT_SAMPLES, min_count, previous.photos)],
            authentic[:_MAX_MEASUREMENT_SAMPLES_PER_CLASS] + forged[:_MAX_MEASUREMENT_SAMPLES_PER_CLASS],
        )
        threshold, bundle.lineage = calibrate_threshold(
            Localizer(backend, bundle.card, lineage=bundle.lineage),
            calibration_split,
            target_false_alarm_rate,
            dataset.describe_origin(),
        )
    else:
        # Too few images give no threshold, and cannot overturn an earlier failure of the chance test.
        threshold = apply_chance_test(fit_threshold([0.0] * fit_count, target_false_alarm_rate, ""), [], previous, "")
        bundle.lineage = replace(bundle.lineage, threshold=frozenset())
    bundle.card = replace(bundle.card, verdict=threshold)
    note = f"The checkpoint's threshold, calibrated on {previous.photos} photos {previous.origin}, is replaced."
    return Calibration(bundle, [note] if previous.photos else [])
