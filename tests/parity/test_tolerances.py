"""Test the parity tolerances and the count of flipped verdicts."""

import numpy as np
import pytest

from forgedeploy.metadata import DecisionThreshold
from forgedeploy.parity.comparator import ParityComparator, _Prediction
from forgedeploy.parity.tolerances import ParityMetrics, Tolerances
from forgedeploy.parity.verifier import read_stored_tolerances
from forgedeploy.runtime.bundle import Bundle
from forgedeploy.runtime.precisions import PRECISIONS
from tests.helpers import ROOT


def test_default_tolerances_report_violated_metrics():
    def list_violated_metrics(precision, **overrides):
        defaults = {"photos": 24, "max_error": 0, "mean_error": 0, "flipped_pixels": 0, "f1_change": 0, "auc_change": 0}
        return [
            violation.split()[0]
            for violation in ParityMetrics(**defaults | overrides).list_violations(
                Tolerances(**PRECISIONS[precision].tolerances)
            )
        ]

    assert list_violated_metrics("fp32", max_error=1.1e-4) == ["max_error"]
    assert list_violated_metrics("fp16", flipped_pixels=0.0021, f1_change=-0.0021) == ["flipped_pixels", "f1_loss"]
    assert list_violated_metrics("int8", auc_change=-0.0051, flipped_verdicts=1) == ["auc_loss", "flipped_verdicts"]
    assert list_violated_metrics("int8", flipped_pixels=0.0049, f1_change=0.1, flipped_verdicts=0) == []
    for precision in PRECISIONS:
        assert list_violated_metrics(precision, photos=10_000, flipped_verdicts=1) == ["flipped_verdicts"]


@pytest.mark.parametrize(
    ("precision", "reference_score", "backend_score", "expected_flip_count"),
    [
        ("fp32", 0.9, 0.90009, 0),
        ("fp32", 0.89994, 0.90006, 1),  # Each score is within the tolerance of the threshold, but not of the other.
        ("fp16", 0.891, 0.909, 0),
        ("fp16", 0.889, 0.911, 1),
        ("fp16", 0.95, 0.9, 1),
        ("int8", 0.929, 0.871, 0),
        ("int8", 0.931, 0.869, 1),
        ("int8", 0.1, 0.8, 0),
    ],
)
def test_verdict_flips_only_if_score_crosses_threshold_by_more_than_tolerance(
    precision, reference_score, backend_score, expected_flip_count
):
    comparator = ParityComparator.__new__(ParityComparator)
    comparator._expected = [_Prediction(np.zeros(1), reference_score, None, 0)]
    score_tolerance = PRECISIONS[precision].score_tolerance
    flip_count = comparator.count_flipped_verdicts([backend_score], DecisionThreshold(0.9), score_tolerance)
    assert flip_count == expected_flip_count


@pytest.mark.parametrize("version", ["1", "2"])
def test_previous_default_for_flipped_verdicts_is_not_read_from_stored_bundles(version):
    bundle = Bundle.open(ROOT / "tests" / "formats" / version / "bundle")
    settings = bundle.report["gate"]
    assert settings["limits"]["flipped_verdicts"] == 0.1
    assert read_stored_tolerances(bundle) == Tolerances(max_error=1e-4, flipped_verdicts=0)
    settings["limits"]["flipped_verdicts"] = 0.25
    assert read_stored_tolerances(bundle).flipped_verdicts == 0.25
