"""Tests of the CASIA benchmark's metrics."""

from benchmarks.casia import compute_detection_rate
from forgedeploy.data.eval_samples import EvalSample
from forgedeploy.evaluation.scoring import SampleResult


def test_detection_rate_ignores_model_threshold():
    def make_flagged_results(forged, scores):
        return [SampleResult(EvalSample("image", forged, None), score, True, (1, 1)) for score in scores]

    authentic = make_flagged_results(False, [percent / 100 for percent in range(1, 100)])
    detection_rate = compute_detection_rate(0.05, authentic + make_flagged_results(True, [0.5, 0.9, 0.945, 0.955]))
    assert (detection_rate.value, detection_rate.photos) == (0.25, 4)
