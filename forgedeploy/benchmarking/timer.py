"""Time several workloads interleaved."""

import statistics
import time
from collections.abc import Callable, Mapping


def time_interleaved[K](
    workloads: Mapping[K, Callable[[], object]], rounds: int = 5, seconds: float = 0.2, warmup: bool = True
) -> dict[K, list[list[float]]]:
    """Time each of `workloads`, and return its call durations in seconds, as one list per round.

    The workloads alternate in each of `rounds`, so that contention on a shared machine affects all of them. In a round,
    a workload gets one untimed call if `warmup` is set, and then timed calls for at least `seconds`.
    """
    times: dict[K, list[list[float]]] = {name: [] for name in workloads}
    for _ in range(rounds):
        for name, call in workloads.items():
            if warmup:
                call()
            durations: list[float] = []
            end_time = time.perf_counter() + seconds
            while not durations or time.perf_counter() < end_time:
                start_time = time.perf_counter()
                call()
                durations.append(time.perf_counter() - start_time)
            times[name].append(durations)
    return times


def measure_median_ms[K](
    workloads: Mapping[K, Callable[[], object]], rounds: int = 5, seconds: float = 0.2
) -> dict[K, float]:
    """Time `workloads` with `time_interleaved`, and return each one's median call duration in milliseconds."""
    times = time_interleaved(workloads, rounds, seconds)
    return {
        name: 1000 * statistics.median(duration for durations in round_durations for duration in durations)
        for name, round_durations in times.items()
    }
