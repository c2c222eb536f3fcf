"""Unlabelled image lists: one path per line, or a table with an image column."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from forgedeploy.data.formats.paths import PathResolver, get_name_error
from forgedeploy.data.formats.tables import TableHeader, find_header, has_image_cell, parse_rows, split_lines
from forgedeploy.utils.files import escape_filename

_TABLE_SUFFIXES = ".csv", ".tsv"
SUFFIXES = *_TABLE_SUFFIXES, ".txt", ".lst"


class FileListEntry(NamedTuple):
    """An image path from a file list, with the other columns of its row."""

    path: Path
    name: str
    """The path as it appears in the list, without enclosing quotes."""
    columns: dict[str, str]
    error: str | None = None
    """Why the row denotes no file, if it does not. `path` and `name` are then placeholders that name the line."""


def read_file_list(text: str, source: object, base_directory: Path) -> list[FileListEntry]:
    """Parse the file list `text`, resolving paths against `base_directory`. `source` names it in error messages.

    Paths may also be NUL-terminated, as in the output of `find -print0`. Every row gives one entry.
    """
    resolver, entries = PathResolver(), []
    list_name = escape_filename(source.name if isinstance(source, Path) else source)
    for line_number, name, columns in _parse_list(text, source, base_directory):
        path = resolver.resolve_name(base_directory, name)
        if error := get_name_error(name, path):
            location = f"{list_name}, line {line_number}"
            entries.append(FileListEntry(base_directory / location, location, columns, f"{location} {error}"))
        else:
            entries.append(FileListEntry(path, name, columns))
    return entries


def _parse_list(text: str, source: object, base_directory: Path) -> Iterator[tuple[int, str, dict[str, str]]]:
    """Yield the line number, the path and the other columns of each row in `text`."""
    lines = split_lines(text)
    if (header := find_header(lines)) and _is_path_list(lines, header, source, base_directory):
        header = None
    if header and len(header.names) > 1:
        image_column = header.names[header.image_index]
        for line_number, cells in parse_rows(lines, header, source, base_directory):
            yield line_number, cells.pop(image_column), cells
    elif not header and _is_nul_separated(content := text.rstrip("\r\n")):
        yield from ((number, name, {}) for number, name in enumerate(content.split("\0"), 1) if name)
    else:  # A table with one column has no delimiter, so a comma in a row belongs to the path.
        start_index = header.end_index if header else 0
        for line_number, line in enumerate(lines[start_index:], start_index + 1):
            if name := _parse_path_line(line, base_directory):
                has_empty_cells = header and not os.path.lexists(base_directory / name)
                yield line_number, name.rstrip(",;") if has_empty_cells else name, {}


def _is_nul_separated(content: str) -> bool:
    """Return whether NULs separate the paths in `content`, as opposed to occurring in a list of lines."""
    return "\0" in content and ("\n" not in content or (content.endswith("\0") and "\n\0" not in content))


def _parse_path_line(line: str, base_directory: Path) -> str:
    """Return the path in `line`, without the whitespace and double quotes around it, unless a file has that name."""
    literal_name, name = line.rstrip("\r\n"), line.strip()
    if len(name) > 1 and name[0] == name[-1] == '"':
        name = name[1:-1].replace('""', '"')
    return literal_name if name and name != literal_name and os.path.lexists(base_directory / literal_name) else name


def _is_path_list(lines: Sequence[str], header: TableHeader, source: object, base_directory: Path) -> bool:
    """Return whether `header` is a path in a plain list, such as the directory `photos` in the output of `ls`."""

    def is_existing_path(line: str) -> bool:
        return bool(name := _parse_path_line(line, base_directory)) and os.path.lexists(base_directory / name)

    is_table_file = str(source).lower().endswith(_TABLE_SUFFIXES)
    preamble = [line for line in lines[: header.start_index] if line.strip()]
    if is_table_file and len(header.names) > 1:
        return False
    if any(has_image_cell(line) or is_existing_path(line) or "\0" in line for line in preamble):
        return True
    if is_table_file:  # A CSV file may name its only column after the directory that contains the images.
        prefixes = tuple(header.names[0] + separator for separator in "/\\")
        return is_existing_path(lines[header.start_index]) and not any(
            prefix in line for line in lines[header.end_index :] for prefix in prefixes
        )
    has_several_columns = len(header.names) > 1 and any(header.delimiter in line for line in lines[header.end_index :])
    return is_existing_path(lines[header.start_index]) or bool(preamble and not has_several_columns)
