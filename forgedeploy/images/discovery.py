"""This module finds the image files in a directory."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from forgedeploy.images.header import is_image

SUFFIXES = frozenset(".jpg .jpeg .jpe .jfif .mpo .png .tif .tiff .webp .bmp .gif .avif .heic .heif .hif".split())  # noqa: SIM905
OUTPUT_MARKER = ".forgedeploy-output"
"""A directory that contains a file of this name was written by `locate` and is never read as input."""

_SYSTEM_DIRECTORIES = (
    "@eadir",
    "@__thumb",
    "@recycle",
    "#recycle",
    "#snapshot",
    "__macosx",
    "$recycle.bin",
    "lost+found",
)


class DirectoryEntry(NamedTuple):
    """An entry is a file, or a directory that `walk_directory` did not enter."""

    path: Path
    skip_reason: str | None = None
    """Why the entry is skipped, if it is."""
    error: OSError | None = None
    """The error from listing the directory, if that failed."""


def is_hidden(name: str) -> bool:
    """Return whether `name` is a hidden or system entry, such as macOS's `._name.jpg` or a NAS thumbnail directory."""
    return name.startswith(".") or name.lower() in (*_SYSTEM_DIRECTORIES, "system volume information")


def has_image_suffix(name: str) -> bool:
    """Return whether the extension of `name`, in any case, is in `SUFFIXES`."""
    return os.path.splitext(name)[1].lower() in SUFFIXES


def is_image_file(path: Path) -> bool:
    """Return whether `path` is a non-hidden image, by its suffix (so that corrupt files count) or by its header."""
    return not is_hidden(path.name) and (has_image_suffix(path.name) or is_image(path))


def list_images(directory: Path) -> list[Path]:
    """Return the image files directly in `directory`, sorted by name."""
    return [path for path in sorted(directory.iterdir()) if not path.is_dir() and is_image_file(path)]


def find_images_recursive(directory: Path) -> Iterator[Path]:
    """Yield the images under `directory`, and any unlistable subdirectory, so that reading it reports why."""
    return (
        entry.path
        for entry in walk_directory(directory)
        if entry.error or (not entry.skip_reason and is_image_file(entry.path))
    )


def walk_directory(directory: Path) -> Iterator[DirectoryEntry]:
    """Yield every file under `directory`, and each subdirectory that is not entered, in a deterministic order.

    Symbolic links are followed, and each directory is visited once.
    """
    visited = set()
    pending = [directory]
    while pending:
        if (real_path := os.path.realpath(parent := pending.pop())) in visited:
            continue
        visited.add(real_path)
        try:
            with os.scandir(parent) as listing:
                entries = sorted((entry.name, os.path.isdir(entry)) for entry in listing)
        except OSError as error:
            yield DirectoryEntry(parent, error=error)
            continue
        if (OUTPUT_MARKER, False) in entries:
            yield DirectoryEntry(parent, "is an output directory of `locate`")
            continue
        for name, is_directory in entries:
            if is_hidden(name):
                yield DirectoryEntry(parent / name, f"is a hidden or system {'directory' if is_directory else 'file'}")
            elif not is_directory:
                yield DirectoryEntry(parent / name)
        pending += [parent / name for name, is_directory in reversed(entries) if is_directory and not is_hidden(name)]
