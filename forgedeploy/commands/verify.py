"""Implement `verify`, which repeats a bundle's parity check on this machine."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from forgedeploy.data.formats import DataPaths, read_dataset
from forgedeploy.errors import ArtefactError, UsageError
from forgedeploy.loading import STARTER_FILE, check_device, find_run_checkpoints, open_bundle, open_checkpoint
from forgedeploy.parity.comparator import ParityComparator
from forgedeploy.parity.report import ParityReport
from forgedeploy.parity.sample_selection import select_build_samples
from forgedeploy.parity.verifier import (
    cache_parity_results,
    describe_parity_check,
    measure_latency,
    read_stored_tolerances,
    verify_backends,
    verify_verdicts,
)
from forgedeploy.runtime.bundle import Bundle
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.runtime.precisions import PRECISIONS
from forgedeploy.utils.checkpoint_file import read_header
from forgedeploy.utils.files import StrPath


def verify(
    bundle: StrPath, checkpoint: StrPath | None = None, data: DataPaths | None = None, *, device: int = 0
) -> ParityReport:
    """Compare `bundle` with `checkpoint` on the images in `data`, using GPU index `device`, and return the report.

    If only `data` is passed, the checkpoint is looked up under runs/. With neither, each backend runs the golden
    samples, and torch is not needed.
    """
    check_device(device)
    loaded_bundle = open_bundle(bundle)
    tolerances = read_stored_tolerances(loaded_bundle)
    comparator = reference = None
    if checkpoint or data:
        loaded_checkpoint = open_checkpoint(checkpoint or _find_source_checkpoint(loaded_bundle))
        if loaded_checkpoint.identity != loaded_bundle.checkpoint:
            raise UsageError(f"{bundle} was not built from {checkpoint}. Pass its source checkpoint as --checkpoint.")
        from forgedeploy.runtime.backends.pytorch import TorchBackend

        preprocessing, quantized = loaded_checkpoint.card.preprocessing, PRECISIONS[loaded_bundle.precision].quantized
        samples = select_build_samples(
            read_dataset(data) if data else None,
            loaded_checkpoint.lineage,
            preprocessing.size,
            loaded_bundle.report["gate"]["photos"],
            quantized,
            bool(loaded_bundle.report.get("shortcuts")),
        )
        reference = TorchBackend(loaded_checkpoint.network, preprocessing)
        comparator = ParityComparator(Localizer(reference, loaded_checkpoint.card), samples.parity)
        report = describe_parity_check(loaded_bundle, samples, comparator, tolerances)
    else:
        note = "Checked on the golden samples only. Pass --checkpoint and --data for the full parity check."
        report = ParityReport([], {"precision": loaded_bundle.precision}, [note])
    # A plugin plan is not optional here, as it is in `build`: it stays in the bundle, and `load` tries it first.
    with verify_backends(loaded_bundle, comparator, tolerances, device) as runs:
        if comparator:
            runs = verify_verdicts(runs, loaded_bundle, comparator, tolerances)
            cache_parity_results(runs)
        runs, reference_ms = measure_latency(runs, loaded_bundle, reference)
    return replace(report, checks=[run.result for run in runs]).extend({"pytorch_ms": reference_ms})


def _find_source_checkpoint(bundle: Bundle) -> Path:
    for path in [*find_run_checkpoints(), STARTER_FILE]:
        with suppress(ArtefactError):
            if read_header(path).get("sha256") == bundle.checkpoint:
                return path
    raise UsageError("The bundle's checkpoint is not under runs/. Pass its path as --checkpoint.")
