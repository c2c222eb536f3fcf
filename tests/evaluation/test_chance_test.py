"""Test that a model at chance gives no verdicts, after training and after later calibration."""

from dataclasses import replace

import numpy as np
import pytest

import forgedeploy
from forgedeploy.data.eval_samples import EvalSample
from forgedeploy.data.formats import read_dataset
from forgedeploy.evaluation.chance_test import apply_chance_test
from forgedeploy.evaluation.scoring import SampleResult
from forgedeploy.evaluation.threshold_calibration import CalibrationSplit, calibrate_threshold
from forgedeploy.metadata import DecisionThreshold
from tests.helpers import make_image, save_image

FITTED, UNSET = DecisionThreshold(0.5, photos=100, reason=None), DecisionThreshold()


def make_results(forged_scores, authentic_scores, is_generated=False):
    return [
        SampleResult(EvalSample("", forged, None, is_generated_image=forged and is_generated), score, None, (1, 1))
        for forged, scores in ((True, forged_scores), (False, authentic_scores))
        for score in scores
    ]


def make_results_with_auc(auc, forged_count, is_generated=False):
    return make_results([auc] * forged_count, np.linspace(0.005, 0.995, 100), is_generated)


@pytest.mark.parametrize(
    ("auc", "forged_count", "passes_training", "passes_calibration", "overturns_failure"),
    [
        (0.51, 60, False, False, False),
        (0.2, 60, False, False, False),
        (0.65, 60, True, True, True),
        (0.65, 5, False, True, False),
        (0.99, 5, True, True, True),
        (0.99, 1, False, True, False),
        (0.99, 0, False, True, False),
    ],
)
def test_outcome_depends_on_auc_and_forgery_count(
    auc, forged_count, passes_training, passes_calibration, overturns_failure
):
    results = make_results_with_auc(auc, forged_count)
    withheld = apply_chance_test(FITTED, make_results_with_auc(0.5, 60), UNSET, "")
    outcomes = [
        apply_chance_test(FITTED, results, UNSET, "", require_evidence=True),
        apply_chance_test(FITTED, results, FITTED, ""),
        apply_chance_test(FITTED, results, withheld, ""),
    ]
    assert [outcome == FITTED for outcome in outcomes] == [passes_training, passes_calibration, overturns_failure]
    assert all(outcome == FITTED or (outcome.is_at_chance and outcome.classify(1.0) is None) for outcome in outcomes)


def test_generated_forgeries_do_not_overturn_failure():
    withheld = apply_chance_test(FITTED, make_results_with_auc(0.51, 60), UNSET, "in the test")
    assert "AUC 0.51 (95% interval 0.42 to 0.60) on 60 forged and 100 authentic images in the test" in str(withheld)
    assert apply_chance_test(FITTED, make_results_with_auc(0.99, 60, is_generated=True), withheld, "") == withheld


@pytest.mark.parametrize("forged_count", [3, 60])
def test_random_scores_rarely_pass(forged_count):
    rng = np.random.default_rng(0)
    outcomes = [
        apply_chance_test(FITTED, make_results(rng.random(forged_count), rng.random(40)), UNSET, "", True) == FITTED
        for _ in range(400)
    ]
    assert np.mean(outcomes) < 0.045


def test_model_trained_on_arbitrary_labels_gives_no_verdicts_even_after_calibration(tmp_path):
    data = tmp_path / "data"
    for index in range(32):
        save_image(data / "authentic" / f"a{index}.png", make_image(index, 64, 64))
        save_image(data / "images" / f"f{index}.png", make_image(100 + index, 64, 64))
        save_image(data / "masks" / f"f{index}.png", np.tri(64, dtype=bool))
    settings = {"architecture": {"size": 56, "heads": [1, 2]}, "max_steps": 1, "batch_size": 2, "validation": 0.75}
    path = forgedeploy.train("dfst-unet-small", data, tmp_path / "run", false_alarm_rate=0.25, device="cpu", **settings)
    with forgedeploy.load(path, "pytorch") as localizer:
        assert localizer.locate(make_image()).forged is None and localizer.card.verdict.is_at_chance
        authentic_samples = [sample for sample in read_dataset(data).samples if not sample.forged]
        threshold, lineage = calibrate_threshold(localizer, CalibrationSplit(authentic_samples, []), 0.2, "")
        assert threshold == replace(localizer.card.verdict, target_false_alarm_rate=0.2) and not lineage.threshold
