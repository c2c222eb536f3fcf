"""Compare two models on the same images, and check evaluation metrics against limits."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from forgedeploy.evaluation import metrics
from forgedeploy.evaluation.metrics import PixelScores
from forgedeploy.evaluation.scoring import SampleResult
from forgedeploy.utils.files import escape_filename
from forgedeploy.utils.validation import make_unknown_name_error, validate_range

METRIC_NAMES = (*(f"pixel_{name}" for name in PixelScores._fields), "image_auc", "false_alarm_rate", "detection_rate")
_CHANGE_SUFFIX = "_change"


def compute_differences(
    results: Sequence[SampleResult], other_results: Sequence[SampleResult]
) -> dict[str, dict[str, float] | None]:
    """Return each metric of `results` minus that of `other_results`, with its 95% confidence interval.

    The bootstrap is paired, so the difficulty of each image cancels. A metric that cannot be computed maps to None.
    """

    def compute_paired_difference(get_value: Callable[[SampleResult], float | None]) -> dict[str, float] | None:
        pairs = ((get_value(result), get_value(other)) for result, other in zip(results, other_results, strict=True))
        deltas = [float(first) - float(second) for first, second in pairs if first is not None and second is not None]
        return _make_estimate(float(np.mean(deltas)), metrics.compute_mean_interval(deltas)) if deltas else None

    differences = {
        f"pixel_{name}": compute_paired_difference(
            lambda result, name=name: result.pixel_metrics and getattr(result.pixel_metrics, name)  # type: ignore[misc]
        )
        for name in PixelScores._fields
    }
    scores = np.array([(result.score, other.score) for result, other in zip(results, other_results, strict=True)])
    is_forged = np.array([result.sample.forged for result in results])
    has_both_classes = is_forged.any() and not is_forged.all()
    differences["image_auc"] = (
        _make_estimate(*metrics.compute_auc_difference(scores[is_forged], scores[~is_forged]))
        if has_both_classes
        else None
    )
    differences["false_alarm_rate"] = compute_paired_difference(
        lambda result: None if result.sample.forged else result.predicted_forged
    )
    differences["detection_rate"] = compute_paired_difference(
        lambda result: result.predicted_forged if result.sample.forged else None
    )
    return differences


def _make_estimate(value: float, interval: tuple[float, float] | None) -> dict[str, float]:
    assert interval
    return {"value": float(value), "low": interval[0], "high": interval[1]}


def list_flipped_verdicts(
    results: Sequence[SampleResult], other_results: Sequence[SampleResult]
) -> list[dict[str, Any]] | None:
    """Return a record for each image that is flagged in one of `results` and `other_results` and not in the other.

    Return None if either model gives no verdicts.
    """
    if any(result.predicted_forged is None for result in (*results, *other_results)):
        return None
    return [
        {
            "image": escape_filename(result.sample.name),
            "forged": result.sample.forged,
            "flagged": result.predicted_forged,
        }
        | {"score": result.score, "other_score": other.score}
        for result, other in zip(results, other_results, strict=True)
        if result.predicted_forged != other.predicted_forged
    ]


def check_limits(limits: Mapping[str, float], has_other_model: bool) -> None:
    """Raise `UsageError` if `limits` has an unknown metric or a value out of range.

    Metrics with the suffix `_change` are valid only if `has_other_model` is set.
    """
    valid_names = [*METRIC_NAMES, *(name + _CHANGE_SUFFIX for name in METRIC_NAMES if has_other_model)]
    for name, limit in limits.items():
        if name not in valid_names:
            raise make_unknown_name_error(
                "metric" if has_other_model or _CHANGE_SUFFIX not in name else "metric without --against",
                name,
                valid_names,
            )
        validate_range(f"The limit on {name}", limit, -1 if name.endswith(_CHANGE_SUFFIX) else 0, 1)


def list_violations(
    result: dict[str, Any], lower_limits: Mapping[str, float], upper_limits: Mapping[str, float]
) -> list[str]:
    """Return a message for each of `lower_limits` and `upper_limits` that the evaluation `result` violates.

    A metric that cannot be computed counts as a violation.
    """
    violations = []
    for limits, sign, direction in ((lower_limits, 1, "below"), (upper_limits, -1, "above")):
        for name, limit in limits.items():
            value = (
                result[name]
                if name in METRIC_NAMES
                else result["against"]["changes"][name.removesuffix(_CHANGE_SUFFIX)]
            )
            if (value := value["value"] if isinstance(value, dict) else value) is None:
                violations.append(f"{name} cannot be measured on these images")
            elif sign * value < sign * limit:
                violations.append(f"{name} is {value:.4f}, {direction} {limit:g}")
    return violations
