"""Define the `forgedeploy bench` command."""

from collections import Counter
from typing import Any

import click

import forgedeploy
from forgedeploy.cli import options
from forgedeploy.cli.terminal import (
    Json,
    exit_if,
    format_number,
    format_versions,
    print_lines,
    print_result,
    print_table,
)

_MAX_PROFILE_ROWS = 20


@click.command()
@click.argument("model")
@click.option("--baseline", metavar="FILE", help="Exit with 1 on a regression from this previous --out file.")
@click.option("--against", metavar="OTHER", help="Also time another model, interleaved with this one.")
@click.option(
    "--min-speed-up", type=click.FloatRange(0), help="Exit with 1 if MODEL is not this many times as fast as OTHER."
)
@click.option("--profile", is_flag=True, help="Also report the latency of each layer.")
@click.option("--tolerance", type=click.FloatRange(0), default=0.15, help="The relative slowdown to accept as noise.")
@click.option("--batch-sizes", default="1,8", metavar="N,N", help="The batch sizes to time.")
@click.option("--seconds", type=click.FloatRange(0, min_open=True), default=20, help="The approximate duration.")
@click.option("--out", metavar="FILE.json", help="Write the results, for use as a baseline.")
@click.option("--plot", metavar="FILE.png", help="Plot the results as PNG, SVG or PDF.")
@options.backend
@options.device
@options.as_json
def bench(batch_sizes: str, as_json: bool, **settings: Any) -> None:
    """Measure latency, throughput and memory."""
    result = forgedeploy.bench(batches=options.parse_integers(batch_sizes), **settings)
    print_result(result, as_json, _print_benchmark)
    exit_if(result.get("comparison", {}).get("regressions") or result.get("against", {}).get("misses"))


def _print_benchmark(result: Json) -> None:
    def format_row(name: str, latency: Json, images_per_second: float) -> list[str]:
        return [
            name,
            *(f"{latency[f'p{percentile}_ms']:.2f}" for percentile in (50, 95, 99)),
            f"{images_per_second:.1f}",
            str(latency["calls"]),
        ]

    rows = [
        ["Workload", "p50 ms", "p95 ms", "p99 ms", "Images/s", "Calls"],
        format_row("locate, from a JPEG", result["locate"], 1000 / result["locate"]["p50_ms"]),
    ]
    print_table(
        rows
        + [
            format_row(f"engine, batch {latency['batch']}", latency, latency["images_per_second"])
            for latency in result["batches"]
        ]
    )
    print_lines(
        "Single image: " + ", ".join(f"{stage} {ms:.2f} ms" for stage, ms in result["stages_ms"].items()) + ".",
        f"Loaded in {result['load_seconds']:.2f} s. "
        f"Peak host memory {format_number(result['peak_memory_mb'], '.0f', ' MB')}.",
        f"{result['model']} on {result['backend']} ({result['precision']}), {result['machine']}.",
        format_versions(result["hardware"]),
    )
    if model_comparison := result.get("against"):
        rows = [
            [
                name,
                f"{workload['ms']:.2f}",
                f"{workload['other_ms']:.2f}",
                f"{workload['speed_up']:.2f}×",
                f"{workload['low']:.2f} to {workload['high']:.2f}",
            ]
            for name, workload in model_comparison["work"].items()
        ]
        print_table([["Workload", "This, ms", "Other, ms", "Speed-up", "96% interval"], *rows])
        print_lines(
            f"The other model is {model_comparison['model']} on {model_comparison['backend']} "
            f"({model_comparison['precision']})."
        )
        print_lines(*(f"MISSED: {name} is below --min-speed-up" for name in model_comparison["misses"]))
    if layers := result.get("profile"):
        rows = [
            [layer["layer"], layer["kind"], f"{layer['ms']:.3f}", f"{layer['share']:.1%}"]
            for layer in layers[:_MAX_PROFILE_ROWS]
        ]
        print_table([["Layer", "Type", "ms", "Fraction"], *rows])
        fraction_by_type: Counter[str] = Counter()
        for layer in layers:
            fraction_by_type[layer["kind"]] += layer["share"]
        print_lines(
            f"All {len(layers)} layers by type: "
            + ", ".join(f"{layer_type} {fraction:.0%}" for layer_type, fraction in fraction_by_type.most_common(8))
        )
    if baseline_comparison := result.get("comparison"):
        print_lines(
            *(f"{name}: {change:+.1%} against the baseline" for name, change in baseline_comparison["changes"].items())
        )
        print_lines(
            *(f"REGRESSION: {regression}" for regression in baseline_comparison["regressions"])
            if baseline_comparison["regressions"]
            else ["No regression."]
        )
        if not baseline_comparison["comparable"]:
            print_lines("Write a baseline on this machine type with --out, or compare two models with --against.")
