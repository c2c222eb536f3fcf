"""This module ensures that a command replaces or deletes only files that it wrote, and holds a lock meanwhile.

An output directory has a file manifest with the SHA-256 of each file that the command wrote, so a file that the user
has since edited is no longer owned by the command. A standalone output file contains a producer tag with its
own SHA-256 instead.
"""

import json
import os
import shutil
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from forgedeploy.errors import UsageError
from forgedeploy.utils.embedded_digest import PLACEHOLDER, embed_digest, has_valid_digest
from forgedeploy.utils.files import (
    hash_file,
    is_temporary_name,
    make_temporary_path,
    parse_json,
    remove_temporary_files,
    sync_file,
    write_bytes,
)

FILE_MANIFEST_NAME, _LOCK_NAME = ".forgedeploy-files", ".forgedeploy-lock"
_IGNORED_NAMES = {FILE_MANIFEST_NAME, _LOCK_NAME, ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}
_TAG_SEARCH_BYTES = 1 << 16


def _is_contained_path(name: str) -> bool:
    """Return whether the path `name` stays inside its directory. A copied file manifest is untrusted input."""
    return not Path(name).anchor and ".." not in Path(name).parts


class OutputDirectory:
    """This class tracks the files that `command` owns in the directory `path`, and writes them atomically."""

    def __init__(self, path: Path, command: str) -> None:
        self.path, self._command = path, command
        self._digests: dict[str, set[str | None]] = defaultdict(set)
        with suppress(FileNotFoundError), (path / FILE_MANIFEST_NAME).open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError):  # A killed process can leave a truncated line.
                    producer, name, digest = parse_json(line)
                    if producer == command and _is_contained_path(name):
                        self._add_digest(name, digest)

    def _add_digest(self, name: str, digest: str | None) -> None:
        self._digests[name].discard(None)
        self._digests[name].add(digest)

    @property
    def has_previous_run(self) -> bool:
        """Whether this command has written to the directory, even if its files have since been deleted."""
        return bool(self._digests)

    def list_owned_files(self) -> list[str]:
        """Return the names of the files that this command wrote and that still exist, modified or not."""
        return [name for name in self._digests if os.path.lexists(self.path / name)]

    def has_digest(self, name: str) -> bool:
        """Return whether the file manifest has a digest for `name`, without which an edit cannot be detected."""
        return None not in self._digests.get(name, {None})

    def _record_files(self, digests: Mapping[str, str | None]) -> None:
        """Append `digests`, by file name, to the file manifest. None allows any content until the next entry.

        Call this before installing the files, so that ownership survives a kill.
        """
        for name, digest in digests.items():
            self._add_digest(name, digest)
        with (self.path / FILE_MANIFEST_NAME).open("a") as file_manifest:
            file_manifest.writelines("\n" + json.dumps([self._command, *entry]) for entry in digests.items())

    def is_writable(self, name: str) -> bool:
        """Return whether `name` does not exist, or is a file that is unmodified since this command wrote it."""
        if not os.path.lexists(path := self.path / name):
            return True
        if not (digests := self._digests.get(name)) or not path.is_file() or path.is_symlink():
            return False
        return (
            None in digests
            or not path.stat().st_size  # A power failure can empty a file that was not flushed.
            or hash_file(path) in digests
            or _matches_shadow_copy(path)
        )

    def require_writable(self, names: Iterable[str]) -> None:
        """Raise UsageError unless each of `names` is writable."""
        for name in names:
            if not self.is_writable(name):
                reason_template = (
                    "has been changed since `{}` wrote it" if name in self._digests else "was not written by `{}`"
                )
                raise UsageError(
                    f"{self.path / name} {reason_template.format(self._command)}, so it will not be replaced. "
                    "Move it, or choose another --out."
                )

    def require_new(self) -> None:
        """Raise UsageError if the directory contains output of a previous run of this command."""
        if self.list_owned_files():
            raise UsageError(
                f"{self.path} is not empty: it contains previous `{self._command}` output. Choose a new directory."
            )

    @contextmanager
    def write_atomically(
        self, name: str, *, mutable: bool = False, durable: bool = True, digest: str | None = None
    ) -> Iterator[Path]:
        """Yield a temporary path that is renamed to `name` if the block succeeds.

        With `mutable`, no digest is recorded, so the file may change later. With `durable`, it is flushed to disk
        first. `digest` is the SHA-256 of its content, if the caller already has that.
        """
        temporary_path = make_temporary_path(self.path)
        try:
            yield temporary_path
            if durable:
                sync_file(temporary_path)
            digest = None if mutable else digest or hash_file(temporary_path)
            self.require_writable([name])
            self._install_files({name: temporary_path}, {name: digest})
        finally:
            temporary_path.unlink(missing_ok=True)

    def write(
        self, name: str, content: bytes | Iterator[bytes], *, durable: bool = True, digest: str | None = None
    ) -> None:
        """Write `content` to `name` atomically. See `write_atomically` for `durable` and `digest`."""
        with self.write_atomically(name, durable=durable, digest=digest) as path, path.open("wb") as file:
            file.writelines(content if isinstance(content, Iterator) else [content])

    @contextmanager
    def append_json_lines(self, name: str) -> Iterator[Callable[[Mapping[str, object]], None]]:
        """Yield a function that appends a JSON object, as one line, to this command's existing file `name`.

        The digest is recorded when the block ends. Until then each line also goes to a shadow copy, which tells the
        lines of a killed process from a user's edit.
        """
        self.require_writable([name])
        shutil.copyfile(path := self.path / name, shadow_path := _get_shadow_path(path))
        try:
            with shadow_path.open("ab") as shadow_file, path.open("ab") as output_file:

                def append_line(value: Mapping[str, object]) -> None:
                    line = json.dumps(value).encode() + b"\n"
                    for file in (shadow_file, output_file):
                        file.write(line)
                        file.flush()

                yield append_line
        finally:
            if _matches_shadow_copy(path):
                self._record_files({name: hash_file(path)})
            shadow_path.unlink(missing_ok=True)

    @contextmanager
    def stage_files(self, marker_name: str = "") -> Iterator[Path]:
        """Yield an empty staging directory whose files replace this command's previous output if the block succeeds.

        The file `marker_name`, whose presence shows that the output is complete, is installed last. Empty
        subdirectories are kept. The staging directory is inside the output directory, which may be a mount point, and
        whose permissions then apply to it.
        """
        (staging_directory := make_temporary_path(self.path)).mkdir()
        try:
            yield staging_directory
            files = {
                path.relative_to(staging_directory).as_posix(): path
                for path in staging_directory.rglob("*")
                if path.is_file()
            }
            digests = {name: hash_file(path) for name, path in files.items()}
            self.require_writable(files)
            for path in staging_directory.rglob("*/"):
                (self.path / path.relative_to(staging_directory)).mkdir(parents=True, exist_ok=True)
            self._install_files(dict(sorted(files.items(), key=lambda item: item[0] == marker_name)), digests)
            for name in set(self.list_owned_files()) - files.keys():
                self.remove(name)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    def _install_files(self, files: Mapping[str, Path], digests: Mapping[str, str | None]) -> None:
        self._record_files(digests)
        for name, path in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            path.replace(self.path / name)

    def remove(self, name: str) -> None:
        """Delete `name` if this command wrote it and it is unmodified."""
        if name in self._digests and self.is_writable(name):
            (self.path / name).unlink(missing_ok=True)


def _get_shadow_path(path: Path) -> Path:
    return path.with_name(f".forgedeploy-shadow-{path.name}")


def _matches_shadow_copy(path: Path) -> bool:
    """Return whether `path` has a shadow copy, and differs from it only in where a kill or power failure cut them."""
    with suppress(OSError), _get_shadow_path(path).open("rb") as shadow_file, path.open("rb") as file:
        for line in file:
            shadow_line = shadow_file.readline()
            extends_shadow = not shadow_line.endswith(b"\n") and line.startswith(shadow_line or b"{")
            if not (shadow_line.startswith(line) or extends_shadow):
                return False
        return True
    return False


@contextmanager
def lock_output_directory(
    directory: Path, command: str, *, allow_foreign_files: bool = False
) -> Iterator[OutputDirectory]:
    """Lock and yield `directory`, which must be new, empty, or previous output of `command`.

    Files added since that run are preserved. With `allow_foreign_files`, any directory is accepted. A directory that is
    created here and stays empty is removed.
    """
    if any(os.path.lexists(path) and not path.is_dir() for path in (directory, *directory.parents)):
        raise UsageError(f"{directory} is a file, or has a file as a parent. Set --out to a directory.")
    # Validate before locking, so that no lock file is left in a rejected directory.
    _open_output_directory(directory, command, allow_foreign_files)
    missing_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    with ExitStack() as stack:
        stack.enter_context(_unwind_on_sigterm())
        directory.mkdir(parents=True, exist_ok=True)
        stack.callback(_remove_empty_directories, missing_directories)
        try:
            stack.enter_context(filelock.FileLock(directory / _LOCK_NAME, timeout=0))
        except filelock.Timeout:
            raise UsageError(
                f"Another command is writing to {directory}. Wait for it, or choose another --out."
            ) from None
        stack.callback(_remove_unused_lock, directory)
        remove_temporary_files(directory)
        yield _open_output_directory(directory, command, allow_foreign_files)


def _open_output_directory(directory: Path, command: str, allow_foreign_files: bool) -> OutputDirectory:
    output = OutputDirectory(directory, command)
    existing_names = (
        {name for name in os.listdir(directory) if not is_temporary_name(name)} - _IGNORED_NAMES
        if directory.exists()
        else set()
    )
    if existing_names and not allow_foreign_files and not output.has_previous_run:
        raise UsageError(
            f"{directory} is not empty: it contains {min(existing_names)}, which `{command}` did not write. "
            "Set --out to a new or empty directory."
        )
    return output


def _remove_unused_lock(directory: Path) -> None:
    if not (directory / FILE_MANIFEST_NAME).exists():
        with suppress(OSError):
            (directory / _LOCK_NAME).unlink()


def _remove_empty_directories(directories: Iterable[Path]) -> None:
    with suppress(OSError):
        for directory in directories:
            directory.rmdir()


@contextmanager
def _unwind_on_sigterm() -> Iterator[None]:
    """Raise SystemExit on SIGTERM in the block. The default action skips cleanup and would leave partial images."""
    should_install_handler = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if should_install_handler:
        signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        yield
    finally:
        if should_install_handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _get_digest_label(command: str) -> str:
    return f"Made by forgedeploy {command}, SHA-256 "


def get_producer_tag(command: str) -> str:
    """Return the text that `command` embeds in the metadata of a standalone output file. `write_file` completes it."""
    return _get_digest_label(command) + PLACEHOLDER


def require_writable_file(path: Path, command: str) -> None:
    """Raise UsageError if `path` exists and is not a regular file that is unmodified since `command` wrote it."""
    if not os.path.lexists(path):
        return
    label, reason = _get_digest_label(command).encode(), f"was not written by `{command}` of this release"
    if path.is_file() and not path.is_symlink():
        with path.open("rb") as file:
            head = file.read(_TAG_SEARCH_BYTES)
            file.seek(max(0, path.stat().st_size - _TAG_SEARCH_BYTES))
            has_tag = label in head + file.read()
        if has_tag:
            if has_valid_digest(path.read_bytes(), label):
                return
            reason = f"has been changed since `{command}` wrote it"
    raise UsageError(f"{path} {reason}, so it will not be replaced. Move it, or choose another name.")


def write_file(path: Path, command: str, content: bytes) -> None:
    """Write `content`, which must contain the producer tag of `command`, to `path` atomically."""
    with _unwind_on_sigterm():
        write_bytes(
            path,
            embed_digest(content, _get_digest_label(command).encode()),
            before_replace=lambda: require_writable_file(path, command),
        )
