"""Define the `forgedeploy locate` command."""

from typing import Any

import click

import forgedeploy
from forgedeploy.cli import options
from forgedeploy.cli.terminal import Json, exit_if, print_lines, print_result


@click.command()
@click.argument("model")
@click.argument("paths", nargs=-1, required=True)
@click.option("--out", default="results", metavar="DIR", help="The directory for the report and the output images.")
@click.option(
    "--write",
    default="mask,heatmap,overlay",
    metavar="KINDS",
    help="The output images to write for each photo, or none.",
)
@click.option("--csv", is_flag=True, help="Also write results.csv.")
@click.option(
    "--threshold", type=click.FloatRange(0, 1), help="Flag scores above this, instead of the model's threshold."
)
@click.option("--fail-on-forged", is_flag=True, help="Exit with 1 if any photo is flagged.")
@click.option("--ray", metavar="ADDRESS", help="Run on a Ray cluster; `local` starts one here.")
@options.backend
@options.device
@options.as_json
def locate(write: str, fail_on_forged: bool, as_json: bool, **settings: Any) -> None:
    """Localize the forged regions of photos. MODEL is a bundle, a checkpoint, a run directory or `starter`.

    PATHS are photos, directories, .csv or .txt lists of photos, or - for a list on stdin.
    Run the same command again to resume after an interruption.
    """
    counts = forgedeploy.locate(
        outputs=[] if write == "none" else write.split(","), needs_verdict=fail_on_forged, **settings
    )
    print_result(counts, as_json, print_counts)
    exit_if(counts["errors"] or (fail_on_forged and counts["flagged"]))


def print_counts(counts: Json) -> None:
    """Print the summary `counts` that `forgedeploy.locate` returns, omitting the counts that are zero."""
    parts = [
        f"{counts[key]} {label}"
        for key, label in (
            ("flagged", "flagged"),
            ("errors", "unreadable"),
            ("reused", "reused from a previous run"),
            ("passed_over", "other files not examined"),
        )
        if counts[key]
    ]
    print_lines(
        ", ".join([f"{counts['photos']} photo{'s' * (counts['photos'] != 1)}", *parts]) + ".",
        counts["verdict"],
        f"Open {counts['report']}",
    )
