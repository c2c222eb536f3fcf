"""This module writes CSV files whose text cells a spreadsheet does not interpret as formulas or numbers."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from forgedeploy.utils.files import escape_filename


def escape_cell(value: Any) -> Any:
    """Return `value`, prefixed with `'` if it is a string that a spreadsheet would parse, such as `=1+1` or `0042`."""
    if not isinstance(value, str):
        return value
    needs_escape = value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r") or value.replace(".", "").isdigit()
    return "'" * needs_escape + escape_filename(value)


def unescape_cell(cell: str) -> str:
    """Return `cell` without the prefix that `escape_cell` added."""
    return cell[1:] if cell[:1] == "'" and escape_cell(cell[1:]) == cell else cell


def merge_user_columns(
    builtin_columns: Sequence[str], rows: Sequence[Mapping[str, Any]]
) -> tuple[list[str], list[dict[str, Any]]]:
    """Return the column names and flattened `rows`, with each row's user `columns` after `builtin_columns`.

    A user column whose name collides with a built-in column is prefixed with `input_`.
    """
    output_names = dict.fromkeys((key for row in rows for key in row.get("columns") or ()), "")
    for key in output_names:
        name = key
        while name in builtin_columns or (name != key and name in output_names):
            name = f"input_{name}"
        output_names[key] = name
    flat_rows = [
        {**row, **{output_names[key]: cell for key, cell in (row.get("columns") or {}).items()}} for row in rows
    ]
    return [*builtin_columns, *output_names.values()], flat_rows


def encode_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> bytes:
    """Return the `columns` of `rows` as UTF-8 CSV with a byte-order mark, which Excel requires."""
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(escape_cell, columns))
    writer.writerows([escape_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue().encode("utf-8-sig")
