"""This module provides ordered parallel maps with bounded read-ahead, and fork-safe synchronization."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache

from forgedeploy.utils.cpu_quota import read_cpu_quota

_TARGET_CHUNK_SECONDS = 0.02


def _count_schedulable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_thread_limit() -> int | None:
    """Return the CPU quota if it is below the CPU count of the affinity mask, and None otherwise.

    Pass it to a library that sizes its own thread pool from the CPU topology.
    """
    quota = read_cpu_quota()
    return quota if quota and quota < _count_schedulable_cpus() else None


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use, according to its affinity mask and its CPU quota."""
    return get_thread_limit() or _count_schedulable_cpus()


@cache
def limit_torch_threads() -> None:
    """Lower PyTorch's thread count to the CPU quota, which PyTorch ignores. Only the first call has an effect."""
    if thread_limit := get_thread_limit():
        import torch

        torch.set_num_threads(min(torch.get_num_threads(), thread_limit))


def map_ordered[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    thread_count: int | None = None,
    get_weight: Callable[[T], float] = lambda _: 0,
) -> Generator[R, None, None]:
    """Yield `function(item)` for each of `items`, in order, computed on `thread_count` threads.

    Read-ahead is limited to two items per thread, and to a total `get_weight(item)` of 1. If iterating `items` raises,
    the preceding results are yielded first.
    """
    thread_count, iterator = thread_count or get_cpu_count(), iter(items)
    pending: deque[tuple[Future[R], float]] = deque()
    pool = ThreadPoolExecutor(thread_count, thread_name_prefix="forgedeploy")
    iteration_error: Exception | None = None
    pending_weight = 0.0
    try:
        while True:
            try:
                item = next(iterator)
            except Exception as error:
                iteration_error = None if isinstance(error, StopIteration) else error
                break
            pending.append((pool.submit(function, item), get_weight(item)))
            pending_weight += pending[-1][1]
            del item
            while pending and (len(pending) >= 2 * thread_count or pending_weight > 1 or pending[0][0].done()):
                pending_weight -= pending[0][1]
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
        if iteration_error:
            raise iteration_error
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_chunks[T, R](
    function: Callable[[list[T]], list[R]],
    items: Iterable[T],
    thread_count: int,
    max_chunk_size: int,
    get_weight: Callable[[T], float] = lambda _: 0,
) -> Generator[R, None, None]:
    """Apply `function` to chunks of `items` as `map_ordered` does, and yield the elements of each result.

    Chunking amortizes the dispatch overhead of short tasks. A chunk has at most `max_chunk_size` items, and is sized to
    take a thread `_TARGET_CHUNK_SECONDS` at the throughput measured so far.
    """
    start_time, completed_count = time.perf_counter(), 0

    def iter_chunks() -> Iterator[list[T]]:
        chunk: list[T] = []
        weight = 0.0
        try:
            for item in items:
                chunk.append(item)
                weight += get_weight(item)
                reached_target = (
                    len(chunk) * thread_count * (time.perf_counter() - start_time)
                    >= completed_count * _TARGET_CHUNK_SECONDS
                )
                if reached_target or len(chunk) >= max_chunk_size or 2 * thread_count * weight > 1:
                    yield chunk
                    chunk, weight = [], 0.0
        except Exception:
            yield chunk
            raise
        yield chunk

    with closing(
        map_ordered(function, filter(None, iter_chunks()), thread_count, lambda chunk: sum(map(get_weight, chunk)))
    ) as results:
        for chunk_results in results:
            completed_count += len(chunk_results)
            yield from chunk_results


class ForkSafe:
    """A subclass recreates its locks in `_reset` in a forked child, where the threads that held them do not exist."""

    def __init__(self) -> None:
        self._reset(forked=False)
        _fork_safe_instances.add(self)

    def _reset(self, forked: bool) -> None:
        raise NotImplementedError


_fork_safe_instances: weakref.WeakSet[ForkSafe] = weakref.WeakSet()


def _reset_instances_after_fork() -> None:
    for instance in list(_fork_safe_instances):
        instance._reset(forked=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_instances_after_fork)


class WeightedSemaphore(ForkSafe):
    """Threads acquire amounts of `capacity` one at a time. A request above `capacity` waits and runs exclusively."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        super().__init__()

    def _reset(self, forked: bool) -> None:
        self._amount_by_thread: dict[int, int] = {}
        self._queue_lock, self._released = threading.Lock(), threading.Condition()

    @contextmanager
    def acquire(self, amount: int) -> Iterator[None]:
        """Hold `amount` for the duration of the block. Nested calls on the same thread acquire nothing more."""
        if (thread_id := threading.get_ident()) in self._amount_by_thread:
            yield
            return
        amount = min(amount, self._capacity)
        with self._queue_lock, self._released:
            self._released.wait_for(lambda: sum(self._amount_by_thread.values()) + amount <= self._capacity)
            self._amount_by_thread[thread_id] = amount
        try:
            yield
        finally:
            with self._released:
                self._amount_by_thread.pop(thread_id, None)
                self._released.notify()
