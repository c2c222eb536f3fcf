"""Parsing of CSV tables of images: the delimiter, the header row and the data rows."""

import csv
import io
import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from forgedeploy.data.formats.columns import get_canonical_column
from forgedeploy.data.formats.paths import has_undecodable_bytes
from forgedeploy.errors import DataError
from forgedeploy.images.discovery import has_image_suffix

_DELIMITERS = ",;\t|"
_MAX_PREAMBLE_LINES = 100


class TableHeader(NamedTuple):
    """The header row of a table, and its position."""

    names: list[str]
    delimiter: str
    start_index: int
    """The index of the header's first line."""
    end_index: int
    """The index of the first line after the header."""

    @property
    def image_index(self) -> int:
        return [get_canonical_column(name) for name in self.names].index("image")


def split_lines(text: str) -> list[str]:
    """Return the lines of `text` with their terminators. Only CR and LF end a line, unlike in `str.splitlines`."""
    return io.StringIO(text, newline="").readlines()


def has_image_cell(line: str) -> bool:
    """Return whether a cell of `line`, with any delimiter, has the suffix of an image file."""
    return any(has_image_suffix(cell.strip().strip('"')) for cell in re.split(f"[{_DELIMITERS}\0]", line))


def find_header(lines: Sequence[str], required_columns: Collection[str] = ()) -> TableHeader | None:
    """Return the first row in `lines` that names the image column and one of `required_columns`, if any, or None."""
    headers = []
    for delimiter in _DELIMITERS:
        reader, start_index = csv.reader(lines[:_MAX_PREAMBLE_LINES], delimiter=delimiter, skipinitialspace=True), 0
        try:
            for cells in reader:
                if _is_header(names := [cell.strip() for cell in cells], required_columns):
                    headers.append(TableHeader(names, delimiter, start_index, reader.line_num))
                    break
                start_index = reader.line_num
        except csv.Error:  # A cell exceeds the size limit, so this is no table with this delimiter.
            continue
    return min(headers, key=lambda header: header.start_index, default=None)


def _is_header(names: Sequence[str], required_columns: Collection[str]) -> bool:
    columns = [get_canonical_column(name) for name in names]
    if "image" not in columns or any(has_image_suffix(name) or "\0" in name for name in names):
        return False
    if required_columns:
        return not set(required_columns).isdisjoint(columns)
    # A single cell with a delimiter is not fully split, and one with a digit or a separator is a path.
    return not re.search(r"[.]" if len(names) > 1 else rf"[{_DELIMITERS}./\\\d]", names[columns.index("image")])


def parse_rows(
    lines: Sequence[str], header: TableHeader, source: object, base_directory: Path
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number and the cells by column name of each row of `lines` below `header`.

    Raise `DataError`, which names `source` and the line, for anything that would drop a row or a cell. The
    rows' paths are relative to `base_directory`.
    """
    for line_number, line in enumerate(lines[: header.start_index], 1):
        if has_image_cell(line):
            raise DataError(f"{source}, line {line_number} lists an image above the header row. Move the header up.")
    columns = [get_canonical_column(name) or name.lower() for name in header.names]
    if duplicates := [column for column in columns if column and columns.count(column) > 1]:
        raise DataError(f"{source} has two columns that mean {duplicates[0]!r}. Remove or rename one.")
    for line_number, cells in _parse_records(lines, header, source, base_directory):
        for column, cell in itertools.zip_longest(columns, cells, fillvalue=None):
            if cell and column is None:
                raise DataError(
                    f"{source}, line {line_number} has {len(cells)} cells, but the header has {len(columns)}. "
                    f"Enclose each cell that contains {header.delimiter!r} in double quotes."
                )
            if cell and column not in ("image", "mask") and has_undecodable_bytes(cell):
                raise DataError(
                    f"{source}, line {line_number} is not UTF-8 text. "
                    "Save it as UTF-8, which spreadsheets call 'CSV UTF-8'."
                )
        if any(cells) and cells != header.names:
            padded_cells = itertools.chain(cells, itertools.repeat(""))
            yield line_number, {name: cell for name, cell in zip(header.names, padded_cells, strict=False) if name}


def _parse_records(
    lines: Sequence[str], header: TableHeader, source: object, base_directory: Path
) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the stripped cells of each CSV record in `lines`, starting with `header`."""
    # The appended line makes a record with an unclosed quote span several lines, even if it is the last one.
    reader = csv.reader([*lines[header.start_index :], "\n"], delimiter=header.delimiter, skipinitialspace=True)
    start_index = header.start_index
    try:
        for cells in reader:
            if (end_index := header.start_index + reader.line_num) > start_index + 1:
                _check_multiline_record(lines[start_index:end_index], header, base_directory)
            yield start_index + 1, [cell.strip() for cell in cells]
            start_index = end_index
    except csv.Error as error:
        raise DataError(
            f"{source}, line {start_index + 1} has an unclosed quote, or a multi-line cell that looks like one "
            f"({error}). Close or remove the quote, or replace the cell's line breaks with spaces. "
            'Inside a quoted cell, write a quote as "".'
        ) from None


def _check_multiline_record(lines: Sequence[str], header: TableHeader, base_directory: Path) -> None:
    """Raise `csv.Error` unless the record in `lines` has well-formed quotes and contains no other row."""
    for cells in csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True):
        # A second stray quote closes the first. That is valid CSV, with whole rows inside one cell.
        for column_index, cell in enumerate(cells):
            if "\n" not in cell or header.delimiter not in cell:
                continue
            for line in split_lines(header.delimiter * column_index + cell):
                fields = line.split(header.delimiter)[header.image_index :]
                name = fields[0].strip() if fields else ""
                if name.strip(".") and (has_image_suffix(name) or os.path.lexists(base_directory / name)):
                    raise csv.Error(f"its cell contains the row of {name!r}")
