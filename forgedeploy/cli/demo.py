"""Define the `forgedeploy demo` command."""

import click

import forgedeploy
from forgedeploy.cli import options
from forgedeploy.cli.locate import print_counts
from forgedeploy.cli.parity_report import print_parity_report
from forgedeploy.cli.terminal import Json, print_lines, print_result


@click.command()
@click.option("--out", default="forgedeploy-demo", metavar="DIR", help="If it exists, a numeric suffix is added.")
@options.as_json
def demo(out: str, as_json: bool) -> None:
    """Build the starter model and run it on a few real photos."""
    print_result(forgedeploy.demo(out), as_json, _print_summary)


def _print_summary(result: Json) -> None:
    print_parity_report(result["build"])
    print_lines("")
    print_counts(result["locate"])
    print_lines(
        f"For your own photos: forgedeploy locate {result['folder']}/bundle DIRECTORY",
    )
