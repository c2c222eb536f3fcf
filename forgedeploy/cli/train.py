"""Define the `forgedeploy train` command."""

import os
from typing import Any

import click

import forgedeploy
from forgedeploy.cli import options
from forgedeploy.cli.terminal import Json, print_lines, print_result


@click.command()
@click.option("--model", required=True, help="The network, such as dfst-unet or fltnet.")
@options.make_data_option(required=True)
@click.option("--out", metavar="RUN", help="The run directory.  [default: runs/MODEL]")
@click.option(
    "--recipe", default="paper", metavar="NAME|FILE", help="A built-in recipe, such as small-data, or a TOML file."
)
@click.option("--epochs", type=options.POSITIVE, help="The number of epochs. Overrides the recipe.")
@click.option("--max-steps", type=options.POSITIVE, help="Shorten the schedule to this many steps.")
@click.option("--minutes", type=float, help="Shorten the schedule to fit this time.")
@click.option("--batch-size", type=options.POSITIVE, help="Images per step. Overrides the recipe.")
@click.option("--accumulate", type=options.POSITIVE, help="Accumulate gradients over this many micro-batches.")
@click.option("--seed", type=click.IntRange(0), help="Seeds the split, the initial weights and the sample order.")
@click.option("--pretrained", metavar="NAME|FILE|none", help="Initial Swin-T weights. Overrides the recipe.")
@click.option("--init", metavar="CHECKPOINT", help="Fine-tune this checkpoint.")
@options.group_by
@click.option("--resume", is_flag=True, help="Continue the run in --out.")
@options.make_false_alarm_rate_option("the recipe's, 0.05")
@click.option("--device", help="cpu or cuda:N.  [default: a GPU if there is one]")
@options.as_json
def train(model: str, out: str | None, as_json: bool, **settings: Any) -> None:
    """Train a network on images and masks."""
    checkpoint_path = forgedeploy.train(model, out=out or f"runs/{model}", **settings)
    if os.environ.get("RANK", "0") == "0":
        from forgedeploy.utils.checkpoint_file import read_header

        header = read_header(checkpoint_path)
        print_result(
            {"checkpoint": str(checkpoint_path), **header["training"], "card": header["card"]}, as_json, _print_summary
        )


def _print_summary(summary: Json) -> None:
    from forgedeploy.metadata import ModelMetadata

    validation_scores = ", ".join(
        f"{key} {summary['validation'][key]:.3f}" for key in ("pixel_f1", "pixel_auc") if key in summary["validation"]
    )
    print_lines(
        f"Wrote {summary['checkpoint']}: step {summary['step']} of {summary['steps']}, validation {validation_scores}.",
        str(ModelMetadata.from_json(summary["card"]).verdict),
    )
