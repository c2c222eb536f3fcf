"""Knowledge distillation on the output maps, the image score and the intermediate features of equal shape."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forgedeploy.models import Network
from forgedeploy.training.losses import compute_dice_loss, pool_logits

_FEATURE_LOSS_WEIGHT, _SCORE_LOSS_WEIGHT, _DICE_LOSS_WEIGHT = 1.0, 0.2, 0.3
_CAPTURED_MODULES = "fuse", "decoder"


@contextmanager
def capture_features(network: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Yield a dict that collects, by module name, the output of each fusion and decoder stage run in the context."""
    features: dict[str, Tensor] = {}
    with ExitStack() as hooks:
        for name, module in network.named_modules():
            if name.rpartition(".")[0] in _CAPTURED_MODULES:
                hook = module.register_forward_hook(lambda _, __, output, name=name: features.update({name: output}))  # type: ignore[misc]
                hooks.enter_context(hook)
        yield features


class Teacher:
    """A network in evaluation mode whose outputs are the targets for a student."""

    def __init__(self, network: Network) -> None:
        self.network = network.eval()

    def compute_loss(self, x: Tensor, logits: Tensor, features: dict[str, Tensor]) -> Tensor:
        """Return the distillation loss of the student's `logits` and `features` for the normalized input batch `x`."""
        with torch.no_grad(), capture_features(self.network) as teacher_features:
            teacher_logits = self.network(x).float()
        loss = F.binary_cross_entropy_with_logits(logits, teacher_logits.sigmoid())
        loss = loss + _DICE_LOSS_WEIGHT * compute_dice_loss(logits.sigmoid(), (teacher_logits > 0).float())
        loss = loss + _SCORE_LOSS_WEIGHT * F.smooth_l1_loss(pool_logits(logits), pool_logits(teacher_logits))
        feature_losses = [
            F.mse_loss(features[name].float(), teacher_feature.float()) / teacher_feature.float().var()
            for name, teacher_feature in teacher_features.items()
            if features[name].shape == teacher_feature.shape
        ]
        return loss + _FEATURE_LOSS_WEIGHT * torch.stack(feature_losses).mean() if feature_losses else loss
