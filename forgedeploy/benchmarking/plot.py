"""Plot the result of a benchmark."""

import io
from typing import Any

from matplotlib.figure import Figure


def plot_benchmark(result: dict[str, Any], file_format: str, producer_tag: str) -> bytes:
    """Return a plot of `result` encoded as `file_format` (png, svg or pdf), with `producer_tag` in its metadata."""
    figure = Figure((12, 3.6), layout="constrained")
    figure.suptitle(f"{result['model']} on {result['backend']} ({result['precision']}), {result['machine']}")
    latency_axes, throughput_axes, stage_axes = figure.subplots(1, 3)
    batch_sizes = [str(row["batch"]) for row in result["batches"]]
    for percentile in ("p50", "p95", "p99"):
        latency_axes.plot(batch_sizes, [row[f"{percentile}_ms"] for row in result["batches"]], "o-", label=percentile)
    latency_axes.set(title="Latency", xlabel="Batch size", ylabel="ms", ylim=0)
    latency_axes.legend()
    throughput_axes.bar(batch_sizes, [row["images_per_second"] for row in result["batches"]])
    throughput_axes.set(title="Throughput", xlabel="Batch size", ylabel="Images per second")
    stage_axes.bar_label(stage_axes.bar(list(result["stages_ms"]), list(result["stages_ms"].values())), fmt="%.1f")
    stage_axes.set(title="Single image, by stage", ylabel="ms")
    figure.savefig(
        buffer := io.BytesIO(),
        format=file_format,
        metadata={"Software" if file_format == "png" else "Creator": producer_tag},
    )
    return buffer.getvalue()
