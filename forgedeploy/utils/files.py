"""This module provides atomic writes, hashing, JSON and text parsing, and the cache directory's path."""

import codecs
import hashlib
import io
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from forgedeploy.errors import DataError

StrPath = str | os.PathLike[str]

_TEMPORARY_NAME_PATTERN = re.compile(r"\.forgedeploy-[0-9a-f]{12}\.partial")
_MAX_NESTING_DEPTH = 64
MAX_TEXT_BYTES = 256 << 20


def check_path_permission(path: StrPath) -> Path:
    """Return `path` as a Path. Raise PermissionError if a parent directory is inaccessible.

    `Path.exists` would report such a path as missing.
    """
    try:
        os.stat(path)
    except PermissionError:
        raise
    except (OSError, ValueError):  # The caller reports a missing path.
        pass
    return Path(path)


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def decode_text(file: BinaryIO, name: object, errors: str = "strict") -> str:
    """Return the UTF-8 text of `file`, a manifest or another user-supplied list. `name` is used in error messages.

    With `errors="surrogateescape"`, invalid bytes are kept as `os.fsdecode` keeps them, so they can name a file.
    """
    if len(content := file.read(MAX_TEXT_BYTES + 1)) > MAX_TEXT_BYTES:
        raise DataError(f"{name} exceeds the limit of {MAX_TEXT_BYTES >> 20} MiB for a manifest. Split it.")
    if not content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        with suppress(UnicodeDecodeError):
            return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", errors).read()
    raise DataError(f"{name} is not UTF-8 text. Save it as UTF-8, which spreadsheets call 'CSV UTF-8'.")


def read_text(path: Path, errors: str = "strict") -> str:
    """Return the UTF-8 text of the file at `path`. See `decode_text` for `errors`."""
    with path.open("rb") as file:
        return decode_text(file, path, errors)


def hash_json(value: Any) -> str:
    """Return the SHA-256 of the JSON-serializable `value`, independent of key order."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def get_cache_directory() -> Path:
    """Return `$FORGEDEPLOY_CACHE`, or the platform's user cache directory if that is unset."""
    import platformdirs  # Imported lazily, because the GPU tests run where only torch is installed.

    return Path(os.environ.get("FORGEDEPLOY_CACHE") or platformdirs.user_cache_dir("forgedeploy"))


def make_temporary_path(directory: Path, prefix: str = "") -> Path:
    """Return a unique hidden path in `directory`, without creating it. `prefix` starts its 12 hexadecimal digits."""
    return directory / f".forgedeploy-{(prefix + uuid.uuid4().hex)[:12]}.partial"


def is_temporary_name(name: str) -> bool:
    """Return whether `name` has the form that `make_temporary_path` generates."""
    return bool(_TEMPORARY_NAME_PATTERN.fullmatch(name))


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files that a killed process left in `directory`. The caller must hold its lock."""
    for path in directory.iterdir():
        if is_temporary_name(path.name):
            (shutil.rmtree if path.is_dir() else os.unlink)(path)


def sync_file(path: Path) -> None:
    """Flush the file at `path` to disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_bytes(
    path: Path, *parts: bytes | bytearray | memoryview, before_replace: Callable[[], None] = lambda: None
) -> None:
    """Write `parts` to `path` atomically. `before_replace` is called once they are on disk, and may raise to cancel.

    On Linux, a killed process leaves no partial file. Elsewhere, the next write to `path` deletes it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = hash_json(path.name)[:6]
    for stale_path in path.parent.glob(f".forgedeploy-{prefix}??????.partial"):
        with suppress(OSError):
            stale_path.unlink()
    temporary_path = make_temporary_path(path.parent, prefix)
    try:
        try:
            _write_unnamed_file(temporary_path, parts)
        except OSError:  # Not every platform and file system has O_TMPFILE.
            with temporary_path.open("wb") as file:
                _write_and_sync(file, parts)
        before_replace()
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _write_unnamed_file(path: Path, parts: Sequence[bytes | bytearray | memoryview]) -> None:
    """Write `parts` to a file that has no directory entry, and link it as `path` once it is complete."""
    with open(os.open(path.parent, getattr(os, "O_TMPFILE", 0) | os.O_WRONLY, 0o666), "wb") as file:
        _write_and_sync(file, parts)
        # With `src_dir_fd`, every Python version calls linkat, which follows the link in /proc.
        os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())


def _write_and_sync(file: BinaryIO, parts: Sequence[bytes | bytearray | memoryview]) -> None:
    file.writelines(parts)
    file.flush()
    os.fsync(file.fileno())


def encode_json(value: Any) -> bytes:
    """Return `value` as indented JSON. NaN and infinity raise ValueError."""
    return (json.dumps(value, indent=2, allow_nan=False) + "\n").encode()


def parse_json(text: str | bytes) -> Any:
    """Return the parsed `text`. Raise ValueError for invalid JSON, or nesting that could exhaust the stack."""
    try:
        return check_nesting_depth(json.loads(text))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def check_nesting_depth(value: Any, max_depth: int = _MAX_NESTING_DEPTH) -> Any:
    """Return `value`. Raise RecursionError if its lists and dictionaries are nested more than `max_depth` deep."""
    if isinstance(value, dict | list):
        if not max_depth:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            check_nesting_depth(item, max_depth - 1)
    return value


def escape_filename(name: object) -> str:
    """Return `name` as text that can be encoded as UTF-8, with undecodable bytes backslash-escaped."""
    return str(name).encode(errors="backslashreplace").decode()
