"""The `calibrate` command copies a model and fits its decision threshold on the user's authentic images."""

from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from forgedeploy.data.formats import DataPaths, read_dataset
from forgedeploy.data.samples import summarize_exclusions
from forgedeploy.data.splits import exclude_training_samples
from forgedeploy.errors import DataError, UsageError
from forgedeploy.evaluation.threshold_calibration import (
    calibrate_threshold,
    get_min_calibration_size,
    split_calibration_samples,
)
from forgedeploy.loading import check_device, create_localizer, open_model, resolve_model_path
from forgedeploy.runtime.bundle import FILES, MANIFEST, Bundle
from forgedeploy.utils.files import StrPath
from forgedeploy.utils.output_directory import (
    get_producer_tag,
    lock_output_directory,
    require_writable_file,
    write_file,
)

_COMMAND = "calibrate"


def calibrate(
    model: StrPath,
    data: DataPaths,
    out: StrPath,
    *,
    false_alarm_rate: float | None = None,
    origin: str | None = None,
    backend: str | None = None,
    device: int = 0,
) -> dict[str, Any]:
    """Write a copy of `model` to `out` with its threshold fitted on the authentic images in `data`.

    `out` is a directory for a bundle and a file for a checkpoint. Any forgeries in `data` measure the detection rate.
    Return a summary with the new and the previous threshold, and the number of files excluded for each reason.
    """
    check_device(device)
    if false_alarm_rate is not None:
        get_min_calibration_size(false_alarm_rate)
    if Path(out).resolve() in (resolve_model_path(model).resolve(), Path(model).resolve()):
        raise UsageError(f"--out {out} is the model itself, which is never overwritten. Choose another --out.")
    artifact = open_model(model)
    previous_threshold = artifact.card.verdict
    min_sample_count = get_min_calibration_size(
        target_rate := previous_threshold.target_false_alarm_rate if false_alarm_rate is None else false_alarm_rate
    )
    with ExitStack() as stack:
        if isinstance(artifact, Bundle):
            (output_directory := stack.enter_context(lock_output_directory(Path(out), _COMMAND))).require_writable(
                [*FILES, MANIFEST]
            )
        else:
            require_writable_file(Path(out), _COMMAND)
        dataset = read_dataset(data, allow_unlabelled=True)
        split = split_calibration_samples(dataset.samples, artifact.lineage, target_rate)
        unseen_count = len(exclude_training_samples(dataset.samples, artifact.lineage))
        if len(split.fit_samples) < min_sample_count:
            raise DataError(
                f"A false-alarm rate of {target_rate:.3g} requires {min_sample_count} distinct authentic images "
                f"not used in training, but --data has {len(split.fit_samples)}. "
                "Add images, or raise --false-alarm-rate."
            )
        with create_localizer(artifact, backend, device) as localizer:
            decision_threshold, artifact.lineage = calibrate_threshold(
                localizer, split, target_rate, dataset.describe_origin(origin)
            )
        if decision_threshold.threshold is None:
            raise DataError(f"No threshold was set, because {decision_threshold.reason}.")
        artifact.card = replace(artifact.card, verdict=decision_threshold)
        if isinstance(artifact, Bundle):
            artifact.report["verdict"] = asdict(decision_threshold)
            artifact.write(output_directory)
        else:
            write_file(Path(out), _COMMAND, artifact.to_bytes(get_producer_tag(_COMMAND)))
    return {
        "out": str(out),
        "threshold": decision_threshold.threshold,
        "earlier_threshold": previous_threshold.threshold,
        "photos": decision_threshold.photos,
        "held_out": len(split.held_out_samples),
        "seen_in_training": len(dataset.samples) - unseen_count,
        "unused": unseen_count - len(split.fit_samples) - len(split.held_out_samples),
        **summarize_exclusions(dataset.skipped, dataset.ignored),
        "verdict": str(decision_threshold),
    }
