"""Print escaped text, tables and JSON to the terminal."""

import json
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import click

Json = dict[str, Any]

_MAX_LISTED_LINES = 10


def escape_terminal_text(text: str) -> str:
    """Return `text` with control characters and surrogates escaped, except for newlines.

    A filename could otherwise inject terminal escape sequences or fail to encode.
    """
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def print_lines(*lines: str) -> None:
    """Print each of `lines` to stdout, with control characters escaped."""
    for line in lines:
        click.echo(escape_terminal_text(line))


def print_result(result: Json, as_json: bool, printer: Callable[[Json], None]) -> None:
    """Print `result` as JSON if `as_json` is set, and otherwise pass it to `printer`."""
    if as_json:
        click.echo(json.dumps(result, indent=2))
    else:
        printer(result)


def exit_if(failed: object) -> None:
    """Exit with status 1 if `failed` is truthy."""
    if failed:
        sys.exit(1)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print `rows` as a table, with the first row as its header."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*rows[0], box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows[1:]:
        table.add_row(*map(escape_terminal_text, row))
    Console(markup=False, highlight=False, emoji=False, width=200).print(table)


def format_number(value: float | None, spec: str, unit: str = "") -> str:
    """Return `value` formatted with `spec` and followed by `unit`, or a dash if `value` is None."""
    return "–" if value is None else format(value, spec) + unit


def print_truncated(lines: Sequence[str]) -> None:
    """Print the first `_MAX_LISTED_LINES` of `lines`, indented, and the number of lines omitted."""
    print_lines(*(f"  {line}" for line in lines[:_MAX_LISTED_LINES]))
    if len(lines) > _MAX_LISTED_LINES:
        print_lines(f"  and {len(lines) - _MAX_LISTED_LINES} more; --json lists all.")


def format_versions(machine: Json) -> str:
    """Return the package versions in `machine`, a result of `hardware.describe_machine`, on one line."""
    return ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
