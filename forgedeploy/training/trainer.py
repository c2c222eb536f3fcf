"""The training loop, with periodic validation and checkpointing."""

import math
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import cv2
from torch import Tensor
from torch.utils.data import DataLoader

from forgedeploy import models
from forgedeploy.models.checkpoint import Checkpoint
from forgedeploy.training.dataset import TrainingDataset
from forgedeploy.training.distillation import Teacher
from forgedeploy.training.distributed import DistributedContext
from forgedeploy.training.recipe import Recipe
from forgedeploy.training.run_directory import RunDirectory, TrainerState
from forgedeploy.training.time_budget import PROBE_STEPS, estimate_step_budget
from forgedeploy.training.train_step import TrainStep, get_lr_multiplier
from forgedeploy.training.validator import Validator
from forgedeploy.utils.progress import log, track_progress

SECONDS_BETWEEN_SAVES = 300
_WORKER_START_METHOD = "fork" if sys.platform == "linux" else None
"""Python's default methods import `__main__` in each worker, which reruns a script that has no `__main__` guard."""


def _disable_opencv_threads(_: int) -> None:
    """Prevent oversubscription: there is one worker per core, and OpenCV would start one thread per core in each."""
    cv2.setNumThreads(0)


class Trainer:
    """Trains the network of `checkpoint` on `dataset`, resuming from any saved state in `run_directory`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        recipe: Recipe,
        dataset: TrainingDataset,
        distributed: DistributedContext,
        run_directory: RunDirectory,
        teacher: Teacher | None = None,
    ) -> None:
        self._checkpoint, self._recipe, self._dataset = checkpoint, recipe, dataset
        self._distributed, self._run_directory = distributed, run_directory
        self._steps_per_epoch = math.ceil(dataset.epoch_length / recipe.batch_size)
        self.train_step = TrainStep(checkpoint.network, checkpoint.card.preprocessing, recipe, distributed, teacher)
        self.state = TrainerState(min(recipe.epochs * self._steps_per_epoch, recipe.max_steps or 2**62))
        self._is_resumed = run_directory.can_resume
        if saved_state := run_directory.load():
            self.state = saved_state[0]
            self.train_step.load_state(saved_state[1])
            log.info("Resuming after step %d of %d.", self.state.step, self.state.steps)

    def _iter_batches(self, start_step: int, stop_step: int) -> Iterator[list[Tensor]]:
        """Return an iterator over this process's shard of each batch from `start_step` up to `stop_step`."""
        batch_size, distributed = self._recipe.batch_size, self._distributed
        batch_indices = (
            range(step * batch_size + distributed.rank, (step + 1) * batch_size, distributed.world_size)
            for step in range(start_step, stop_step)
        )
        worker_count = distributed.get_loader_worker_count()
        options: dict[str, Any] = {
            "num_workers": worker_count,
            "worker_init_fn": _disable_opencv_threads,
            "multiprocessing_context": _WORKER_START_METHOD if worker_count else None,
            "pin_memory": distributed.device.type == "cuda",
        }
        return iter(DataLoader(self._dataset, batch_sampler=batch_indices, **options))  # type: ignore[arg-type]

    def run_training(self, validator: Validator | None, validation_image_count: int) -> None:
        """Run the remaining steps. Only the main process passes a `validator`, and only it validates and saves.

        `validation_image_count` is used to estimate how much of `recipe.minutes` validation takes.
        """
        state, recipe = self.state, self._recipe
        if recipe.minutes and not self._is_resumed:
            probe_batches = self._iter_batches(0, PROBE_STEPS)
            step_budget = estimate_step_budget(
                self.train_step, probe_batches, recipe, self._steps_per_epoch, validation_image_count
            )
            state.steps = min(state.steps, self._distributed.broadcast(step_budget))
            log.info("%d steps fit in %.3g minutes.", state.steps, recipe.minutes)
        validation_interval = (
            math.ceil(state.steps / recipe.validations) if recipe.validations else self._steps_per_epoch
        )
        if validator and not self._is_resumed:  # Ensure that a checkpoint never exists without a resume state.
            self._run_directory.save(state, self.train_step.get_state())
        last_save_time = step_start_time = time.perf_counter()
        for batch in track_progress(self._iter_batches(state.step, state.steps), "Training", state.steps - state.step):
            load_end_time = time.perf_counter()
            lr_multiplier = get_lr_multiplier(recipe, state.step, state.steps, self._steps_per_epoch)
            loss = self.train_step.step(batch, state.step, lr_multiplier)
            state.step += 1
            if validator:
                now = time.perf_counter()
                validator.record_scalars(
                    state.step,
                    loss=loss,
                    learning_rate=recipe.learning_rate * lr_multiplier,
                    load_seconds=load_end_time - step_start_time,
                    step_seconds=now - step_start_time,
                )
                should_validate = state.step % validation_interval == 0 or state.step == state.steps
                if should_validate:
                    self._validate(validator, self.train_step.eval_network)
                if should_validate or now - last_save_time > SECONDS_BETWEEN_SAVES:
                    self._run_directory.save(state, self.train_step.get_state())
                    last_save_time = now
            step_start_time = time.perf_counter()
        if validator:
            best_checkpoint = Checkpoint.load(self._run_directory.best_checkpoint_path)
            best_checkpoint.network.to(self._distributed.device)
            self._save_best_checkpoint(
                replace(
                    best_checkpoint, card=validator.measure_test_rates(best_checkpoint.network, best_checkpoint.card)
                )
            )
            self._run_directory.end()
        self._distributed.wait_for_all_ranks()  # torchrun on another machine waits only 5 minutes for rank 0 to exit.

    def _save_best_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._run_directory.save_best(checkpoint.to_bytes(half=self._recipe.stored == "fp16"))

    def _validate(self, validator: Validator, network: models.Network) -> None:
        """Validate `network`, and save it as the best checkpoint if its score is at least the best so far."""
        metrics, metadata, lineage = validator.validate(
            network, self._checkpoint.card, self._checkpoint.lineage, self.state.step
        )
        if (
            selection_score := metrics.get("pixel_f1", 0.0) + bool(self._recipe.image) * metrics.get("image_auc", 0.0)
        ) >= self.state.best:
            self.state.best = selection_score
            recipe = asdict(self._recipe) | {
                key: Path(getattr(self._recipe, key)).name for key in ("pretrained", "objects")
            }
            training_record = {
                "recipe": recipe,
                "step": self.state.step,
                "steps": self.state.steps,
                "validation": metrics,
            }
            self._save_best_checkpoint(
                replace(self._checkpoint, network=network, card=metadata, training=training_record, lineage=lineage)
            )
