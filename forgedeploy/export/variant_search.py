"""Search for the fastest variant of a checkpoint that passes the parity check. Each search is a loop over stages."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from forgedeploy.errors import ForgedeployError
from forgedeploy.export.approximation_search import iter_approximation_candidates
from forgedeploy.export.bundle_stages import BuildInputs, BuildResult, is_usable, run_bundle_stages
from forgedeploy.export.exporter import Exporter
from forgedeploy.export.graph_stages import GraphVariant, approximate_graph
from forgedeploy.export.int8_report import Int8Baseline
from forgedeploy.export.int8_search import iter_int8_candidates
from forgedeploy.export.sensitivity import count_macs
from forgedeploy.parity.sample_selection import get_approximation_inputs, get_calibration_inputs
from forgedeploy.runtime.precisions import PRECISIONS
from forgedeploy.runtime.profiles import Profile
from forgedeploy.utils.progress import log


def build_fastest_variant(
    exporter: Exporter, precision: str, profiles: Sequence[Profile], inputs: BuildInputs, approximate: bool
) -> BuildResult:
    """Return the fastest bundle of `exporter` in `precision` that passes, or else the last one that was tried.

    With `approximate`, it has the most approximations that pass. The exact graph is preferred if the approximations
    disqualify a faster backend configuration, such as BF16.
    """
    metadata, precision_spec = exporter.card, PRECISIONS[precision]
    calibration_inputs = _get_int8_inputs(exporter, inputs) if precision_spec.quantized else []
    approximation_inputs = (
        get_approximation_inputs(inputs.samples, metadata.preprocessing)
        if approximate and inputs.comparator.has_enough_marked_pixels
        else []
    )
    exact_graph = exporter.export_graph(precision)
    for approximations in iter_approximation_candidates(
        exact_graph.output,
        approximation_inputs,
        inputs.tolerances,
        precision_spec.approximation_budget,
        metadata.threshold,
    ):
        variant = approximate_graph(exact_graph, approximations)
        result = _search_int8_layers(exporter, variant, calibration_inputs, profiles, inputs)
        if not result.report.has_accuracy_failure:
            break
        log.info("The parity check failed with %d approximations.", len(approximations))
    if approximations and not result.bundle.allow_bf16:
        exact_result = _search_int8_layers(exporter, exact_graph, calibration_inputs, profiles, inputs)
        if is_usable(exact_result.report.checks) and exact_result.bundle.allow_bf16:
            return exact_result
    return result


def _get_int8_inputs(exporter: Exporter, inputs: BuildInputs) -> list[np.ndarray]:
    """Return the network inputs for INT8 calibration, or raise an error if `inputs` cannot verify INT8."""
    calibration_inputs = get_calibration_inputs(inputs.samples.calibration, exporter.card.preprocessing)
    if not inputs.comparator.has_enough_marked_pixels:
        raise ForgedeployError(
            "This model marks almost no pixel in the parity check's images, so INT8 cannot be verified. "
            "Train it further."
        )
    return calibration_inputs


def _search_int8_layers(
    exporter: Exporter,
    variant: GraphVariant,
    calibration_inputs: Sequence[np.ndarray],
    profiles: Sequence[Profile],
    inputs: BuildInputs,
) -> BuildResult:
    """Return the bundle of `variant` with the most INT8 layers that pass, or else the last one that was tried.

    If the precision of `variant` is not quantized, `variant` itself is the only candidate.
    """
    if not PRECISIONS[variant.precision].quantized:
        return _build_variant(exporter, variant, profiles, inputs)
    fp16_bundle = exporter.package_graph(replace(variant, precision="fp16"), [(1, 1, 1)])
    baseline = Int8Baseline(fp16_bundle, count_macs(variant.output))
    for quantized in iter_int8_candidates(variant, calibration_inputs):
        result = _build_variant(exporter, quantized, profiles, inputs, baseline)
        if not result.report.has_accuracy_failure:
            break
        log.info("INT8 failed the parity check (%s).", " | ".join(map(str, result.report.failures)))
    return result


def _build_variant(
    exporter: Exporter,
    variant: GraphVariant,
    profiles: Sequence[Profile],
    inputs: BuildInputs,
    int8_baseline: Int8Baseline | None = None,
) -> BuildResult:
    """Convert `variant` to ONNX, run the remaining stages on it, and return the result."""
    log.info("Exporting, and building engines.")
    bundle, report = run_bundle_stages(
        exporter.package_graph(variant, profiles),
        inputs,
        fail_fast=bool(variant.int8_layers or variant.approximations),
        int8_baseline=int8_baseline,
    )
    return BuildResult(bundle, report.extend(variant.describe()))
