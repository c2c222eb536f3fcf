"""Test the metrics against scikit-learn and SciPy, and the fitted threshold against its target rate."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sklearn_metrics

from forgedeploy.evaluation import metrics
from forgedeploy.evaluation.threshold_calibration import fit_threshold


@pytest.mark.parametrize("seed", range(6))
def test_pixel_scores_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    ground_truth = rng.random((40, 50)) < rng.uniform(0.02, 0.8)
    probability = (
        (rng.random(ground_truth.shape) * 0.8 + 0.2 * ground_truth).round(seed % 3 + 1).astype(np.float32)
    )  # Has ties.
    labels, predictions = ground_truth.ravel(), probability.ravel() > 0.5
    binary_metrics = (
        sklearn_metrics.f1_score,
        sklearn_metrics.jaccard_score,
        sklearn_metrics.precision_score,
        sklearn_metrics.recall_score,
        sklearn_metrics.accuracy_score,
    )
    expected = [
        *(metric(labels, predictions) for metric in binary_metrics),
        sklearn_metrics.roc_auc_score(labels, probability.ravel()),
    ]
    assert metrics.compute_pixel_scores(probability, ground_truth) == pytest.approx(expected)
    false_positive_rates, true_positive_rates, _ = sklearn_metrics.roc_curve(
        labels, probability.ravel(), drop_intermediate=False
    )
    rates = np.array([0, 0.05, 0.5, 1])
    assert metrics.compute_roc(probability[ground_truth], probability[~ground_truth], rates) == pytest.approx(
        [true_positive_rates[false_positive_rates <= rate].max() for rate in rates]
    )


def test_pixel_scores_do_not_invert_probability_map():
    ground_truth = np.eye(4, dtype=bool)
    scores = metrics.compute_pixel_scores(1 - ground_truth.astype(np.float32), ground_truth)
    assert (scores.f1, scores.auc) == (0, 0)


def test_confidence_intervals_match_reference_values():
    rate = metrics.compute_rate([True] * 3 + [False] * 60)
    assert (rate.low, rate.high) == pytest.approx(stats.binomtest(3, 63).proportion_ci(method="wilson"))
    values = list(np.random.default_rng(0).normal(size=400))
    low, high = metrics.compute_mean_interval(values)
    assert high - low == pytest.approx(2 * 1.96 / 20, rel=0.15) and metrics.compute_mean_interval(values[::-1]) == (
        low,
        high,
    )


@pytest.mark.parametrize("count", [40, 59, 200])
def test_fitted_threshold_meets_target_false_alarm_rate(count):
    rng = np.random.default_rng(0)
    actual_rate = np.mean([1 - fit_threshold(list(rng.random(count)), 0.05, "").threshold for _ in range(1500)])
    assert 0.045 < actual_rate < 0.052
    assert fit_threshold([0.1] * 39, 0.05, "").classify(1.0) is None
