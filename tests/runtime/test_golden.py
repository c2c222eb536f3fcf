"""Tests for the load-time self-test on golden outputs."""

import numpy as np
import pytest

from forgedeploy.errors import InvalidOutputError
from forgedeploy.runtime.golden import GoldenSamples, generate_batch_patterns


@pytest.mark.parametrize("batch_size", [1, 2, 3, 4, 9, 10, 32, 256])
def test_batch_patterns_distinguish_all_rows_and_cover_all_samples(batch_size):
    patterns = np.array(list(generate_batch_patterns(batch_size)))
    assert len(set(map(tuple, patterns.T))) == batch_size and all(set(row) == {0, 1, 2} for row in patterns.T)


def test_check_detects_swapped_rows_within_tolerance():
    expected = 0.5 + np.random.default_rng(0).normal(0, 0.001, (3, 8, 8))
    golden = GoldenSamples(np.arange(3), expected)
    golden.check(lambda indices: expected[indices], 2, 0.1, "correct")
    with pytest.raises(InvalidOutputError, match="output of a different sample"):
        golden.check(lambda indices: expected[indices[::-1]], 2, 0.1, "swapped")
