"""Pruning of a trained network into the student that distillation starts from."""

import copy
import time
from collections.abc import Iterator
from dataclasses import asdict, replace

import numpy as np
from torch import Tensor, nn
from torch.utils.data import default_collate

from forgedeploy import models
from forgedeploy.compression import dfst_unet_pruning, fltnet_pruning
from forgedeploy.errors import UsageError
from forgedeploy.models.checkpoint import Checkpoint
from forgedeploy.models.dfst_unet import DfstUnet
from forgedeploy.models.fltnet import FltNet
from forgedeploy.training.dataset import TrainingDataset
from forgedeploy.training.distillation import Teacher
from forgedeploy.training.distributed import DistributedContext
from forgedeploy.training.recipe import Recipe
from forgedeploy.training.train_step import TrainStep, create_autocast
from forgedeploy.utils.progress import log

_MAX_ROUNDS, _SECONDS_PER_ROUND = 8, 60
_IMPORTANCE_TIME_FRACTION = 0.3
"""The fraction of a round spent estimating importance. The remainder is spent on recovery fine-tuning."""
_RECOVERY_LR_MULTIPLIER, _WARMUP_STEPS = 0.5, 8
_FIRST_SAMPLE_INDEX = 1 << 30


class Pruner:
    """Prunes copies of the `original` checkpoint's network, and provides the `teacher` for distillation."""

    def __init__(
        self, original: Checkpoint, dataset: TrainingDataset, recipe: Recipe, distributed: DistributedContext
    ) -> None:
        if not isinstance(original.network, DfstUnet | FltNet):
            raise UsageError(f"Cannot prune model {original.card.model}. Use a DFST-UNet or FLTNet checkpoint.")
        self._original, self._dataset, self._recipe, self._distributed = original, dataset, recipe, distributed
        self._next_index = _FIRST_SAMPLE_INDEX
        teacher_network = copy.deepcopy(original.network).to(distributed.device)
        if isinstance(teacher_network, DfstUnet):
            dfst_unet_pruning.reduce_keys(teacher_network, self._predict, self._load_batch()[0], lossless_only=True)
        self.teacher = Teacher(teacher_network)

    def _load_batch(self) -> list[Tensor]:
        start_index, self._next_index = self._next_index, self._next_index + self._recipe.batch_size
        return list(default_collate([self._dataset[index] for index in range(start_index, self._next_index)]))

    def _iter_batches(self, duration_seconds: float) -> Iterator[list[Tensor]]:
        """Yield batches for `duration_seconds`, and always at least one."""
        deadline = time.monotonic() + duration_seconds
        yield self._load_batch()
        while time.monotonic() < deadline:
            yield self._load_batch()

    def _predict(self, network: nn.Module, input_batch: Tensor) -> Tensor:
        x = models.normalize_input(input_batch.to(self._distributed.device), self._original.card.preprocessing)
        with create_autocast(self._recipe, self._distributed.device):
            return network(x).float()

    def prune(self, time_ratio: float, size_ratio: float, duration_seconds: float) -> Checkpoint:
        """Return a checkpoint pruned to `time_ratio` of the original latency and `size_ratio` of its parameters.

        `duration_seconds` is the time budget for DFST-UNet's pruning rounds.
        """
        network = copy.deepcopy(self.teacher.network)
        if isinstance(network, DfstUnet):
            self._prune_in_rounds(network, np.array([time_ratio, size_ratio]), duration_seconds)
        elif isinstance(network, FltNet):
            network = fltnet_pruning.prune_channels(network, min(time_ratio, size_ratio))
        metadata = replace(self._original.card, architecture=asdict(network.config))
        return replace(self._original, network=network.eval(), card=metadata)

    def _prune_in_rounds(self, network: DfstUnet, target_ratios: np.ndarray, duration_seconds: float) -> None:
        """Prune `network` to `target_ratios` gradually, since a branch's importance depends on which others remain."""
        cost_model, round_count = (
            dfst_unet_pruning.CostModel(network),
            int(np.clip(duration_seconds / _SECONDS_PER_ROUND, 1, _MAX_ROUNDS)),
        )
        dfst_unet_pruning.reduce_keys(network, self._predict, self._load_batch()[0], lossless_only=False)
        recipe, preprocessing = replace(self._recipe, average=0.0), self._original.card.preprocessing
        for round_number in range(1, round_count + 1):
            input_batches = (
                batch[0] for batch in self._iter_batches(_IMPORTANCE_TIME_FRACTION * duration_seconds / round_count)
            )
            dfst_unet_pruning.prune(
                network, cost_model, target_ratios ** (round_number / round_count), self._predict, input_batches
            )
            log.info(
                "Pruning, round %d of %d: %.0f%% of the time, %.0f%% of the size.",
                round_number,
                round_count,
                *100 * cost_model.compute_cost_ratios(network),
            )
            if round_number < round_count:
                train_step = TrainStep(network, preprocessing, recipe, self._distributed, self.teacher)
                for step, batch in enumerate(
                    self._iter_batches((1 - _IMPORTANCE_TIME_FRACTION) * duration_seconds / round_count)
                ):
                    train_step.step(batch, step, _RECOVERY_LR_MULTIPLIER * min(1, (step + 1) / _WARMUP_STEPS))
