"""Format evaluation results as tables, for both the terminal and the HTML report."""

from typing import Any, NamedTuple

_METRIC_LABELS = {
    "pixel_f1": "Pixel F1",
    "pixel_iou": "Pixel IoU",
    "pixel_precision": "Pixel precision",
    "pixel_recall": "Pixel recall",
    "pixel_accuracy": "Pixel accuracy",
    "pixel_auc": "Pixel AUC",
    "image_auc": "Image AUC",
    "false_alarm_rate": "False-alarm rate",
    "detection_rate": "Detection rate",
}
_MAIN_METRICS = "pixel_f1", "pixel_auc", "image_auc", "false_alarm_rate", "detection_rate"


class Table(NamedTuple):
    """This tuple holds a title and rows of formatted cells."""

    title: str
    rows: list[list[str]]
    """The first row is the header."""


def _format_estimate(estimate: dict[str, float] | None, spec: str = ".3f") -> list[str]:
    """Return the value and the interval of `estimate` as two cells, formatted with `spec`."""
    return (
        [f"{estimate['value']:{spec}}", f"{estimate['low']:{spec}} to {estimate['high']:{spec}}"]
        if estimate
        else ["–", ""]
    )


def _format_metric(summary: dict[str, Any], key: str) -> list[str]:
    if not isinstance(value := summary[key], float):
        return _format_estimate(value)
    low, high = summary["intervals"][key]
    return _format_estimate({"value": value, "low": low, "high": high})


def make_comparison_table(title: str, group_header: str, groups: dict[str, Any]) -> Table:
    """Return a table of the main metrics with one row per summary in `groups`, labeled under `group_header`."""

    def format_cell(summary: dict[str, Any], key: str) -> str:
        value, interval = _format_metric(summary, key)
        return f"{value} ({interval})" if interval else value

    rows = [
        [
            name or "(blank)",
            str(summary["forged"]),
            str(summary["authentic"]),
            *(format_cell(summary, key) for key in _MAIN_METRICS),
        ]
        for name, summary in groups.items()
    ]
    return Table(title, [[group_header, "Forged", "Authentic", *map(_METRIC_LABELS.__getitem__, _MAIN_METRICS)], *rows])


def make_paired_rows(
    first: dict[str, Any], second: dict[str, Any], changes: dict[str, Any], main_metrics_only: bool = False
) -> list[list[str]]:
    """Return one row per metric: its label, its values in `first` and `second`, and its entry in `changes`."""
    return [
        [
            _METRIC_LABELS[key],
            _format_metric(first, key)[0],
            _format_metric(second, key)[0],
            *_format_estimate(changes[key], "+.3f"),
        ]
        for key in (_MAIN_METRICS if main_metrics_only else _METRIC_LABELS)
    ]


def make_result_tables(result: dict[str, Any]) -> list[Table]:
    """Return the tables of the evaluation `result`: the metrics, then any comparison, breakdowns and robustness."""
    rows = [[label, *_format_metric(result, key)] for key, label in _METRIC_LABELS.items()]
    tables = [Table("Scores", [["Measure", "Value", "95% interval"], *rows])]
    if other_result := result.get("against"):
        rows = make_paired_rows(result, other_result, other_result["changes"])
        tables.append(Table("Against the other model", [["Measure", "This", "Other", "Change", "95% interval"], *rows]))
    tables += [make_comparison_table(f"By {column}", column, groups) for column, groups in result.get("by", {}).items()]
    if "robustness" in result:
        tables.append(make_comparison_table("Robustness", "Distortion", result["robustness"]))
    return tables
