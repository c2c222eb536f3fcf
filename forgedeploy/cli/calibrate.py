"""Define the `forgedeploy calibrate` command."""

from typing import Any

import click

import forgedeploy
from forgedeploy.cli import options
from forgedeploy.cli.terminal import Json, exit_if, print_lines, print_result


@click.command()
@click.argument("model")
@options.make_data_option(required=True)
@click.option("--out", required=True, metavar="MODEL2", help="A directory for a bundle, or a file for a checkpoint.")
@options.make_false_alarm_rate_option("the model's")
@click.option("--origin", metavar="WORDS", help='Describes the images in reports, as in "claims of 2026".')
@options.backend
@options.device
@options.as_json
def calibrate(as_json: bool, **settings: Any) -> None:
    """Fit the decision threshold on your own authentic photos.

    --data is a directory of authentic photos, or a dataset. The model is neither retrained nor rebuilt.
    """
    result = forgedeploy.calibrate(**settings)
    print_result(result, as_json, _print_summary)
    exit_if(result["skipped"])


def _print_summary(summary: Json) -> None:
    print_lines(
        summary["verdict"],
        f"Fitted on {summary['photos']} photos and measured on {summary['held_out']}. "
        f"Excluded: {summary['seen_in_training']} used in training, "
        f"{summary['unused']} duplicates or forgeries outside the test split, "
        f"{summary['skipped']} skipped and {summary['ignored']} other files.",
        f"Wrote {summary['out']}.",
    )
