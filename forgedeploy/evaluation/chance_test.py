"""Withhold the verdicts of a model whose image scores do not separate forgeries from authentic images."""

from collections.abc import Sequence

import numpy as np

from forgedeploy.evaluation.metrics import compute_auc, compute_auc_margin
from forgedeploy.evaluation.scoring import SampleResult, split_image_scores
from forgedeploy.metadata import DecisionThreshold

_CHANCE_AUC, _USEFUL_AUC = 0.5, 0.7
_REASON_PREFIX = "the model's scores cannot be distinguished from chance"


def apply_chance_test(
    candidate: DecisionThreshold,
    results: Sequence[SampleResult],
    previous: DecisionThreshold,
    origin: str,
    require_evidence: bool = False,
) -> DecisionThreshold:
    """Return `candidate`, or a `DecisionThreshold` that gives no verdicts if the model may be at chance.

    The model passes if the 95% interval of the image AUC of `results` lies above 0.5, and otherwise fails if the
    interval lies below `_USEFUL_AUC`. Any other outcome is inconclusive, and fails only if `previous`, the model's
    threshold so far, had failed or if `require_evidence` is set. `origin` describes the images.
    """
    if previous.is_at_chance:  # Generated forgeries are too easy to overturn a failure on the user's forgeries.
        results = [result for result in results if not result.sample.is_generated_image]
    forged_scores, authentic_scores = split_image_scores(results)
    measurement = f"{len(forged_scores)} forged and {len(authentic_scores)} authentic images {origin}"
    is_conclusive = False
    if (auc := compute_auc(np.array(forged_scores), np.array(authentic_scores))) is not None:
        margin = compute_auc_margin(len(forged_scores), len(authentic_scores))
        if auc - margin > _CHANCE_AUC:
            return candidate
        is_conclusive = auc + margin < _USEFUL_AUC
        interval = f"95% interval {max(0, auc - margin):.2f} to {min(1, auc + margin):.2f}"
        measurement = f"image AUC {auc:.2f} ({interval}) on {measurement}"
    if is_conclusive:
        reason = f"{_REASON_PREFIX}: {measurement}; train it for longer, or on more images of that kind"
    elif previous.is_at_chance:
        reason = str(previous.reason)
    elif require_evidence:
        reason = f"{_REASON_PREFIX}: {measurement}; run `forgedeploy calibrate` on a dataset with more forgeries"
    else:
        return candidate
    return DecisionThreshold(
        target_false_alarm_rate=candidate.target_false_alarm_rate, reason=reason, is_at_chance=True
    )
