"""Test the selection of calibration and parity samples."""

from pathlib import Path

import pytest

from forgedeploy.data.formats import read_dataset
from forgedeploy.data.samples import Dataset, Sample, SkippedSample
from forgedeploy.metadata import DataLineage
from forgedeploy.parity import sample_selection


@pytest.mark.parametrize("flag_name", ["int8", "approximate"])
def test_calibration_and_parity_samples_are_disjoint(dataset, flag_name):
    build_samples = sample_selection.select_build_samples(
        read_dataset(dataset), DataLineage(), 128, 64, **{flag_name: True}
    )
    assert not {sample.name for sample in build_samples.calibration} & {sample.name for sample in build_samples.parity}
    assert {sample.forged for sample in build_samples.calibration} == {True, False}


def create_unmasked_samples(count, first_digest=1, pixel_count=256**2, **fields):
    """Return `count` unrelated samples with no mask. Their files do not exist."""
    return [
        Sample(Path(f"{digest}.jpg"), None, str(digest), digest=digest, pixel_count=pixel_count, **fields)
        for digest in range(first_digest, first_digest + count)
    ]


@pytest.mark.parametrize(
    ("samples", "expected_count", "expected_suffix"),
    [
        (create_unmasked_samples(4), 8, "training, and 4 of them forged from the others"),
        (create_unmasked_samples(4, labelled_forged=True), 4, "4 of them unseen in training"),
        (create_unmasked_samples(4, pixel_count=4), 4, "4 of them unseen in training"),
        (
            create_unmasked_samples(1) + create_unmasked_samples(3, 2, labelled_forged=True),
            5,
            "training, and 1 of them forged from the others",
        ),
    ],
    ids=["authentic", "forged", "too small to forge", "mixed"],
)
def test_origin_counts_only_forgeries_that_were_generated(samples, expected_count, expected_suffix):
    build_samples = sample_selection.select_build_samples(Dataset(samples), DataLineage(), 128, 24)
    assert len(build_samples.parity) == expected_count and build_samples.origin.endswith(expected_suffix)


def test_usage_counts_each_file_once():
    samples = create_unmasked_samples(200) + create_unmasked_samples(3)
    dataset = Dataset(samples, [SkippedSample(Path("broken.jpg"), "it is truncated")])
    usage = sample_selection.select_build_samples(dataset, DataLineage(), 128, 20, int8=True).usage
    assert usage == sample_selection.DataUsage(
        parity=20, calibration=48, unsampled=132, duplicates=3, skipped=1, ignored=0
    )
