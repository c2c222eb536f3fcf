"""Define the `forgedeploy inspect` command."""

import click

import forgedeploy
from forgedeploy.cli import options
from forgedeploy.cli.terminal import Json, print_lines, print_result, print_table

_JSON_ONLY_PREFIXES = "calibration.", "training.recipe.", "training.validation.", "versions."


@click.command()
@click.argument("model")
@click.argument("other", required=False)
@options.as_json
def inspect(model: str, other: str | None, as_json: bool) -> None:
    """Describe a checkpoint or bundle, or the differences between two."""
    print_result(
        forgedeploy.inspect(model, other), as_json, _print_description if other is None else _print_differences
    )


def _format_value(value: object) -> str:
    return "–" if value in (None, []) else f"{value:.6g}" if isinstance(value, float) else str(value)


def _print_description(description: Json) -> None:
    from forgedeploy.commands.inspect import flatten_fields

    fields = [
        (key, value)
        for key, value in flatten_fields(description)
        if key != "verdict" and not key.startswith(_JSON_ONLY_PREFIXES)
    ]
    print_table([["Field", "Value"], *([key, _format_value(value)] for key, value in fields)])
    print_lines(description["verdict"])


def _print_differences(comparison: Json) -> None:
    if comparison["differences"]:
        print_table(
            [
                ["Field", "First", "Second"],
                *([key, *map(_format_value, pair)] for key, pair in comparison["differences"].items()),
            ]
        )
    print_lines(comparison["relation"])
