"""The `train` command trains a network on images and masks, and writes a checkpoint."""

from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from forgedeploy.data.formats import DataPaths, read_dataset
from forgedeploy.data.splits import extend_lineage, split_samples
from forgedeploy.errors import TrainingError, UsageError
from forgedeploy.evaluation.threshold_calibration import get_min_calibration_size
from forgedeploy.loading import STARTER_FILE, open_checkpoint
from forgedeploy.metadata import STARTER_NAME
from forgedeploy.training.dataset import TrainingDataset
from forgedeploy.training.distributed import init_distributed
from forgedeploy.training.initialization import create_initial_checkpoint, get_default_scaling
from forgedeploy.training.recipe import load_recipe
from forgedeploy.training.run_directory import RunDirectory
from forgedeploy.training.trainer import Trainer
from forgedeploy.training.validator import Validator
from forgedeploy.utils.files import StrPath, hash_json
from forgedeploy.utils.progress import log

_IMAGE_LOSS_WEIGHT = 0.2


def train(
    model: str,
    data: DataPaths,
    out: StrPath,
    recipe: StrPath = "paper",
    *,
    init: StrPath | None = None,
    resume: bool = False,
    group_by: str | None = None,
    device: str | None = None,
    **overrides: Any,
) -> Path:
    """Train the network `model` on `data` in the run directory `out`, and return the best checkpoint's path.

    The best checkpoint is selected on the validation split. `overrides` are recipe keys, such as `epochs=3`. `init` is
    a checkpoint to fine-tune.
    """
    if overrides.get("epochs") or overrides.get("max_steps"):  # These override the recipe's time limit.
        overrides["minutes"] = overrides.get("minutes") or 0.0
    resolved_recipe, run_directory = load_recipe(model, recipe, **overrides), RunDirectory(Path(out))
    get_min_calibration_size(resolved_recipe.false_alarm_rate)
    with ExitStack() as stack:
        distributed = stack.enter_context(init_distributed(device))
        if resolved_recipe.batch_size % distributed.world_size:
            raise UsageError(
                f"The batch size {resolved_recipe.batch_size} is not divisible by the world size "
                f"{distributed.world_size}. Change --batch-size."
            )
        if distributed.is_main_process:
            stack.enter_context(run_directory.lock(resume))
        dataset = read_dataset(data, group_by=group_by)
        if not resolved_recipe.image and any(sample.forged and not sample.mask for sample in dataset.samples):
            log.warning(
                "Some forgeries have a label and no mask, so the image-level loss is enabled: image = %g.",
                _IMAGE_LOSS_WEIGHT,
            )
            resolved_recipe = replace(resolved_recipe, image=_IMAGE_LOSS_WEIGHT)
        if init is None and resolved_recipe.pretrained == STARTER_NAME and not resolved_recipe.needs_checkpoint:
            log.info("Starting from the starter's weights.")
            init = STARTER_FILE
        init_checkpoint = None if init is None else open_checkpoint(init)
        scaling = resolved_recipe.scaling
        if scaling is None and get_default_scaling(init_checkpoint) != "area":
            scaling = (run_directory.read_settings() or {}).get("scaling")  # A resumed run keeps its scaling.
        checkpoint = create_initial_checkpoint(model, replace(resolved_recipe, scaling=scaling), init_checkpoint)
        splits = split_samples(
            dataset.samples,
            resolved_recipe.validation,
            resolved_recipe.test,
            resolved_recipe.seed,
            checkpoint.lineage,
        )
        if not splits.validation:
            raise TrainingError(
                "The validation split is empty. --data needs at least two source images that the model was not "
                "trained on. Near-duplicates count as one source image."
            )
        settings = {
            "model": model,
            **asdict(resolved_recipe),
            "init": checkpoint.identity,
            "data": hash_json([[[sample.digest, sample.forged_fraction] for sample in split] for split in splits]),
        }
        if resolved_recipe.scaling is None:
            del settings["scaling"]
        run_directory.check_same_settings(settings)
        resolved_recipe = replace(resolved_recipe, scaling=checkpoint.card.preprocessing.scaling)
        settings["scaling"] = resolved_recipe.scaling
        if run_directory.is_finished():
            log.info("The run in %s has already finished.", run_directory.path)
            return run_directory.best_checkpoint_path
        checkpoint.lineage = extend_lineage(checkpoint.lineage, splits)
        trainer = Trainer(
            checkpoint,
            resolved_recipe,
            TrainingDataset(splits.train, resolved_recipe, checkpoint.card.preprocessing),
            distributed,
            run_directory,
        )
        distributed.wait_for_all_ranks()  # Every rank reads the run directory before rank 0 writes to it.
        if not distributed.is_main_process:
            trainer.run_training(None, 0)
            return run_directory.best_checkpoint_path
        run_directory.begin(settings, splits)
        log.info(
            "Training %s on %s in %s: %d images, %d for validation, %d for testing.",
            model,
            distributed.device,
            trainer.train_step.precision,
            *map(len, splits),
        )
        validator = Validator(
            run_directory.path,
            splits,
            trainer.state.step,
            resolved_recipe.false_alarm_rate,
            dataset.describe_origin(resolved_recipe.origin),
        )
        trainer.run_training(validator, len(splits.validation))
    return run_directory.best_checkpoint_path
