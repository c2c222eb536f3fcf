"""Define the `forgedeploy compress` command."""

from typing import Any

import click

import forgedeploy
from forgedeploy.cli import options
from forgedeploy.cli.terminal import Json, print_lines, print_result, print_table
from forgedeploy.evaluation.tables import make_paired_rows


@click.command()
@click.argument("checkpoint")
@options.make_data_option(required=True)
@click.option("--out", required=True, metavar="RUN", help="The run directory.")
@click.option("--minutes", type=float, default=60, help="The total time budget.")
@click.option("--keep-time", type=float, default=0.45, help="The fraction of the latency to retain.")
@click.option("--keep-size", type=float, default=0.33, help="The fraction of the parameters to retain.")
@options.group_by
@click.option("--seed", type=click.IntRange(0), default=0, help="Seeds the split and the sample order.")
@click.option("--resume", is_flag=True, help="Continue the run in --out.")
@click.option("--device", help="cpu or cuda:N.  [default: a GPU if there is one]")
@options.as_json
def compress(as_json: bool, **settings: Any) -> None:
    """Prune and distill a trained network into a smaller, faster one.

    --data is a dataset, or a directory of authentic photos.
    """
    print_result(forgedeploy.compress(**settings), as_json, _print_comparison)


def _print_comparison(result: Json) -> None:
    before, after = result["before"], result["after"]
    costs = ("Parameters, millions", "parameters", 1e6), ("File, MB", "bytes", 1e6), ("Latency, ms", "latency_ms", 1)
    rows = [
        [label, f"{before[key] / divisor:.1f}", f"{after[key] / divisor:.1f}", f"{after[key] / before[key]:.2f}×", ""]
        for label, key, divisor in costs
    ]
    print_table(
        [
            ["Measure", "Before", "After", "Change", "95% interval"],
            *rows,
            *make_paired_rows(before, after, result["changes"], main_metrics_only=True),
        ]
    )
    verdict_comparison = (
        "Verdicts were not compared, because a model gives none."
        if result["flipped"] is None
        else f"{len(result['flipped'])} verdicts differ."
    )
    print_lines(
        f"On {after['forged']} {'synthetic ' * bool(result['synthetic'])}forgeries and {after['authentic']} authentic "
        f"images that neither model was trained on, in {result['backend']}. {verdict_comparison}",
        result["verdict"],
        f"Wrote {result['checkpoint']}.",
    )
