"""This package finds copy-moves: regions of an image that were pasted from elsewhere in the same image.

The stages are keypoints, matching, alignment, segmentation, evidence and scoring, and `detector` runs them.
"""

from forgedeploy.copy_move.detector import WORKING_SIZE, CopyMove, find_copy_moves
from forgedeploy.copy_move.scoring import DEFAULT_THRESHOLD

__all__ = ["DEFAULT_THRESHOLD", "WORKING_SIZE", "CopyMove", "find_copy_moves"]
