"""Define the options that several commands have in common."""

from collections.abc import Callable
from typing import Any

import click

from forgedeploy.runtime.backends import BACKENDS


class _NonEmptyString(click.types.StringParamType):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":
            self.fail("the value is empty. If it comes from a shell variable, set that variable.", param, ctx)
        return super().convert(value, param, ctx)


POSITIVE = click.IntRange(1)
FRACTION = click.FloatRange(0, 1, min_open=True, max_open=True)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON on stdout.")
device = click.option("--device", type=click.IntRange(0), default=0, help="The GPU index.")
group_by = click.option(
    "--group-by", metavar="COLUMN", help="Keep images with the same value in this column in the same split."
)
backend = click.option(
    "--backend",
    metavar="NAME",
    help=f"One of {', '.join(BACKENDS)}. By default, the fastest that works.",
)


def reject_empty_strings(command: click.Command) -> None:
    """Make each string parameter of `command` and its subcommands reject "", except for the free text `--origin`.

    An unset shell variable would otherwise disable an option, or select the current directory.
    """
    for parameter in command.params:
        if parameter.type is click.STRING and parameter.name != "origin":
            parameter.type = _NonEmptyString()
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            reject_empty_strings(subcommand)


def make_data_option[F: Callable[..., Any]](required: bool) -> Callable[[F], F]:
    """Return a decorator that adds the repeatable `--data` option."""
    return click.option(
        "--data",
        multiple=True,
        required=required,
        metavar="DIR",
        help="A dataset directory or manifest. Repeat it to mix several.",
    )


def make_false_alarm_rate_option[F: Callable[..., Any]](default: str) -> Callable[[F], F]:
    """Return a decorator that adds `--false-alarm-rate`. `default` describes the default in the help text."""
    return click.option(
        "--false-alarm-rate",
        type=FRACTION,
        help=f"The target fraction of authentic images flagged.  [default: {default}]",
    )


def make_named_numbers_option[F: Callable[..., Any]](*names: str, help: str) -> Callable[[F], F]:
    """Return a decorator that adds a repeatable NAME=NUMBER option, declared by `names` and parsed to a dict."""

    def parse_pairs(_context: object, _option: object, arguments: tuple[str, ...]) -> dict[str, float]:
        try:
            return {name: float(value) for name, _, value in (text.partition("=") for text in arguments)}
        except ValueError:
            raise click.BadParameter(f"Expected NAME=NUMBER, got {' '.join(arguments)!r}.") from None

    return click.option(*names, multiple=True, metavar="NAME=VALUE", callback=parse_pairs, help=help)


def parse_integers(text: str) -> list[int]:
    """Return the comma-separated integers in `text`, or raise `click.BadParameter`."""
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of integers, such as 1,8,32.") from None
