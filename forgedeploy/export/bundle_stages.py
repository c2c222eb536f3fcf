"""The stages of `build` that follow the ONNX files: compile, verify, calibrate and write.

They need only a bundle of ONNX files and a reference backend, so they do not depend on how the files were exported.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from forgedeploy import hardware
from forgedeploy.data.samples import Dataset
from forgedeploy.export.bundle_files import add_client_sample, copy_bundle
from forgedeploy.export.bundle_threshold import Calibration, calibrate_bundle
from forgedeploy.export.int8_report import Int8Baseline, add_int8_coverage, add_int8_speedup
from forgedeploy.export.tensorrt_engines import compile_plans, reject_slower_plugins
from forgedeploy.parity.comparator import ParityComparator
from forgedeploy.parity.report import Cause, ParityReport, ParityResult
from forgedeploy.parity.sample_selection import BuildSamples
from forgedeploy.parity.tolerances import Tolerances
from forgedeploy.parity.verifier import (
    VerificationRun,
    cache_parity_results,
    describe_parity_check,
    list_verified_backends,
    measure_latency,
    verify_backends,
    verify_verdicts,
)
from forgedeploy.runtime.backends.base import Backend
from forgedeploy.runtime.bundle import PLUGIN_PLAN, Bundle
from forgedeploy.utils.output_directory import OutputDirectory


@dataclass(frozen=True)
class BuildInputs:
    """These values are the same for each variant of the model that a build tries."""

    reference: Backend
    comparator: ParityComparator
    """The outputs of `reference` for `samples.parity`."""
    dataset: Dataset | None
    samples: BuildSamples
    tolerances: Tolerances
    false_alarm_rate: float
    plugins: str
    """One of `PLUGIN_CHOICES`."""
    device_index: int


class BuildResult(NamedTuple):
    """A `bundle` and its `report`. The bundle is complete only if `is_usable` accepts the report's checks."""

    bundle: Bundle
    report: ParityReport


def is_usable(results: Sequence[ParityResult]) -> bool:
    """Return whether `results` allow the bundle to be written.

    A TensorRT runtime failure does not invalidate the CPU artifacts, unless plugins were explicitly requested.
    """
    return any(result.is_verified for result in results) and all(
        result.backend == "tensorrt" and result.cause is Cause.RUNTIME and result.artefact != PLUGIN_PLAN
        for result in results
        if result.is_failure
    )


def run_bundle_stages(
    bundle: Bundle, inputs: BuildInputs, *, fail_fast: bool = False, int8_baseline: Int8Baseline | None = None
) -> BuildResult:
    """Compile, verify and calibrate `bundle`, which holds ONNX files and golden samples, and return the result.

    With `fail_fast`, the first accuracy failure ends verification. With `int8_baseline`, the report compares the
    quantized `bundle` with it.
    """
    optional_plugins = inputs.plugins == "auto"
    bundle, plans, unbuilt_results = compile_plans(bundle, inputs.plugins, inputs.device_index)
    report = describe_parity_check(bundle, inputs.samples, inputs.comparator, inputs.tolerances).extend(
        {"engines": {name: plan.metadata for name, plan in plans.items()}, "versions": hardware.get_package_versions()}
    )
    with verify_backends(
        bundle,
        inputs.comparator,
        inputs.tolerances,
        inputs.device_index,
        optional_plugins=optional_plugins,
        rebuild=False,
        fail_fast=fail_fast,
    ) as runs:
        runs = [*map(VerificationRun, unbuilt_results), *runs]
        if not is_usable(results := [run.result for run in runs]):
            return BuildResult(bundle, replace(report, checks=results))
        runs, reference_ms = measure_latency(runs, bundle, inputs.reference)
        runs = reject_slower_plugins(runs) if optional_plugins else runs
        (bundle, calibration_notes), runs = _calibrate_on_fastest_backend(bundle, runs, inputs)
        cache_parity_results(runs)
        report = replace(report, checks=[run.result for run in runs]).extend(
            {"pytorch_ms": reference_ms, "verdict": asdict(bundle.card.verdict)},
            [*calibration_notes, str(bundle.card.verdict)],
        )
        if not is_usable(report.checks):
            return BuildResult(bundle, report)
        backends = list_verified_backends(runs)
        bundle = add_client_sample(_disable_unused_variants(bundle, report.checks), inputs.reference, backends)
        if int8_baseline:
            report = add_int8_coverage(report, int8_baseline.mac_counts, plans, backends)
            report = add_int8_speedup(report, int8_baseline.fp16_bundle, backends[0], inputs.device_index)
    return BuildResult(bundle, report)


def _calibrate_on_fastest_backend(
    bundle: Bundle, runs: Sequence[VerificationRun], inputs: BuildInputs
) -> tuple[Calibration, list[VerificationRun]]:
    """Calibrate `bundle` on the first verified backend of `runs`, and return that with `runs` checked against it.

    If that backend is an optional variant that then flips a verdict, `load` will not use it, so the threshold is
    calibrated again on the next one.
    """
    runs = list(runs)
    for index, run in enumerate(runs):
        if run.backend and run.result.is_verified:
            calibration = calibrate_bundle(bundle, run.backend, inputs.dataset, inputs.false_alarm_rate)
            checked_runs = verify_verdicts(runs, calibration.bundle, inputs.comparator, inputs.tolerances)
            if not checked_runs[index].result.is_unused:
                break
            runs[index] = checked_runs[index]
    return calibration, checked_runs


def _disable_unused_variants(bundle: Bundle, results: Sequence[ParityResult]) -> Bundle:
    """Return `bundle` without the optional variants, the plugin plan and BF16, that are unused in `results`."""
    bundle, unused_results = copy_bundle(bundle), [result for result in results if result.is_unused]
    if any(result.artefact == PLUGIN_PLAN for result in unused_results):
        bundle.remove_file(PLUGIN_PLAN)
    bundle.allow_bf16 = not any(result.backend == "openvino" for result in unused_results)
    return bundle


def write_bundle(result: BuildResult, output_directory: OutputDirectory) -> None:
    """Write the bundle of `result` to `output_directory`, with the report in its manifest."""
    replace(result.bundle, report=result.report.to_json()).write(output_directory)
