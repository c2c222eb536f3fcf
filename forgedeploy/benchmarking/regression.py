"""Compare the result of a benchmark with a stored baseline."""

import math
from pathlib import Path
from typing import Any

from forgedeploy.benchmarking.latency import FORMAT
from forgedeploy.errors import UsageError
from forgedeploy.utils.files import parse_json

TOLERANCE = 0.15
_COVERAGE_TOLERANCE = 0.005


def get_structural_metrics(build_report: dict[str, Any]) -> dict[str, float]:
    """Return the metrics in `build_report` that timing noise cannot affect: layer counts and INT8 coverage."""
    engine_report = build_report.get("engines", {}).get("model.plan", {})
    metrics = {key: engine_report[key] for key in ("layers", "fused_attentions") if engine_report.get(key) is not None}
    return metrics | {
        f"int8_share on {name}": coverage for name, coverage in build_report.get("int8_share", {}).items()
    }


def read_baseline(path: Path) -> dict[str, Any]:
    """Return the benchmark result stored at `path`, or raise UsageError if it is not a valid baseline."""
    try:
        baseline: dict[str, Any] = parse_json(path.read_bytes())
        is_valid = baseline["format"] == FORMAT and {"model", "machine"} <= baseline.keys()
        is_valid = (
            is_valid
            and bool(baseline["ratios"])
            and all(0 < value < math.inf for value in baseline["ratios"].values())
            and all(0 <= value < math.inf for value in baseline["structure"].values())
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        is_valid = False
    if not is_valid:
        raise UsageError(
            f"{path} is not a benchmark that this release wrote. Make one with `forgedeploy bench MODEL --out FILE`."
        )
    return baseline


def compare_with_baseline(result: dict[str, Any], baseline: dict[str, Any], tolerance: float) -> dict[str, Any]:
    """Return the regressions of `result` from `baseline`. `tolerance` is the relative slowdown accepted as noise."""
    if baseline["model"] != result["model"]:
        raise UsageError(f"The baseline is of {baseline['model']}, not {result['model']}. Give this model's baseline.")
    comparable = baseline["machine"] == result["machine"]
    changes = {
        name: ratio / baseline["ratios"][name] - 1
        for name, ratio in result["ratios"].items()
        if comparable and name in baseline["ratios"]
    }
    slower = [
        f"{name} is {change:.0%} slower (the tolerance is {tolerance:.0%})"
        for name, change in changes.items()
        if change > tolerance
    ]
    other_regressions = [
        f"{name} is in the baseline and was not timed" for name in baseline["ratios"] if name not in result["ratios"]
    ]
    other_regressions += [
        f"{name} is not in the baseline" for name in result["ratios"] if name not in baseline["ratios"]
    ]
    if not comparable:
        other_regressions = [f"no timing was compared, since the baseline is from {baseline['machine']}"]
    for name, baseline_value in baseline["structure"].items():
        value = result["structure"].get(name)
        if value is None or (
            value > baseline_value if name == "layers" else value < baseline_value - _COVERAGE_TOLERANCE
        ):
            other_regressions.append(
                f"{name} went from {baseline_value:g} to {'nothing' if value is None else format(value, 'g')}"
            )
    return {
        "comparable": comparable,
        "baseline_machine": baseline["machine"],
        "tolerance": tolerance,
        "changes": changes,
        "slower": slower,
        "regressions": slower + other_regressions,
    }
