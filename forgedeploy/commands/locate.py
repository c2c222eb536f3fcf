"""This module implements the `locate` command for files, directories and file lists."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from forgedeploy.batch.report import IMAGE_INDEX_NAME, count_results, render_csv, write_report
from forgedeploy.batch.results import CSV_NAME, JOURNAL_NAME, REPORT_NAME, ResultJournal
from forgedeploy.batch.tasks import OUTPUTS, STDIN, find_tasks, make_no_images_error, run_tasks
from forgedeploy.errors import UsageError
from forgedeploy.evaluation.threshold_calibration import check_flag_rate
from forgedeploy.loading import load
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.utils.files import StrPath
from forgedeploy.utils.output_directory import lock_output_directory
from forgedeploy.utils.progress import log, track_progress
from forgedeploy.utils.validation import make_unknown_name_error, validate_range


def locate(
    model: StrPath | Localizer,
    paths: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    outputs: Sequence[str] = tuple(OUTPUTS),
    csv: bool = False,
    threshold: float | None = None,
    needs_verdict: bool = False,
    backend: str | None = None,
    device: int = 0,
    ray: str | None = None,
) -> dict[str, Any]:
    """Write each image's outputs, `results.jsonl` and `report.html` to `out`, and return the counts.

    Results that `out` already holds for an unchanged image and the same model are reused. An element of `paths` may
    also be a file list, which may be empty, or `-` for a list on stdin. With `needs_verdict`, a model that has no
    decision threshold raises UsageError.
    """
    if threshold is not None:
        validate_range("--threshold", threshold, 0, 1)
    for kind in set(outputs) - OUTPUTS.keys():
        raise make_unknown_name_error("output", kind, OUTPUTS)
    input_paths = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    for path in input_paths:
        if path != STDIN and path.resolve().is_relative_to(Path(out).resolve()):
            raise UsageError(f"{path} is inside the output directory {out}. Choose another --out.")
    tasks = find_tasks(input_paths, Path(out))
    csv = csv or any(task.columns for task in tasks)
    with ExitStack() as stack:
        output_directory = stack.enter_context(lock_output_directory(Path(out), "locate"))
        output_directory.require_writable([JOURNAL_NAME, REPORT_NAME, IMAGE_INDEX_NAME, *[CSV_NAME] * csv])
        if ray:
            from forgedeploy.batch.ray_executor import connect_to_cluster

            executor = stack.enter_context(connect_to_cluster(ray, model, backend))
            metadata, identity = executor.card.with_threshold(threshold), executor.identity
        else:
            localizer = model if isinstance(model, Localizer) else stack.enter_context(load(model, backend, device))
            localizer = localizer.with_threshold(threshold)
            metadata, identity = localizer.card, localizer.identity
        if needs_verdict and metadata.verdict.threshold is None:
            raise UsageError(f"{metadata.verdict} So --fail-on-forged could never fail. Calibrate or pass --threshold.")
        journal = ResultJournal(output_directory, identity, metadata.verdict)
        tasks = journal.resume(tasks, outputs)
        output_directory.remove(IMAGE_INDEX_NAME)  # It would be stale if this run replaces an image and is killed.
        task_results = executor.run_tasks(tasks, outputs, threshold) if ray else run_tasks(localizer, tasks, outputs)
        with closing(journal.add_results(task_results)) as added_rows:
            for _ in track_progress(added_rows, "Locating", len(tasks)):
                pass
        rows = journal.finish(tasks)
        # An existing CSV file is rewritten so that it does not describe a previous run.
        if csv or ((output_directory.path / CSV_NAME).exists() and output_directory.is_writable(CSV_NAME)):
            output_directory.write(CSV_NAME, render_csv(rows, input_paths))
        counts = count_results(rows)
        warning = check_flag_rate(metadata.verdict, counts["flagged"], counts["photos"] - counts["errors"])
        write_report(output_directory, rows, journal.iter_rows(), metadata, identity, warning, input_paths)
    if warning:
        log.warning("%s", warning)
    if tasks and not counts["photos"]:
        raise make_no_images_error(input_paths)
    return counts | {
        "flagged": None if metadata.verdict.threshold is None else counts["flagged"],
        "reused": journal.reused_count,
        "verdict": str(metadata.verdict),
        "warning": warning,
        "report": str(Path(out, REPORT_NAME)),
    }
