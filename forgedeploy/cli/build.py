"""Define the `forgedeploy build` command."""

from typing import Any

import click

import forgedeploy
from forgedeploy.cli import options
from forgedeploy.cli.parity_report import print_parity_report
from forgedeploy.cli.terminal import print_result
from forgedeploy.runtime.precisions import PRECISIONS


@click.command()
@click.argument("checkpoint", required=False)
@click.option("--precision", type=click.Choice(list(PRECISIONS)), default="fp16", help="INT8 needs --data.")
@options.make_data_option(required=False)
@click.option("--out", default="bundle", metavar="BUNDLE", help="The bundle directory.")
@click.option(
    "--batch",
    multiple=True,
    metavar="MIN,OPT,MAX",
    help="A TensorRT profile. Repeat it for several.  [default: 1,1,1 and 2,16,32]",
)
@click.option(
    "--plugins",
    type=click.Choice(["auto", "on", "off"]),
    default="auto",
    help="auto keeps a plugin engine if it is faster.",
)
@click.option("--exact", is_flag=True, help="Apply no approximations, such as fewer keys in attention.")
@options.make_false_alarm_rate_option("the checkpoint's")
@click.option(
    "--gate-photos",
    type=options.POSITIVE,
    help="The number of images in the parity check.  [default: 24, or 64 for INT8]",
)
@options.make_named_numbers_option("--limit", "limits", help="Override a parity tolerance, as in flipped_pixels=0.01.")
@options.device
@options.as_json
def build(data: tuple[str, ...], batch: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Export, build engines, verify against PyTorch, and measure latency.

    CHECKPOINT is a file or a run directory. The default is the newest under runs/, or else the starter.
    """
    from forgedeploy.commands.build import ParityError

    if batch:
        settings["profiles"] = [options.parse_integers(text) for text in batch]
    try:
        report = forgedeploy.build(data=data or None, **settings)
    except ParityError as error:
        print_result(error.report.to_json(), as_json, print_parity_report)
        raise
    print_result(report.to_json() | {"bundle": settings["out"]}, as_json, print_parity_report)
