"""Resolution of the paths that lists, manifests and annotation files contain."""

import os
import unicodedata
from pathlib import Path

from forgedeploy.utils.display_paths import shorten_absolute_path


def normalize_name(name: str) -> str:
    """Return `name` in Unicode NFC. macOS writes file names in NFD, while typed text is usually in NFC."""
    return unicodedata.normalize("NFC", name)


def has_undecodable_bytes(text: str) -> bool:
    """Return whether `text` contains the surrogates that represent bytes which are not UTF-8."""
    return not text.isascii() and any("\udc80" <= character <= "\udcff" for character in text)


class PathResolver:
    """A resolver maps listed names to files. It caches directory listings, so use one per list."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, str]] = {}

    def resolve_name(self, base_directory: Path, name: str) -> Path:
        """Return the path that `name` denotes relative to `base_directory`. The path may not exist.

        A file with exactly that name takes precedence. Otherwise backslashes are separators, and each component
        matches in any Unicode normalization form.
        """
        if ("\\" not in name and name.isascii()) or os.path.lexists(base_directory / name):
            return base_directory / name
        path = base_directory
        for component in Path(name.replace("\\", "/")).parts:
            if not component.isascii() and not os.path.lexists(path / component):
                component = self._list_directory(path).get(normalize_name(component), component)
            path /= component
        return path

    def _list_directory(self, directory: Path) -> dict[str, str]:
        """Return the names in `directory` by their normalized form. An unlistable `directory` has none."""
        if directory not in self._listings:
            try:
                self._listings[directory] = {normalize_name(name): name for name in sorted(os.listdir(directory))}
            except (OSError, ValueError):  # The reader reports the path when it opens it.
                self._listings[directory] = {}
        return self._listings[directory]


def get_name_error(name: str, path: Path) -> str | None:
    """Return why the listed `name`, which resolves to `path`, cannot denote a file, or None."""
    if not name:
        return "has an empty image cell. Enter a path, or remove the row."
    short_name = shorten_absolute_path(name)
    if "\0" in name:
        return f"has a NUL character in the path {short_name!r}. Remove it."
    if has_undecodable_bytes(name) and not os.path.lexists(path):
        return f"has the path {short_name!r}, which is not UTF-8 and matches no file. Save the list as UTF-8."
    return None
