"""The `compress` command prunes a network and distills the original into it."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from forgedeploy.benchmarking.timer import measure_median_ms
from forgedeploy.compression.pruner import Pruner
from forgedeploy.data.eval_samples import add_synthetic_forgeries
from forgedeploy.data.formats import DataPaths, read_dataset
from forgedeploy.data.samples import Sample
from forgedeploy.data.splits import Split, exclude_training_samples, extend_lineage, split_samples
from forgedeploy.errors import TrainingError
from forgedeploy.evaluation import comparison
from forgedeploy.evaluation.scoring import score_samples, summarize_results
from forgedeploy.evaluation.threshold_calibration import get_min_calibration_size
from forgedeploy.loading import load, open_checkpoint, resolve_model_path
from forgedeploy.metadata import DataLineage
from forgedeploy.models.checkpoint import Checkpoint
from forgedeploy.training.dataset import TrainingDataset
from forgedeploy.training.distributed import init_distributed
from forgedeploy.training.recipe import load_recipe
from forgedeploy.training.run_directory import RunDirectory
from forgedeploy.training.trainer import Trainer
from forgedeploy.training.validator import Validator
from forgedeploy.utils.files import StrPath, hash_json
from forgedeploy.utils.progress import log
from forgedeploy.utils.validation import MAX_INTEGER, validate_range

_PRUNING_TIME_FRACTION = 0.25
"""The fraction of the time budget that is spent on pruning."""
_MIN_HELD_OUT_FRACTION, _MAX_HELD_OUT_FRACTION = 0.1, 0.3
_MAX_COMPARISON_SAMPLES = 300
_RESERVED_TIME_FRACTION, _RESERVED_SECONDS = 0.02, 60
"""The part of the time budget that is reserved for the final comparison."""


def compress(
    checkpoint: StrPath,
    data: DataPaths,
    out: StrPath,
    *,
    minutes: float = 60,
    keep_time: float = 0.45,
    keep_size: float = 0.33,
    resume: bool = False,
    group_by: str | None = None,
    seed: int = 0,
    device: str | None = None,
) -> dict[str, Any]:
    """Prune `checkpoint` to the fractions `keep_time` of its latency and `keep_size` of its parameters, then distill.

    The run is written to the directory `out` and takes about `minutes`. Return a comparison of the original and the
    compressed model on images that neither was trained on.
    """
    deadline = time.monotonic() + 60 * validate_range("--minutes", minutes, 0.001, 10**6)
    keep_fractions = (
        validate_range("--keep-time", keep_time, 0.05, 1),
        validate_range("--keep-size", keep_size, 0.05, 1),
    )
    validate_range("--seed", seed, 0, MAX_INTEGER, integer=True)
    with ExitStack() as stack:
        distributed = stack.enter_context(init_distributed(device))
        if distributed.world_size > 1:
            raise TrainingError(
                f"`compress` runs in one process, but the world size is {distributed.world_size}. "
                "Start it without torchrun."
            )
        stack.enter_context((run_directory := RunDirectory(Path(out), "compress")).lock(resume))
        original, dataset = open_checkpoint(checkpoint), read_dataset(data, allow_unlabelled=True, group_by=group_by)
        preprocessing, target_rate = original.card.preprocessing, original.card.verdict.target_false_alarm_rate
        recipe = load_recipe(
            original.card.model,
            "distil",
            seed=seed,
            false_alarm_rate=target_rate,
            native_crops=0.5 * preprocessing.tiled,
        )
        splits = _split_for_compression(dataset.samples, original.lineage, target_rate, seed)
        # A supervised loss on synthetic masks alone would only make the student diverge from the teacher.
        if not any(sample.mask for sample in splits.train):
            recipe = replace(recipe, bce=0.0, dice=0.0, edge=0.0, image=0.0)
        data_hash = hash_json([[sample.digest for sample in split] for split in splits])
        run_directory.check_same_settings(
            settings := {"checkpoint": original.identity, "minutes": minutes, "keep": keep_fractions, "data": data_hash}
        )
        if not run_directory.is_finished():
            run_directory.begin(settings, splits)
            training_dataset = TrainingDataset(splits.train, recipe, preprocessing)
            pruner = Pruner(original, training_dataset, recipe, distributed)
            if not run_directory.initial_checkpoint_path.exists():
                run_directory.save_initial_checkpoint(
                    pruner.prune(*keep_fractions, _PRUNING_TIME_FRACTION * 60 * minutes).to_bytes()
                )
            student = Checkpoint.load(run_directory.initial_checkpoint_path)
            student.lineage = extend_lineage(original.lineage, splits)
            remaining_seconds = (
                deadline
                - time.monotonic()
                - min(_RESERVED_SECONDS, 15 * minutes)
                - _RESERVED_TIME_FRACTION * 60 * minutes
            )
            trainer = Trainer(
                student,
                replace(recipe, minutes=max(remaining_seconds, 0.01) / 60),
                training_dataset,
                distributed,
                run_directory,
                pruner.teacher,
            )
            log.info(
                "Distilling on %d images, with %d for threshold calibration and %d for testing.", *map(len, splits)
            )
            trainer.run_training(
                Validator(run_directory.path, splits, trainer.state.step, target_rate, dataset.describe_origin()),
                len(splits.validation) + len(splits.test),
            )
    return _compare_checkpoints(
        resolve_model_path(checkpoint),
        run_directory.best_checkpoint_path,
        splits.test[:_MAX_COMPARISON_SAMPLES],
        dataset.describe_origin(),
    )


def _split_for_compression(samples: Sequence[Sample], lineage: DataLineage, target_rate: float, seed: int) -> Split:
    """Split `samples`, drawing the validation and test sets from images outside `lineage.trained`.

    Each set is large enough to fit a threshold for `target_rate`, if `_MAX_HELD_OUT_FRACTION` allows that.
    """
    unseen_samples, authentic_count = (
        exclude_training_samples(samples, lineage),
        sum(not sample.forged for sample in samples),
    )
    held_out_fraction = (
        np.clip(
            1.1 * get_min_calibration_size(target_rate) / max(1, authentic_count),
            _MIN_HELD_OUT_FRACTION,
            _MAX_HELD_OUT_FRACTION,
        )
        * len(samples)
        / max(1, len(unseen_samples))
    )
    splits = split_samples(samples, min(0.5, held_out_fraction), min(0.5, held_out_fraction), seed, lineage)
    if not (splits.validation and splits.test):
        raise TrainingError(
            f"--data has {len(unseen_samples)} images that the model was not trained on, which is too few for "
            "a validation and a test split. Add more images."
        )
    return splits


def _compare_checkpoints(
    original_path: Path, compressed_path: Path, test_samples: Sequence[Sample], origin: str
) -> dict[str, Any]:
    """Return the size, latency and accuracy on `test_samples` of both checkpoints, with their differences."""
    eval_samples, paths = add_synthetic_forgeries(test_samples), {"before": original_path, "after": compressed_path}
    with ExitStack() as stack:
        localizers = {variant: stack.enter_context(load(path)) for variant, path in paths.items()}
        results = {
            variant: score_samples(localizer, eval_samples, "Comparing") for variant, localizer in localizers.items()
        }
        input_size, backend = localizers["after"].card.preprocessing.size, localizers["after"].backend
        input_batch = np.zeros((1, input_size, input_size, 3), np.uint8)
        latency_ms = measure_median_ms(
            {variant: partial(localizer.backend.infer, input_batch) for variant, localizer in localizers.items()}
        )
    summaries = {
        variant: {
            "bytes": path.stat().st_size,
            "latency_ms": latency_ms[variant],
            **summarize_results(results[variant], True, origin),
        }
        | {"parameters": sum(parameter.numel() for parameter in Checkpoint.load(path).network.parameters())}
        for variant, path in paths.items()
    }
    return summaries | {
        "checkpoint": str(compressed_path),
        "backend": f"{backend.name} ({backend.precision})",
        "synthetic": sum(sample.synthetic for sample in eval_samples),
        "changes": comparison.compute_differences(results["after"], results["before"]),
        "flipped": comparison.list_flipped_verdicts(results["after"], results["before"]),
        "verdict": str(localizers["after"].card.verdict),
        "architecture": asdict(localizers["after"].card)["architecture"],
    }
