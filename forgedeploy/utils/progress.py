"""This module reports progress on stderr. It is silent until the CLI or a caller enables INFO logging."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from datetime import timedelta

log = logging.getLogger("forgedeploy")

_LOG_INTERVAL_SECONDS = 30


def track_progress[T](items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` with a progress bar labeled `description`, or with periodic log lines if stderr is not a TTY."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    if not log.isEnabledFor(logging.INFO):
        yield from items
    elif sys.stderr.isatty():
        import rich.console
        import rich.progress

        console = rich.console.Console(stderr=True)
        yield from rich.progress.track(items, description, total, console=console, transient=True)
    else:
        yield from _log_progress(items, description, total)


def _log_progress[T](items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    start_time = last_log_time = time.monotonic()
    for completed_count, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - last_log_time > _LOG_INTERVAL_SECONDS and total:
            remaining_time = timedelta(seconds=round((now - start_time) / completed_count * (total - completed_count)))
            log.info("%s: %d of %d, about %s remaining", description, completed_count, total, remaining_time)
            last_log_time = now
