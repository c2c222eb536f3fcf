"""The `eval` command measures a model's accuracy on a dataset."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from forgedeploy.data.distortions import DISTORTIONS, Distortion
from forgedeploy.data.eval_samples import from_samples
from forgedeploy.data.formats import DataPaths, list_data_paths, read_dataset
from forgedeploy.data.samples import Sample
from forgedeploy.errors import UsageError
from forgedeploy.evaluation import comparison
from forgedeploy.evaluation.html_report import render_evaluation_page
from forgedeploy.evaluation.scoring import SampleResult, score_samples, summarize_results
from forgedeploy.evaluation.selection import select_eval_samples
from forgedeploy.loading import load
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.utils.csv_io import encode_csv, merge_user_columns
from forgedeploy.utils.display_paths import make_display_paths
from forgedeploy.utils.files import StrPath, encode_json, escape_filename
from forgedeploy.utils.output_directory import lock_output_directory

_JSON_FILENAME, _CSV_FILENAME, _HTML_FILENAME = _OUTPUT_FILENAMES = (
    "evaluation.json",
    "evaluation.csv",
    "evaluation.html",
)
_ROBUSTNESS_BASELINE: dict[str, Distortion] = {"none": lambda image, _: image}
"""A distortion needs the image at full resolution, so the baseline must not use reduced JPEG decoding either."""


def evaluate(
    model: StrPath,
    data: DataPaths,
    out: StrPath | None = None,
    *,
    robustness: bool = False,
    include_seen: bool = False,
    split: str | None = None,
    by: str | Sequence[str] = (),
    against: StrPath | None = None,
    minimum: Mapping[str, float] | None = None,
    maximum: Mapping[str, float] | None = None,
    backend: str | None = None,
    device: int = 0,
) -> dict[str, Any]:
    """Return the metrics of `model` on `data`, with confidence intervals and a record for each image.

    With `out`, also write JSON, CSV and HTML reports to that directory. `result["misses"]` lists the violated limits of
    `minimum` and `maximum`.
    """
    lower_limits, upper_limits, by = minimum or {}, maximum or {}, [by] if isinstance(by, str) else by
    if against == "":
        raise UsageError("--against is empty. Pass the model to compare with, or omit the option.")
    for limits in (lower_limits, upper_limits):
        comparison.check_limits(limits, against is not None)
    with ExitStack() as stack:
        output_directory = None
        if out is not None:
            output_directory = stack.enter_context(lock_output_directory(Path(out), "eval", allow_foreign_files=True))
            output_directory.require_writable(_OUTPUT_FILENAMES)
        localizer, *other_localizers = (
            stack.enter_context(load(path, backend, device)) for path in (model, against) if path is not None
        )
        dataset = read_dataset(data, used_columns=by)
        samples, counts = select_eval_samples(
            dataset.samples,
            [loaded_model.lineage for loaded_model in (localizer, *other_localizers)],
            split,
            include_seen,
        )
        data_paths = list_data_paths(data)
        image_paths = [sample.image for sample in samples] + [skipped.image for skipped in dataset.skipped]
        image_names = make_display_paths(image_paths, data_paths)
        sample_names, skipped_names = image_names[: len(samples)], image_names[len(samples) :]
        eval_samples = [
            replace(sample, name=name) for sample, name in zip(from_samples(samples), sample_names, strict=True)
        ]
        origin = dataset.describe_origin()
        sample_results = score_samples(localizer, eval_samples)
        result: dict[str, Any] = summarize_results(sample_results, True, origin) | counts | _describe_model(localizer)
        dataset_names = [Path(os.path.abspath(path)).name for path in data_paths]
        result |= {
            "skipped": len(dataset.skipped),
            "ignored": len(dataset.ignored),
            "data": list(map(escape_filename, dataset_names)),
        }
        if by:
            result["by"] = {column: _summarize_by_column(samples, sample_results, column, origin) for column in by}
        for other_localizer in other_localizers:
            other_results = score_samples(other_localizer, eval_samples, "Scoring the other model")
            differences = {
                "changes": comparison.compute_differences(sample_results, other_results),
                "flipped": comparison.list_flipped_verdicts(sample_results, other_results),
            }
            result["against"] = (
                summarize_results(other_results, True, origin) | _describe_model(other_localizer) | differences
            )
        if robustness:
            result["robustness"] = {
                name: summarize_results(score_samples(localizer, eval_samples, name, distortion), True, origin)
                for name, distortion in (_ROBUSTNESS_BASELINE | DISTORTIONS).items()
            }
        result["misses"] = comparison.list_violations(result, lower_limits, upper_limits)
        result["skips"] = [
            {"image": name, "reason": _remove_directories(skipped.reason, [skipped.image, *data_paths])}
            for skipped, name in zip(dataset.skipped, skipped_names, strict=True)
        ]
        result["images"] = [
            _make_image_record(sample_result, sample)
            for sample_result, sample in zip(sample_results, samples, strict=True)
        ]
        if output_directory:
            with output_directory.stage_files() as staging_directory:
                (staging_directory / _JSON_FILENAME).write_bytes(encode_json(result))
                (staging_directory / _CSV_FILENAME).write_bytes(_encode_result_csv(result))
                (staging_directory / _HTML_FILENAME).write_bytes(
                    render_evaluation_page(result, sample_results, localizer)
                )
    return result


def _remove_directories(message: str, paths: Sequence[StrPath]) -> str:
    """Return `message` with each absolute path reduced to its last component.

    A directory name with a space is recognized only in the ancestors of `paths`.
    """
    ancestors = {
        re.escape(escape_filename(directory))
        for path in paths
        for absolute_path in (os.path.abspath(path), os.path.realpath(path))
        for directory in Path(absolute_path).parents[:-1]
    }
    prefixes, separator = "|".join(sorted(ancestors, key=len, reverse=True)), re.escape(os.sep)
    pattern = rf"(?<![\w.])(?:{prefixes}|){separator}(?:[^{separator}\s]+{separator})*(?=\S)"
    return re.sub(pattern, "", escape_filename(message))


def _describe_model(localizer: Localizer) -> dict[str, Any]:
    metadata, backend = localizer.card, localizer.backend
    return {
        "threshold": metadata.verdict.threshold,
        "verdict": str(metadata.verdict),
        "model": metadata.model,
        "identity": localizer.identity,
        "backend": backend.name,
        "precision": backend.precision,
    }


def _summarize_by_column(
    samples: Sequence[Sample], results: Sequence[SampleResult], column: str, origin: str
) -> dict[str, Any]:
    """Return a summary of `results` for each value that `samples` have in `column`."""
    groups = defaultdict(list)
    for sample, sample_result in zip(samples, results, strict=True):
        groups[sample.get_column_value(column)].append(sample_result)
    return {value: summarize_results(groups[value], True, origin) for value in sorted(groups)}


def _make_image_record(sample_result: SampleResult, sample: Sample) -> dict[str, Any]:
    record = {
        "image": sample_result.sample.name,
        "forged": sample.forged,
        "score": sample_result.score,
        "flagged": sample_result.predicted_forged,
    }
    return (
        record
        | (sample_result.pixel_metrics._asdict() if sample_result.pixel_metrics else {})
        | {"sha256": sample.sha256}
        | ({"columns": dict(sample.user_columns)} if sample.user_columns else {})
    )


def _encode_result_csv(result: dict[str, Any]) -> bytes:
    columns = dict.fromkeys(key for record in result["images"] for key in record if key != "columns")
    return encode_csv(*merge_user_columns(list(columns), result["images"]))
