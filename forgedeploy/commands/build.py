"""Implement `build`, which converts a checkpoint to a verified bundle.

The stages are export, approximate, quantize, compile, verify, calibrate and write. `export.variant_search` repeats all
but the first and the last until a variant passes the parity check.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from forgedeploy.data.formats import DataPaths, read_dataset
from forgedeploy.errors import BackendError, ForgedeployError, UsageError
from forgedeploy.evaluation.threshold_calibration import get_min_calibration_size
from forgedeploy.export.bundle_stages import BuildInputs, is_usable, write_bundle
from forgedeploy.export.exporter import Exporter
from forgedeploy.export.tensorrt_engines import PLUGIN_CHOICES
from forgedeploy.export.variant_search import build_fastest_variant
from forgedeploy.loading import STARTER_FILE, check_device, find_run_checkpoints, open_checkpoint
from forgedeploy.metadata import STARTER_NAME
from forgedeploy.models.checkpoint import Checkpoint
from forgedeploy.parity.comparator import ParityComparator
from forgedeploy.parity.report import ParityReport
from forgedeploy.parity.sample_selection import iter_network_inputs, select_build_samples
from forgedeploy.parity.tolerances import Tolerances
from forgedeploy.runtime.bundle import FILES, MANIFEST, Bundle
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.runtime.precisions import get_precision
from forgedeploy.runtime.profiles import DEFAULT_PROFILES, as_profiles
from forgedeploy.runtime.trt_builder import get_plugin_unavailable_reason
from forgedeploy.utils.files import StrPath
from forgedeploy.utils.output_directory import lock_output_directory
from forgedeploy.utils.progress import log
from forgedeploy.utils.validation import apply_overrides, make_unknown_name_error, validate_range

_RANGE_IMAGE_COUNT = 6
_MAX_PARITY_SAMPLE_COUNT = 10_000


class ParityError(ForgedeployError):
    """A parity check failed. If the only failure is that TensorRT could not build or run a plan, the bundle exists."""

    def __init__(self, report: ParityReport, written_path: Path | None = None) -> None:
        failure_summary = " | ".join(map(str, report.failures)) or "no backend could run"
        if written_path:
            message = f"{written_path} was written and runs on CPUs, but TensorRT failed ({failure_summary})."
        else:
            message = f"The parity check failed, and nothing was written ({failure_summary})."
        if report.has_accuracy_failure:
            message += " Build at a higher precision, or check more images with --gate-photos."
        super().__init__(message)
        self.report = report


def build(
    checkpoint: StrPath | None = None,
    precision: str = "fp16",
    data: DataPaths | None = None,
    out: StrPath = "bundle",
    *,
    profiles: Sequence[Sequence[int]] = DEFAULT_PROFILES,
    plugins: str = "auto",
    exact: bool = False,
    false_alarm_rate: float | None = None,
    gate_photos: int | None = None,
    limits: Mapping[str, float] | None = None,
    device: int = 0,
) -> ParityReport:
    """Export `checkpoint` in `precision` as the bundle `out`, verify and time it, and return the report.

    If the parity check fails, raise ParityError and leave `out` unchanged. If only TensorRT cannot build or run a plan,
    write the bundle and then raise ParityError.

    Args:
        checkpoint: A checkpoint or run directory. The default is the newest under runs/, or else the starter. A default
            does not replace a bundle of another model, unless it is a run that is newer than the bundle.
        data: Images for the parity check and for calibration. Without them, the check uses synthetic images.
        profiles: The minimum, optimal and maximum batch size of each TensorRT optimization profile.
        plugins: Whether to build the TensorRT plugin plan: "auto", "on" or "off".
        exact: Whether to disable lossy graph optimizations.
        false_alarm_rate: The target false-positive rate. The default is the checkpoint's.
        gate_photos: The number of images in the parity check. The default depends on `precision`.
        limits: Overrides for the parity tolerances, by name.
        device: The index of the GPU.
    """
    precision_spec = get_precision(precision)
    check_device(device)
    if plugins not in PLUGIN_CHOICES:
        raise make_unknown_name_error("plugins choice", plugins, PLUGIN_CHOICES)
    if plugins == "on" and (reason := get_plugin_unavailable_reason(device)):
        raise BackendError(f"No plugin engine can be built: {reason}. Use --plugins off.")
    if precision_spec.quantized and data is None:
        raise UsageError("--precision int8 needs real images for calibration. Pass them with --data.")
    if false_alarm_rate is not None:
        get_min_calibration_size(false_alarm_rate)
    parity_sample_count = precision_spec.parity_sample_count if gate_photos is None else gate_photos
    validate_range("--gate-photos", parity_sample_count, 1, _MAX_PARITY_SAMPLE_COUNT, integer=True)
    batch_profiles = as_profiles(profiles)
    tolerances = apply_overrides(Tolerances(**precision_spec.tolerances), limits or {}, "limit")
    approximate = precision_spec.approximation_budget > 0 and not exact
    with lock_output_directory(Path(out), "build") as output_directory:
        output_directory.require_writable([*FILES, MANIFEST])
        loaded_checkpoint = (
            open_checkpoint(checkpoint) if checkpoint else _open_default_checkpoint(Path(out), data is not None)
        )
        metadata = loaded_checkpoint.card
        dataset = None if data is None else read_dataset(data)
        samples = select_build_samples(
            dataset,
            loaded_checkpoint.lineage,
            metadata.preprocessing.size,
            parity_sample_count,
            precision_spec.quantized,
            approximate,
        )
        range_inputs = iter_network_inputs(samples.parity[:_RANGE_IMAGE_COUNT], metadata.preprocessing)
        exporter = Exporter(loaded_checkpoint, range_inputs)
        inputs = BuildInputs(
            reference=exporter.reference,
            comparator=ParityComparator(Localizer(exporter.reference, metadata), samples.parity),
            dataset=dataset,
            samples=samples,
            tolerances=tolerances,
            false_alarm_rate=false_alarm_rate or metadata.verdict.target_false_alarm_rate,
            plugins=plugins,
            device_index=device,
        )
        result = build_fastest_variant(exporter, precision, batch_profiles, inputs, approximate)
        if not is_usable(result.report.checks):
            raise ParityError(result.report)
        write_bundle(result, output_directory)
    if not result.report.passed:
        raise ParityError(result.report, written_path=Path(out))
    return result.report


def _open_default_checkpoint(output_directory: Path, has_data: bool) -> Checkpoint:
    """Return the newest checkpoint under runs/, or else the starter.

    Raise UsageError if `output_directory` holds a bundle that the user cannot have meant to replace with it. `has_data`
    says whether the build may calibrate a threshold.
    """
    run_checkpoint_path = next(iter(find_run_checkpoints()), None)
    name = str(run_checkpoint_path or STARTER_NAME)
    reason = "the newest checkpoint under runs/" if run_checkpoint_path else "since there is no checkpoint under runs/"
    checkpoint = open_checkpoint(run_checkpoint_path or STARTER_FILE)
    if (manifest_path := output_directory / MANIFEST).exists():
        bundle = Bundle.open(output_directory)
        is_same_model = bundle.checkpoint == checkpoint.identity
        if run_checkpoint_path:
            is_intended = is_same_model or run_checkpoint_path.stat().st_mtime > manifest_path.stat().st_mtime
        else:  # A bundle of the starter may have a threshold that was calibrated on the user's images.
            is_intended = is_same_model and (has_data or bundle.card.verdict == checkpoint.card.verdict)
        if not is_intended:
            raise UsageError(
                f"{output_directory} holds a bundle of another model or threshold, and the default checkpoint is "
                f"{name}, {reason}. To replace the bundle, name the checkpoint, as in `forgedeploy build {name}`. "
                "Or choose another --out."
            )
    log.warning("Building %s, %s.", run_checkpoint_path or "the starter", reason)
    return checkpoint
