"""Report the fraction of MACs that run in INT8, and the speedup over FP16."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from forgedeploy.benchmarking.timer import measure_median_ms
from forgedeploy.errors import BackendError
from forgedeploy.export.sensitivity import compute_int8_coverage
from forgedeploy.parity.report import ParityReport
from forgedeploy.runtime.backend_selection import open_backend
from forgedeploy.runtime.backends.base import Backend, LoadOptions
from forgedeploy.runtime.bundle import GOLDEN, Bundle
from forgedeploy.runtime.golden import GoldenSamples
from forgedeploy.runtime.trt_builder import Plan

_MIN_SPEEDUP = 1.05


class Int8Baseline(NamedTuple):
    """The model before quantization: its `fp16_bundle`, and the `mac_counts` of its layers by name."""

    fp16_bundle: Bundle
    mac_counts: Mapping[str, int]


def add_int8_coverage(
    report: ParityReport, mac_counts: Mapping[str, int], plans: Mapping[str, Plan], backends: Sequence[Backend]
) -> ParityReport:
    """Return `report` with the fraction of `mac_counts` that each of `plans` and `backends` runs in INT8."""
    int8_layers = {name: plan.int8_layers for name, plan in plans.items() if plan.layers}
    int8_layers |= {backend.name: layers for backend in backends if (layers := backend.list_int8_layers()) is not None}
    coverage = {name: compute_int8_coverage(mac_counts, layers) for name, layers in int8_layers.items()}
    notes = []
    if any(plan.layers and plan.metadata["library"].startswith("tensorrt_rtx") for plan in plans.values()):
        notes.append(
            "TensorRT-RTX lists a plan's layers before it compiles them for a GPU, "
            "and may then keep only the weights in INT8."
        )
    return report.extend({"int8_share": coverage}, notes)


def add_int8_speedup(
    report: ParityReport, fp16_bundle: Bundle, int8_backend: Backend, device_index: int
) -> ParityReport:
    """Return `report` with the speedup of `int8_backend` over `fp16_bundle` on the same backend, at batch size 1."""
    load_options = LoadOptions(fp16_bundle, device_index, for_verification=True)
    input_batch = GoldenSamples.from_bytes(fp16_bundle.read(GOLDEN)).inputs[:1]
    try:
        with closing(open_backend(load_options, int8_backend.name)) as fp16_backend:
            latency_ms = measure_median_ms(
                {"int8": partial(int8_backend.infer, input_batch), "fp16": partial(fp16_backend.infer, input_batch)}
            )
    except BackendError as error:  # The bundle is valid even if a second engine does not fit in memory.
        return report.extend({}, [f"INT8 could not be timed against FP16: {error}"])
    speedup = latency_ms["fp16"] / latency_ms["int8"]
    note = f"INT8 is no faster than FP16 on this machine ({speedup:.2f}× on {int8_backend.name}). It is only smaller."
    return report.extend({"int8_speed_up_over_fp16": speedup}, [note] if speedup < _MIN_SPEEDUP else [])
