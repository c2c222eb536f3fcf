"""Validation during training, and logging to TensorBoard."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from forgedeploy.data.eval_samples import add_synthetic_forgeries
from forgedeploy.data.samples import collect_digests
from forgedeploy.data.splits import Split
from forgedeploy.evaluation.chance_test import apply_chance_test
from forgedeploy.evaluation.scoring import score_samples, split_image_scores, summarize_results
from forgedeploy.evaluation.threshold_calibration import deduplicate_samples, fit_threshold, measure_error_rates
from forgedeploy.images.decode import read_image
from forgedeploy.images.resize import resize_to_input
from forgedeploy.metadata import DataLineage, ModelMetadata
from forgedeploy.models import Network
from forgedeploy.runtime.backends.pytorch import TorchBackend
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.training.tensorboard_writer import TensorBoardWriter
from forgedeploy.utils.progress import log

_MAX_LOGGED_IMAGES = 4


class Validator:
    """Evaluates a network on the validation and test sets of `split`, and fits its decision threshold."""

    def __init__(
        self, run_directory: Path, split: Split, first_step: int, false_alarm_rate: float, origin: str
    ) -> None:
        self._validation_samples, self._test_samples = (
            add_synthetic_forgeries(deduplicate_samples(subset)) for subset in (split.validation, split.test)
        )
        self._false_alarm_rate, self._origin = false_alarm_rate, origin
        self._threshold_digests = collect_digests(sample for sample in split.validation if not sample.forged)
        self._writer = TensorBoardWriter(run_directory / "tensorboard", first_step + 1)

    def record_scalars(self, step: int, **values: float) -> None:
        """Log the training `values` at `step` to TensorBoard."""
        self._writer.add_scalars(step, "train", values)

    def measure_test_rates(self, network: Network, metadata: ModelMetadata) -> ModelMetadata:
        """Return `metadata` with the error rates on the test split, which affects neither weights nor threshold."""
        if not self._test_samples or metadata.verdict.threshold is None:
            return metadata
        results = score_samples(
            Localizer(TorchBackend(network, metadata.preprocessing), metadata),
            self._test_samples,
            "Testing",
            pixel_metrics=False,
        )
        return replace(
            metadata,
            verdict=measure_error_rates(metadata.verdict, results, f"in training's test split, {self._origin}"),
        )

    def validate(
        self, network: Network, metadata: ModelMetadata, lineage: DataLineage, step: int
    ) -> tuple[dict[str, Any], ModelMetadata, DataLineage]:
        """Return the validation metrics of `network`, and `metadata` and `lineage` with a threshold fitted to it."""
        localizer = Localizer(TorchBackend(network, metadata.preprocessing), metadata)
        results = score_samples(localizer, self._validation_samples, "Validating")
        metrics = {name: value for name, value in summarize_results(results).items() if isinstance(value, float)}
        self._writer.add_scalars(step, "validation", metrics)
        for index, sample in enumerate(
            [sample for sample in self._validation_samples if sample.forged][:_MAX_LOGGED_IMAGES]
        ):
            image, mask = sample.read()
            if mask is not None:
                map_images = [
                    np.dstack([pixel_map * np.float32(255)] * 3).astype(np.uint8)
                    for pixel_map in (mask, localizer.locate(image).raw)
                ]
                panel = np.hstack(
                    [resize_to_input(array, metadata.preprocessing.size) for array in (read_image(image), *map_images)]
                )
                self._writer.add_image(step, f"photo, truth, prediction/{index}", panel)
        formatted_metrics = (
            f"{name} {metrics[name]:.3f}" for name in ("pixel_f1", "pixel_auc", "image_auc") if name in metrics
        )
        log.info("Step %d: validation %s", step, ", ".join(formatted_metrics))
        origin = f"in training's validation split, {self._origin}"
        threshold = fit_threshold(split_image_scores(results)[1], self._false_alarm_rate, origin)
        threshold = apply_chance_test(
            threshold, results, metadata.verdict, origin, require_evidence=threshold.threshold is not None
        )
        threshold = measure_error_rates(threshold, [result for result in results if result.sample.forged], origin)
        return (
            metrics,
            replace(metadata, verdict=threshold),
            replace(lineage, threshold=self._threshold_digests if threshold.photos else frozenset()),
        )
