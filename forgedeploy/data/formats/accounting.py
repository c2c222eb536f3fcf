"""Classification of the files in a data directory that no reader used, and the report of all excluded files."""

import logging
import os
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from forgedeploy.data.contact_sheet import is_contact_sheet
from forgedeploy.data.samples import ExcludedFile, IgnoredFile, SkippedSample
from forgedeploy.images.discovery import has_image_suffix, is_hidden, is_image_file, walk_directory
from forgedeploy.utils.files import escape_filename
from forgedeploy.utils.progress import log

_MAX_LOGGED_REASONS = 5


def classify_files(directory: Path, known_paths: Container[str] = ()) -> Iterator[Path | SkippedSample | IgnoredFile]:
    """Yield the path of each image under `directory`, and the reason for excluding anything else.

    Files whose real path is in `known_paths` are omitted.
    """
    for path, skip_reason, error in walk_directory(directory):
        if os.path.realpath(path) in known_paths:
            continue
        if error:
            yield SkippedSample(path, f"the directory cannot be listed ({error.strerror}); check its permissions")
        elif skip_reason:
            yield IgnoredFile(path, f"it {skip_reason}")
        elif not is_image_file(path):
            yield IgnoredFile(path, "it is not an image")
        elif is_contact_sheet(path):
            yield IgnoredFile(path, "it is a contact sheet of `data check`")
        elif path.name == "sample.jpg" and path.with_name("golden.npz").exists():
            yield IgnoredFile(path, "it is the sample image of a bundle")
        else:
            yield path


def describe_exclusions(action: str, excluded_files: Sequence[ExcludedFile]) -> list[str]:
    """Return a line that starts with `action` for each frequent reason in `excluded_files`, and one for the rest."""
    paths_by_reason = defaultdict(list)
    for excluded_file in excluded_files:
        paths_by_reason[excluded_file.reason].append(excluded_file.path)
    groups = sorted(paths_by_reason.items(), key=lambda item: -len(item[1]))
    lines = [
        f"{action} {escape_filename(paths[0])}{f' and {len(paths) - 1} more' * (len(paths) > 1)}: {reason}"
        for reason, paths in groups[:_MAX_LOGGED_REASONS]
    ]
    if len(groups) > _MAX_LOGGED_REASONS:
        lines.append(f"{action} {len(excluded_files)} files in total; `forgedeploy data check` lists them.")
    return lines


def log_exclusions(used_count: int, skipped: Sequence[SkippedSample], ignored: Sequence[IgnoredFile]) -> None:
    """Log the numbers of `skipped` and `ignored` files beside `used_count`, with their reasons."""
    if not (skipped or ignored):
        return
    has_ignored_image = any(has_image_suffix(path.name) and not is_hidden(path.name) for path, _ in ignored)
    level = logging.WARNING if skipped or has_ignored_image else logging.INFO
    log.log(level, "Using %d images; skipped %d and ignored %d other files.", used_count, len(skipped), len(ignored))
    for line in describe_exclusions("Skipped", skipped) + describe_exclusions("Ignored", ignored):
        log.log(level, "%s", line)
