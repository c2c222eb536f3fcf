"""Define the `forgedeploy synth` command."""

from typing import Any

import click

import forgedeploy
from forgedeploy.cli import options
from forgedeploy.cli.terminal import exit_if, print_lines, print_result


@click.command()
@click.argument("photos")
@click.option("--out", required=True, metavar="DIR", help="A new or empty directory.")
@click.option("--count", type=options.POSITIVE, help="The number of forgeries.  [default: two per photo]")
@click.option("--seed", type=click.IntRange(0), default=0, help="The same seed gives the same forgeries.")
@click.option("--recompress/--no-recompress", default=True, help="Save as JPEG of varied size and quality, or as PNG.")
@click.option(
    "--objects",
    metavar="MODEL",
    help="Segment objects with this Segment Anything 2 model, such as facebook/sam2.1-hiera-tiny.",
)
@options.as_json
def synth(as_json: bool, **settings: Any) -> None:
    """Synthesize forgeries with exact masks from a directory of authentic photos."""
    result = forgedeploy.synthesize(**settings)
    print_result(
        result,
        as_json,
        lambda summary: print_lines(
            f"Wrote {summary['forged']} forgeries and {summary['authentic']} authentic photos to {summary['out']}."
        ),
    )
    exit_if(result["skipped"])
