"""The training loss: a weighted sum of both papers' losses, an edge loss and an image-level loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from forgedeploy.runtime import score
from forgedeploy.training.recipe import Recipe

FOCAL_GAMMA = 2
FOCAL_BETA = 0.73
_EDGE_BAND_WIDTH = 7


def compute_dice_loss(probability: Tensor, target: Tensor) -> Tensor:
    """Return the mean per-image Dice loss of `probability`. An all-zero `target` adds a constant and no gradient."""
    pixel_dims = 1, 2, 3
    return (1 - 2 * (probability * target).sum(pixel_dims) / ((probability + target).sum(pixel_dims) + 1e-6)).mean()


def compute_focal_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Return the focal loss of `logits` from equation 8 of the FLTNet paper, where β weights only forged pixels."""
    probability = logits.sigmoid()
    positive_term = FOCAL_BETA * target * (1 - probability) ** FOCAL_GAMMA * F.logsigmoid(logits)
    return -(positive_term + (1 - target) * probability**FOCAL_GAMMA * F.logsigmoid(-logits)).mean()


def compute_edge_loss(cross_entropy: Tensor, target: Tensor) -> Tensor:
    """Return the mean of the per-pixel `cross_entropy` in a band along the boundary of each mask in `target`."""
    local_mean = F.avg_pool2d(target, _EDGE_BAND_WIDTH, 1, _EDGE_BAND_WIDTH // 2, count_include_pad=False)
    band = ((local_mean > 0.01) & (local_mean < 0.99)).float()
    return ((cross_entropy * band).sum((1, 2, 3)) / band.sum((1, 2, 3)).clamp(min=1)).mean()


def pool_logits(logits: Tensor) -> Tensor:
    """Pool the pixel `logits` to the [batch] logits of the image scores."""
    flat_logits = logits.flatten(1)
    return (
        flat_logits.topk(score.get_top_k_count(flat_logits.shape[1]), sorted=False).values.mean(1) / score.TEMPERATURE
    )


def compute_image_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Return the cross-entropy between the image scores of `logits` and the image-level labels of `target`."""
    image_logits = pool_logits(logits)
    return F.binary_cross_entropy_with_logits(image_logits, (target.flatten(1).amax(1) > 0.5).to(image_logits))


def _compute_pixel_loss(logits: Tensor, target: Tensor, recipe: Recipe) -> Tensor:
    positive_weight = logits.new_tensor(recipe.forged_weight)
    cross_entropy = F.binary_cross_entropy_with_logits(logits, target, reduction="none", pos_weight=positive_weight)
    loss = recipe.bce * cross_entropy.mean() + recipe.dice * compute_dice_loss(torch.sigmoid(logits), target)
    if recipe.focal:
        loss = loss + recipe.focal * compute_focal_loss(logits, target)
    if recipe.edge:
        loss = loss + recipe.edge * compute_edge_loss(cross_entropy, target)
    return loss


def compute_total_loss(logits: Tensor, target: Tensor, is_mask_known: Tensor, recipe: Recipe) -> Tensor:
    """Return the scalar loss with the weights in `recipe`. `logits` and `target` are float32 [batch, 1, size, size].

    Images for which the bool [batch] `is_mask_known` is False contribute only to the image-level loss.
    """
    loss = recipe.image * compute_image_loss(logits, target) if recipe.image else logits.new_zeros(())
    return (
        loss + _compute_pixel_loss(logits[is_mask_known], target[is_mask_known], recipe) * is_mask_known.float().mean()
        if is_mask_known.any()
        else loss
    )
