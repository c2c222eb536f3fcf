"""Combine the evidence of a copy-move into one score, by logistic regression.

`python -m benchmarks.copy_move PHOTOS --half steering --fit` prints these constants. Refit after any change.
"""

import numpy as np

from forgedeploy.copy_move.evidence import CopyEvidence

_WEIGHTS = CopyEvidence(
    log_area=0.97,
    texture_agreement=0.42,
    shading_error=-1.79,
    boundary_contrast=0.59,
    distinctiveness=1.69,
    lattice_correlation=-2.33,
    symmetry=-0.8,
    dominant_tone_fraction=-4.66,
    constant_fraction=-1.85,
)
_INTERCEPT = -9.57
DEFAULT_THRESHOLD = 0.42
"""The score that 2% of the authentic images of the fit exceed."""


def compute_score(evidence: CopyEvidence) -> float:
    """Return a score from 0 to 1 that rises with the probability that `evidence` is of a true copy."""
    return float(1 / (1 + np.exp(-_INTERCEPT - np.dot(_WEIGHTS, evidence))))
