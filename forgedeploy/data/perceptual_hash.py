"""Near-duplicate image detection with a difference hash (dHash)."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import cv2
import numpy as np

PREVIEW_SIZE = 64
NEAR_DUPLICATE_DISTANCE = 24
"""Two images are near-duplicates if their hashes differ in at most this many bits."""
_HASH_BITS = 256
_MAX_BLOCK_PAIR_COUNT = 1 << 24
"""The number of pairs that one matrix product compares, which bounds its result to 64 MiB."""


def compute_dhash(preview: np.ndarray) -> bytes:
    """Return the 256-bit hash of the RGB `preview`. Each bit compares the brightness of two adjacent cells.

    The hash is robust to recompression, rescaling and small forgeries. Models store it, so its definition is fixed.
    """
    grayscale = cv2.resize(preview.mean(2), (17, 16), interpolation=cv2.INTER_AREA)
    return np.packbits(grayscale[:, 1:] > grayscale[:, :-1]).tobytes()


def _to_sign_vectors(hashes: Sequence[bytes]) -> np.ndarray:
    """Map each bit of `hashes` to ±1. The row of a nearly uniform image is all zeros, so that it matches nothing."""
    packed = np.frombuffer(b"".join(dhash.ljust(_HASH_BITS // 8, b"\0") for dhash in hashes), np.uint8)
    bits = np.unpackbits(packed).reshape(len(hashes), _HASH_BITS).view(np.int8)
    signs = (2 * bits - 1) * (bits.sum(1, keepdims=True) > NEAR_DUPLICATE_DISTANCE)
    return np.asarray(signs, np.float32)


def find_near_duplicates(
    reference_hashes: Sequence[bytes], query_hashes: Sequence[bytes], max_distance: int = NEAR_DUPLICATE_DISTANCE
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index of each of `query_hashes` that has matches in `reference_hashes`, with their indices.

    Two hashes match if their Hamming distance is at most `max_distance`.
    """
    references, queries = _to_sign_vectors(reference_hashes), _to_sign_vectors(query_hashes)
    block_size = max(1, _MAX_BLOCK_PAIR_COUNT // max(1, len(references)))
    for start in range(0, len(queries), block_size):
        is_match = queries[start : start + block_size] @ references.T >= _HASH_BITS - 2 * max_distance
        for row in np.flatnonzero(is_match.any(1)):
            yield start + int(row), np.flatnonzero(is_match[row])


@lru_cache(maxsize=4)  # A command groups the same dataset several times, and this is quadratic in its size.
def cluster_hashes(hashes: tuple[bytes, ...], max_distance: int) -> tuple[tuple[int, ...], ...]:
    """Return the indices in each connected component of two or more `hashes`, linked at up to `max_distance` bits."""
    labels = np.arange(len(hashes))
    indices_by_label = {index: [index] for index in range(len(hashes))}
    for index, match_indices in find_near_duplicates(hashes, hashes, max_distance):
        match_labels = labels[match_indices]
        linked_labels = {int(labels[index]), *match_labels[match_labels != labels[index]].tolist()}
        largest_label = max(linked_labels, key=lambda label: len(indices_by_label[label]))
        for label in linked_labels - {largest_label}:
            labels[indices := indices_by_label.pop(label)] = largest_label
            indices_by_label[largest_label] += indices
    return tuple(tuple(indices) for indices in indices_by_label.values() if len(indices) > 1)
