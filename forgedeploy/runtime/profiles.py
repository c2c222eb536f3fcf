"""TensorRT optimization profiles, and the fixed batch sizes at which CUDA graphs are captured."""

from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import NamedTuple

from forgedeploy.errors import UsageError

MAX_BATCH = 256


class Profile(NamedTuple):
    """The MIN, OPT and MAX batch sizes of a TensorRT optimization profile."""

    minimum: int
    optimum: int
    maximum: int


DEFAULT_PROFILES = (Profile(1, 1, 1), Profile(2, 16, 32))


def as_profiles(profiles: Sequence[Sequence[int]]) -> tuple[Profile, ...]:
    """Validate the (MIN, OPT, MAX) triples in `profiles` and return them as `Profile` tuples."""
    if not profiles or not all(
        len(profile) == 3
        and all(isinstance(size, Integral) for size in profile)
        and 1 <= profile[0] <= profile[1] <= profile[2] <= MAX_BATCH
        for profile in profiles
    ):
        raise UsageError(
            f"A batch profile must be MIN,OPT,MAX with 1 ≤ MIN ≤ OPT ≤ MAX ≤ {MAX_BATCH}, such as 1,8,32; "
            f"got {profiles!r}."
        )
    return tuple(Profile(*profile) for profile in profiles)


def get_graph_batch_sizes(profiles: Sequence[Profile]) -> dict[int, int]:
    """Map each CUDA graph batch size, ascending, to the index of the covering profile with the nearest optimum."""
    batch_sizes = {size for profile in profiles for size in profile} | {
        2**power for power in range(MAX_BATCH.bit_length())
    }
    covering_profiles = {
        size: [index for index, profile in enumerate(profiles) if profile.minimum <= size <= profile.maximum]
        for size in sorted(batch_sizes)
    }
    return {
        size: min(indices, key=lambda index: abs(profiles[index].optimum - size))
        for size, indices in covering_profiles.items()
        if indices
    }


def split_batch(row_count: int, batch_sizes: Sequence[int]) -> Iterator[tuple[slice, int]]:
    """Split `row_count` rows into chunks. Yield each chunk's slice and the smallest of `batch_sizes` that fits it."""
    for start in range(0, row_count, max_batch_size := max(batch_sizes)):
        chunk_size = min(max_batch_size, row_count - start)
        yield slice(start, start + chunk_size), min(size for size in batch_sizes if size >= chunk_size)
