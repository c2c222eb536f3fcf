"""Define the `forgedeploy import` command."""

import json
from contextlib import suppress
from typing import Any

import click

import forgedeploy
from forgedeploy.cli import options
from forgedeploy.cli.terminal import Json, print_lines, print_result


def _parse_key_value_pairs(_context: object, _option: object, arguments: tuple[str, ...]) -> dict[str, str]:
    if malformed := [text for text in arguments if "=" not in text]:
        raise click.BadParameter(f"{malformed[0]!r} has no equals sign. Use the form NAME=VALUE.")
    return {name: value for name, _, value in (text.partition("=") for text in arguments)}


def _parse_floats(_context: object, _option: object, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers, such as 0.5,0.5,0.5.") from None


def _parse_value(text: str) -> Any:
    """Return `text` parsed as JSON, or unchanged if it is not valid JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


@click.command("import")
@click.argument("source", metavar="FILE")
@click.option("--model", required=True, help="The network, such as dfst-unet or fltnet.")
@click.option("--out", required=True, metavar="CHECKPOINT", help="The file to write.")
@click.option("--key", help="The key of the state dict in FILE.  [default: the averaged weights, if present]")
@click.option(
    "--rename",
    multiple=True,
    metavar="OLD=NEW",
    callback=_parse_key_value_pairs,
    help="Replace a part of the parameter names.",
)
@click.option("--names", metavar="FILE.json", help="A JSON object of replacements, instead of --rename.")
@click.option(
    "--set",
    "architecture",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_parse_key_value_pairs,
    help="A setting that cannot be inferred from the weights, as in filter=srm.",
)
@click.option("--size", type=options.POSITIVE, help="The input size in pixels.  [default: the model's]")
@click.option(
    "--mean", metavar="N,N,N", callback=_parse_floats, help="From 0 to 1, or 0 to 255.  [default: ImageNet's]"
)
@click.option("--std", metavar="N,N,N", callback=_parse_floats, help="On the scale of --mean.  [default: ImageNet's]")
@click.option(
    "--channels", type=click.Choice(["rgb", "bgr"]), default="rgb", help="The channel order, also of --mean and --std."
)
@click.option("--check-input", metavar="FILE", help="An image, or the original network's input tensor as .npy.")
@click.option(
    "--check-output", metavar="FILE.npy", help="The original network's logits or probabilities for that input."
)
@click.option(
    "--trained-on",
    multiple=True,
    metavar="LIST|DIR",
    help="The original training images, to exclude from evaluation and calibration.",
)
@options.as_json
def import_weights(
    rename: dict[str, str], names: str | None, architecture: dict[str, str], as_json: bool, **settings: Any
) -> None:
    """Convert externally trained weights to a checkpoint.

    FILE is a .pth, .ckpt or .safetensors file. No code in it is executed.
    """
    if rename and names:
        raise click.UsageError("Specify either --rename or --names, not both.")
    overrides = {key: _parse_value(text) for key, text in architecture.items()}
    print_result(
        forgedeploy.import_weights(names=names or rename, architecture=overrides, **settings), as_json, _print_summary
    )


def _print_summary(result: Json) -> None:
    output_error, preprocessing = result["check_error"], result["preprocessing"]
    mean, std = (",".join(f"{value:.3g}" for value in preprocessing[key]) for key in ("mean", "std"))
    print_lines(
        f"Loaded {result['parameters']:,} parameters{result['key'] and ' from ' + result['key']}.",
        ", ".join(f"{key} {value}" for key, value in result["architecture"].items() if value not in ((), {})),
        f"The input is {preprocessing['channels'].upper()} from 0 to 1, with mean {mean} and std {std}.",
        "The output was not checked against a reference output."
        if output_error is None
        else f"The output matches the reference output to within {output_error:.1e}.",
        f"{result['trained_on']} images are recorded as training data. {result['verdict']}",
        f"Wrote {result['checkpoint']}.",
    )
