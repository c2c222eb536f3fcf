"""This module shortens file paths for reports, which are shared and must not reveal the user's directory tree."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path, PureWindowsPath

from forgedeploy.utils.files import StrPath, escape_filename


def shorten_absolute_path(name: str) -> str:
    """Return the last two components of `name` if it is an absolute POSIX or Windows path, and otherwise `name`."""
    path = PureWindowsPath(name)
    return "/".join(path.parts[1:][-2:]) if path.root else name


def make_display_paths(
    paths: Sequence[StrPath], input_paths: Iterable[StrPath], listed_names: Sequence[str] | None = None
) -> list[str]:
    """Return a short relative POSIX path for each of `paths`. Two are equal only if they denote the same path.

    A path in or equal to one of `input_paths` starts with that input's label: the input as typed if it is relative, and
    otherwise its last component. Leading directories that all labels share are removed. " (2)" is appended to a
    duplicate, so no directory above an input is ever shown.

    Args:
        paths: The files, absolute or relative to the working directory.
        input_paths: The files, directories and manifests that the user passed to the command, as typed.
        listed_names: The name of each of `paths`, used if it is in none of `input_paths`, as when a manifest listed it.
            The default is its path below the manifest's directory, or else its last two components.
    """
    inputs = [Path(path) for path in input_paths]
    absolute_paths = [os.path.abspath(path) for path in paths]
    inputs_by_path = {form: path for path in reversed(inputs) for form in _list_absolute_forms(path)}
    matches = {path: _find_outermost_input(path, inputs_by_path) for path in absolute_paths}
    matched_inputs = {match[0] for match in matches.values() if match}
    labels = _make_labels([path for path in dict.fromkeys(inputs) if path in matched_inputs])
    manifest_directories = {
        form: path
        for path in (inputs if listed_names is None else ())
        if path not in labels and path.is_file()
        for form in _list_absolute_forms(path.parent)
    }
    names: dict[str, str] = {}
    for index, path in enumerate(absolute_paths):
        if match := matches[path]:
            name = "/".join((*labels[match[0]], *match[1])) or os.path.basename(path)
        elif listed_names is not None:
            name = listed_names[index]
        else:
            match = _find_outermost_input(path, manifest_directories)
            name = shorten_absolute_path("/".join(match[1]) if match else path)  # A row may hold a Windows path.
        names.setdefault(path, escape_filename(name))
    unique_names = dict(zip(names, _number_duplicates(list(names.values())), strict=True))
    return [unique_names[path] for path in absolute_paths]


def _list_absolute_forms(path: Path) -> set[str]:
    """Return the absolute forms of `path`: unresolved, with its parent resolved, and fully resolved."""
    parent, name = os.path.split(absolute_path := os.path.abspath(path))
    return {absolute_path, os.path.join(os.path.realpath(parent), name), os.path.realpath(path)}


def _find_outermost_input(path: str, inputs_by_path: Mapping[str, Path]) -> tuple[Path, list[str]] | None:
    """Return the outermost input that is or contains the absolute `path`, and the components below it, or None."""
    match, components = None, list[str]()
    while True:
        if path in inputs_by_path:
            match = inputs_by_path[path], components[::-1]
        path, name = os.path.split(path)
        if not name:
            return match
        components.append(name)


def _make_labels(inputs: Sequence[Path]) -> dict[Path, list[str]]:
    """Return the components of a distinct label for each of `inputs`. A single directory has an empty label."""
    labels = [
        (Path(os.path.abspath(path)).name,) if path.anchor or ".." in path.parts else path.parts for path in inputs
    ]
    removable_parts = labels if len(labels) == 1 else [label[:-1] for label in labels]
    shared_count = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*removable_parts, strict=False))))
    names = _number_duplicates(["/".join(label[shared_count:]) for label in labels])
    return {path: [name] if name else [] for path, name in zip(inputs, names, strict=True)}


def _number_duplicates(names: Sequence[str]) -> list[str]:
    """Return `names` with " (2)", " (3)" and so on appended to repeats, skipping any result that `names` contains."""
    original_names, counts, unique_names = set(names), Counter[str](), []
    for name in names:
        counts[name] += 1
        while counts[name] > 1 and f"{name} ({counts[name]})" in original_names:
            counts[name] += 1
        unique_names.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
    return unique_names
