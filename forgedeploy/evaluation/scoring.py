"""Score a model on labeled images."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import numpy as np

from forgedeploy.data.distortions import Distortion
from forgedeploy.data.eval_samples import EvalSample
from forgedeploy.evaluation import metrics
from forgedeploy.evaluation.metrics import PixelScores
from forgedeploy.images.decode import read_image
from forgedeploy.images.lazy_image import open_lazy_image
from forgedeploy.images.resize import resize_to_original
from forgedeploy.metadata import Rate
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.utils.concurrency import map_ordered
from forgedeploy.utils.progress import track_progress

FALSE_POSITIVE_RATES = np.linspace(0, 1, 101)
_ROC_STRIDE = 4


@dataclass(frozen=True)
class SampleResult:
    """This class holds a model's image score, prediction and pixel-level metrics for one sample."""

    sample: EvalSample
    score: float
    predicted_forged: bool | None
    shape: tuple[int, int]
    pixel_metrics: PixelScores | None = None
    """None for an image with no mask."""
    roc_curve: np.ndarray | None = None
    """The pixel ROC curve at `FALSE_POSITIVE_RATES`, from every fourth row and column."""


def score_samples(
    localizer: Localizer,
    samples: Sequence[EvalSample],
    description: str = "Scoring",
    distortion: Distortion | None = None,
    pixel_metrics: bool = True,
) -> list[SampleResult]:
    """Run `localizer` on `samples`, after applying `distortion` if set, and return one result per sample.

    `description` labels the progress bar. If `pixel_metrics` is false, only the image scores are computed.
    """

    def score_sample(sample: EvalSample) -> SampleResult:
        image, ground_truth = sample.read()
        image = distortion(read_image(image), sample.seed) if distortion else image
        if ground_truth is None or not pixel_metrics:
            result = localizer.locate(image, score_only=True)
            return SampleResult(sample, result.score, result.forged, (result.height, result.width))
        with open_lazy_image(image) as lazy_image:
            result = localizer.locate(lazy_image)
            probability = resize_to_original(result.raw, *ground_truth.shape)
            pixel_scores = metrics.compute_pixel_scores(probability, ground_truth, localizer.card.threshold)
            strided_probability, strided_mask = (
                probability[::_ROC_STRIDE, ::_ROC_STRIDE],
                ground_truth[::_ROC_STRIDE, ::_ROC_STRIDE],
            )
            roc_curve = (
                metrics.compute_roc(
                    strided_probability[strided_mask], strided_probability[~strided_mask], FALSE_POSITIVE_RATES
                )
                if strided_mask.any()
                else None
            )
            return SampleResult(
                sample, result.score, result.forged, (result.height, result.width), pixel_scores, roc_curve
            )

    def score_within_memory_budget(sample: EvalSample) -> SampleResult:
        with sample.reserve_pixel_budget() if sample.forged or distortion else nullcontext():
            return score_sample(sample)

    return list(
        track_progress(
            map_ordered(score_within_memory_budget, samples, localizer.thread_count), description, len(samples)
        )
    )


def split_image_scores(results: Sequence[SampleResult]) -> tuple[list[float], list[float]]:
    """Return the image scores of the forged samples in `results`, and those of the authentic samples."""
    return [result.score for result in results if result.sample.forged], [
        result.score for result in results if not result.sample.forged
    ]


def compute_error_rates(results: Sequence[SampleResult], origin: str) -> tuple[Rate | None, Rate | None]:
    """Return the false-alarm rate and the detection rate of `results`. `origin` describes the images.

    A rate is None if no sample of its class has a prediction.
    """

    def compute_flag_rate(forged: bool) -> Rate | None:
        classified = [
            result for result in results if result.predicted_forged is not None and result.sample.forged == forged
        ]
        return metrics.compute_rate(
            [bool(result.predicted_forged) for result in classified],
            origin,
            sum(result.sample.synthetic for result in classified),
        )

    return compute_flag_rate(False), compute_flag_rate(True)


def summarize_results(results: Sequence[SampleResult], intervals: bool = False, origin: str = "") -> dict[str, Any]:
    """Return the aggregate metrics of `results`, with 95% confidence intervals if `intervals` is set.

    Pixel metrics are means over the images that have masks. A metric that cannot be computed is None.
    """
    values_by_metric = {
        f"pixel_{name}": [
            value
            for result in results
            if result.pixel_metrics and (value := getattr(result.pixel_metrics, name)) is not None
        ]
        for name in PixelScores._fields
    }
    forged_scores, authentic_scores = split_image_scores(results)
    summary: dict[str, Any] = {name: fmean(values) if values else None for name, values in values_by_metric.items()}
    summary |= {
        "image_auc": metrics.compute_auc(np.array(forged_scores), np.array(authentic_scores)),
        "forged": len(forged_scores),
        "authentic": len(authentic_scores),
    }
    for name, rate in zip(("false_alarm_rate", "detection_rate"), compute_error_rates(results, origin), strict=True):
        summary[name] = rate and asdict(rate)
    if intervals:
        summary["intervals"] = {
            name: metrics.compute_mean_interval(values) for name, values in values_by_metric.items()
        }
        summary["intervals"]["image_auc"] = metrics.compute_auc_interval(forged_scores, authentic_scores)
    return summary
