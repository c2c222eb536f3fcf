"""Render an evaluation as an HTML page with the image viewer, metric tables and ROC curves."""

import itertools
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from forgedeploy import viewer
from forgedeploy.evaluation.metrics import compute_roc
from forgedeploy.evaluation.scoring import FALSE_POSITIVE_RATES, SampleResult, split_image_scores
from forgedeploy.evaluation.tables import make_result_tables
from forgedeploy.images import data_urls, render
from forgedeploy.images.lazy_image import open_lazy_image
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.utils.concurrency import map_ordered

MAX_EMBEDDED_IMAGES = 200
"""Inference is repeated on this many images to embed their outputs in the page. The others have no images."""
_PREVIEW_SIZE, _PREVIEW_SHORT_SIZE = 1024, 680


def _get_error_label(sample_result: SampleResult) -> str | None:
    """Return the label of the misclassification in `sample_result`, or None if there is none."""
    return (
        None
        if sample_result.predicted_forged in (None, sample_result.sample.forged)
        else "Missed"
        if sample_result.sample.forged
        else "False alarm"
    )


def _select_embedded_indices(sample_results: Sequence[SampleResult]) -> list[int]:
    """Return the indices of the `sample_results` whose images are embedded in the page.

    They alternate between the highest-scoring authentic images, and the highest- and lowest-scoring forgeries.
    """
    ranked_indices = sorted(range(len(sample_results)), key=lambda index: -sample_results[index].score)
    authentic_indices, forged_indices = (
        [index for index in ranked_indices if sample_results[index].sample.forged == is_forged]
        for is_forged in (False, True)
    )
    interleaved = itertools.chain.from_iterable(
        itertools.zip_longest(authentic_indices, forged_indices, forged_indices[::-1])
    )
    return [index for index in dict.fromkeys(interleaved) if index is not None][:MAX_EMBEDDED_IMAGES]


def _compute_roc_polylines(sample_results: Sequence[SampleResult]) -> dict[str, str]:
    """Return the SVG polyline points of the pixel-level and image-level ROC curves, by title."""
    curves = {}
    if pixel_curves := [
        sample_result.roc_curve for sample_result in sample_results if sample_result.roc_curve is not None
    ]:
        curves["Pixel level, averaged over the forged images"] = np.mean(pixel_curves, 0)
    forged_scores, authentic_scores = split_image_scores(sample_results)
    if forged_scores and authentic_scores:
        curves["Image level, by image score"] = compute_roc(
            np.array(forged_scores), np.array(authentic_scores), FALSE_POSITIVE_RATES
        )
    return {
        title: "0,100 "
        + " ".join(f"{100 * x:.1f},{100 - 100 * y:.1f}" for x, y in zip(FALSE_POSITIVE_RATES, curve, strict=True))
        for title, curve in curves.items()
    }


def _make_record(image_record: dict[str, Any], sample_result: SampleResult) -> dict[str, Any]:
    """Return the viewer's record, without images, for `sample_result` and its `image_record` in the JSON result."""
    return data_urls.get_name_fields(PurePosixPath(image_record["image"])) | {
        "sha256": image_record["sha256"],
        "columns": image_record.get("columns"),
        "score": sample_result.score,
        "forged": sample_result.predicted_forged,
        "height": sample_result.shape[0],
        "width": sample_result.shape[1],
        "label": "forged" if sample_result.sample.forged else "authentic",
        "errorType": _get_error_label(sample_result),
        "f1": sample_result.pixel_metrics and sample_result.pixel_metrics.f1,
    }


def render_evaluation_page(
    result: dict[str, Any], sample_results: Sequence[SampleResult], localizer: Localizer
) -> bytes:
    """Return the HTML page for the evaluation `result` and its `sample_results`.

    `localizer` computes the embedded heatmaps and masks. The page does not link to the dataset: a link would reveal its
    location, and would show whichever image has that path when the page is opened.
    """
    records = [_make_record(*pair) for pair in zip(result["images"], sample_results, strict=True)]

    def embed_images(index: int) -> None:
        with sample_results[index].sample.reserve_pixel_budget():
            source, ground_truth = sample_results[index].sample.read()
            with open_lazy_image(source) as lazy_image:
                prediction = localizer.locate(lazy_image)
                masks = {"mask": prediction.mask, "groundTruth": ground_truth}
                records[index]["regions"] = data_urls.to_box_lists(region._asdict() for region in prediction.regions)
                records[index]["imageUrls"] = {
                    "preview": data_urls.encode_preview_url(lazy_image.decode(_PREVIEW_SHORT_SIZE), _PREVIEW_SIZE),
                    "probabilityMap": data_urls.encode_probability_map_url(render.quantize_probability(prediction.raw)),
                } | {
                    layer: data_urls.encode_png_url(render.encode_mask_png(mask))
                    for layer, mask in masks.items()
                    if mask is not None
                }

    list(map_ordered(embed_images, _select_embedded_indices(sample_results), localizer.thread_count))
    chunks = viewer.render_page(
        "evaluation",
        localizer.card,
        localizer.identity,
        render.get_heatmap_palette().tolist(),
        records,
        result=result,
        tables=make_result_tables(result),
        curves=_compute_roc_polylines(sample_results),
    )
    return b"".join(chunks)
