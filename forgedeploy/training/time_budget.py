"""Estimation of the number of training steps that fit in `Recipe.minutes`."""

import itertools
import statistics
import time
from collections.abc import Iterable, Sequence

from torch import Tensor

from forgedeploy.training.recipe import Recipe
from forgedeploy.training.train_step import TrainStep

PROBE_STEPS = 12
_VALIDATION_COST_RATIO = 0.5  # The time per validation image, relative to the time per training example.


def estimate_step_budget(
    train_step: TrainStep,
    batches: Iterable[Sequence[Tensor]],
    recipe: Recipe,
    steps_per_epoch: int,
    validation_image_count: int,
) -> int:
    """Time `train_step` on `batches`, restore its state, and return the number of steps that fit in `recipe.minutes`.

    This fixes the learning rate schedule before training starts. The budget allows for the validation runs.
    """
    initial_state = {name: value.clone() for name, value in train_step.get_state().items()}
    timestamps = []
    for step, batch in enumerate(batches):
        train_step.step(batch, step, 0.0)
        timestamps.append(time.perf_counter())
    train_step.load_state(initial_state)
    step_seconds = statistics.median(end - start for start, end in itertools.pairwise(timestamps[2:]))
    validation_cost = validation_image_count * _VALIDATION_COST_RATIO / recipe.batch_size
    available_steps = recipe.minutes * 60 / step_seconds - PROBE_STEPS
    step_budget = (
        available_steps - validation_cost * recipe.validations
        if recipe.validations
        else available_steps / (1 + validation_cost / steps_per_epoch)
    )
    return max(1, int(step_budget))
