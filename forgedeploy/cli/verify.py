"""Define the `forgedeploy verify` command."""

from typing import Any

import click

import forgedeploy
from forgedeploy.cli import options
from forgedeploy.cli.parity_report import print_parity_report
from forgedeploy.cli.terminal import exit_if, print_result


@click.command()
@click.argument("bundle")
@click.option("--checkpoint", metavar="FILE", help="The reference. Without it and --data, only the golden samples run.")
@options.make_data_option(required=False)
@options.device
@options.as_json
def verify(data: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Run the parity check again, on this machine."""
    report = forgedeploy.verify(data=data or None, **settings)
    print_result(report.to_json(), as_json, print_parity_report)
    exit_if(not report.passed)
