"""Non-blocking stdout and stderr, so that a pipe that nobody reads cannot block the event loop."""

import io
import os
import threading
import time
from collections import deque
from contextlib import suppress
from typing import TextIO

from forgedeploy.utils.progress import log

MAX_BUFFER_BYTES = 16 << 20
DRAIN_TIMEOUT_SECONDS = 2
_RETRY_INTERVAL_SECONDS = 0.05


class LogStream(io.TextIOBase):
    """A text stream that a daemon thread copies to `target`. Writes beyond `MAX_BUFFER_BYTES` are dropped."""

    def __init__(self, target: TextIO) -> None:
        target.flush()
        # Bypass `target`'s buffer: interpreter shutdown aborts if a blocked daemon thread holds the buffer's lock.
        self._descriptor, self._encoding, self._name = target.fileno(), target.encoding, target.name
        self._messages: deque[bytes] = deque()
        self._buffered_bytes = self._dropped_count = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._copy_messages, name="forgedeploy-log", daemon=True).start()

    def write(self, text: str) -> int:
        """Buffer or drop `text` without blocking, and return its length."""
        message = text.encode(self._encoding, "backslashreplace")
        with self._changed:
            if has_capacity := self._buffered_bytes + len(message) <= MAX_BUFFER_BYTES:
                self._messages.append(message)
                self._buffered_bytes += len(message)
                self._changed.notify_all()
        if not has_capacity:
            self._record_drop("its buffer is full")
        return len(text)

    def drain(self) -> None:
        """Wait up to `DRAIN_TIMEOUT_SECONDS` for the buffer to empty, and log the number of unwritten lines."""
        with self._changed:
            self._changed.wait_for(lambda: not self._messages, DRAIN_TIMEOUT_SECONDS)
            unwritten_count = self._dropped_count + len(self._messages)
        if unwritten_count:
            log.warning("%d log lines were not written to %s.", unwritten_count, self._name)

    def _record_drop(self, reason: object) -> None:
        with self._changed:
            is_first_drop, self._dropped_count = not self._dropped_count, self._dropped_count + 1
        if is_first_drop:
            log.warning("Dropping log lines for %s (%s). Read it, or redirect it to a file.", self._name, reason)

    def _copy_messages(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._messages)
            try:
                self._write_fully(self._messages[0])
            except OSError as error:
                self._record_drop(error.strerror)
            with self._changed:
                self._buffered_bytes -= len(self._messages.popleft())
                self._changed.notify_all()

    def _write_fully(self, message: bytes) -> None:
        while message:
            with suppress(BlockingIOError):  # The parent process may have set O_NONBLOCK on the pipe.
                message = message[os.write(self._descriptor, message) :]
            if message:
                time.sleep(_RETRY_INTERVAL_SECONDS)
