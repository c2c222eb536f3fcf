"""The load-time self-test: synthetic inputs and PyTorch's outputs, which a backend must reproduce before use."""

import io
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from forgedeploy.errors import InvalidOutputError

Infer = Callable[[np.ndarray], np.ndarray]
"""A function from uint8 images [n, size, size, 3] to probabilities [n, size, size]."""

SAMPLE_COUNT = 3
_MIN_LOGIT_STD = 0.2


def _compute_logits(probability: np.ndarray) -> np.ndarray:
    clipped = probability.clip(1e-4, 1 - 1e-3)
    return np.log(clipped / (1 - clipped))


def generate_batch_patterns(batch_size: int) -> Iterator[np.ndarray]:
    """Yield, for each run, the golden sample index of each row, as an array [batch_size].

    Any two rows differ in some run, which detects swapped or duplicated rows. The last three runs give each row every
    sample, which detects a stale row.
    """
    rows, stride = np.arange(batch_size), SAMPLE_COUNT
    while stride < batch_size:
        yield rows // stride % SAMPLE_COUNT
        stride *= SAMPLE_COUNT
    yield from ((rows + offset) % SAMPLE_COUNT for offset in range(SAMPLE_COUNT))


class GoldenSamples(NamedTuple):
    """The uint8 `inputs` [3, size, size, 3] and their `expected` probabilities [3, size, size]."""

    inputs: np.ndarray
    expected: np.ndarray

    @classmethod
    def from_bytes(cls, content: bytes) -> "GoldenSamples":
        """Deserialize the samples from the .npz file in `content`."""
        with np.load(io.BytesIO(content)) as arrays:
            return cls(arrays["views"], arrays["expected"])

    def to_bytes(self) -> bytes:
        """Serialize the samples as a compressed .npz file."""
        np.savez_compressed(buffer := io.BytesIO(), views=self.inputs, expected=self.expected)
        return buffer.getvalue()

    def compute_errors(self, outputs: np.ndarray) -> np.ndarray:
        """Return the relative error of each of `outputs` against each golden sample, as [outputs, samples].

        The error is the RMS distance of the logits divided by the standard deviation of the expected logits. Logits
        reveal a faulty backend even where every probability is close to zero.
        """
        expected, actual = _compute_logits(self.expected), _compute_logits(outputs)
        distances = np.stack([np.sqrt(np.square(actual - sample).mean((1, 2))) for sample in expected], 1)
        return np.asarray(distances / max(expected.std(), _MIN_LOGIT_STD))

    def check(self, infer: Infer, batch_size: int | None, tolerance: float, backend_label: str) -> None:
        """Raise `InvalidOutputError` unless `infer` reproduces the expected outputs within `tolerance`.

        A `batch_size` of None runs only the first sample, for backends that cannot mix up the rows of a batch.
        `backend_label` identifies the backend in the error message.
        """
        patterns = list(generate_batch_patterns(batch_size)) if batch_size else [np.zeros(1, int)]
        distances = np.concatenate([self.compute_errors(infer(self.inputs[indices])) for indices in patterns])
        row_errors = distances[np.arange(len(distances)), np.concatenate(patterns)]
        # `tolerance` bounds the RMS over all samples, so a single row may use their entire error budget.
        error = np.maximum(np.sqrt(np.square(row_errors).mean()), row_errors.max() / SAMPLE_COUNT**0.5)
        if not np.isfinite(error):
            reason = "NaN or infinity"
        elif error > tolerance:
            reason = f"a relative error of {error:.3g} exceeds the tolerance of {tolerance}"
        elif batch_size and (distances.min(1) < row_errors / 4).any():
            reason = "a row contains the output of a different sample"
        else:
            return
        batch_description = f" in a batch of {batch_size}" if batch_size else ""
        raise InvalidOutputError(
            f"{backend_label} produces incorrect outputs for the golden samples on this machine"
            f"{batch_description}: {reason}. Choose another --backend, or build at a higher precision."
        )
