"""This module caches compiled models, TensorRT engines and tuning results per machine. All can be regenerated.

Each entry is one file that ends with a SHA-256 of its key and content, so a corrupt entry is a cache miss. An
unreadable or unwritable cache directory is not an error.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

import filelock
import numpy as np

from forgedeploy.utils.files import get_cache_directory, hash_json, remove_temporary_files, write_bytes

MAX_CACHE_BYTES = 2 << 30
_ENTRY_PATTERN = re.compile(r"[0-9a-f]{32}\.forgedeploy-cache")
_CHECKSUM_BYTES = 32
_LOCK_TIMEOUT_SECONDS = 30


def _get_entry_path(key: tuple[str, ...]) -> Path:
    return get_cache_directory() / "models" / f"{hash_json(key)[:32]}.forgedeploy-cache"


def _compute_checksum(key: tuple[str, ...], content: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(hash_json(key).encode())
    digest.update(content)
    return digest.digest()


def read_entry(*key: str) -> memoryview | None:
    """Return an in-memory copy of the entry for `key`, unaffected by later changes to the file, or None on a miss."""
    try:
        stored = np.fromfile(_get_entry_path(key), np.uint8).data
    except OSError:
        return None
    with suppress(OSError):
        os.utime(_get_entry_path(key))
    return (
        stored[:-_CHECKSUM_BYTES]
        if stored[-_CHECKSUM_BYTES:] == _compute_checksum(key, stored[:-_CHECKSUM_BYTES])
        else None
    )


def write_entry(*key: str, content: bytes | memoryview) -> None:
    """Store `content` under `key` and evict old entries. I/O errors are ignored."""
    path = _get_entry_path(key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_name(".forgedeploy-lock"), timeout=_LOCK_TIMEOUT_SECONDS):
            remove_temporary_files(path.parent)
            write_bytes(path, content, _compute_checksum(key, content))
            _evict_entries(path.parent)


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries in `directory` beyond `MAX_CACHE_BYTES`. Other files are ignored."""
    entries = [path for path in directory.iterdir() if _ENTRY_PATTERN.fullmatch(path.name)]
    total_bytes = 0
    for path in sorted(entries, key=os.path.getmtime, reverse=True):
        if (total_bytes := total_bytes + path.stat().st_size) > MAX_CACHE_BYTES:
            path.unlink()
