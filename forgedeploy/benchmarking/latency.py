"""Measure latency, throughput and memory for `bench`, interleaved with a fixed reference workload."""

import re
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from forgedeploy import hardware
from forgedeploy.benchmarking.timer import time_interleaved
from forgedeploy.data.synthetic_images import generate_forged_image
from forgedeploy.images import render
from forgedeploy.images.decode import read_image
from forgedeploy.images.resize import resize_to_input
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.runtime.result import Result
from forgedeploy.utils.concurrency import get_cpu_count

FORMAT = 1
IMAGE_SIZE = 640
_WARMUP_CALL_COUNT = 3
_GPU_REFERENCE_BYTES = 256 << 20


def get_machine_type(device: str) -> str:
    """Return a description of the hardware behind `device`. Timings are compared only where it is equal."""
    return (
        f"{hardware.get_cpu_name()}, {get_cpu_count()} cores"
        if device == "cpu"
        else hardware.list_gpus()[int(device[5:])].name
    )


def _create_reference_workload(device: str, resources: ExitStack) -> Callable[[], object]:
    """Return a workload on `device` that no change to the model or to forgedeploy can slow down."""
    if device == "cpu":
        left_matrix, right_matrix = np.ones((2048, 512), np.float32), np.ones((512, 512), np.float32)
        return partial(np.matmul, left_matrix, right_matrix, out=np.empty_like(left_matrix))
    from forgedeploy.runtime import cuda

    cuda.use_device(int(device.partition(":")[2]))
    stream = cuda.Stream(resources)
    address = cuda.allocate_device_memory(resources, _GPU_REFERENCE_BYTES)
    return lambda: (stream.fill(address, 0, _GPU_REFERENCE_BYTES), stream.synchronize())  # type: ignore[func-returns-value]


def _read_peak_memory_mb() -> float | None:
    """Return the peak resident memory on Linux, or None. `getrusage` would also count the parent process."""
    status_path = Path("/proc/self/status")
    match = re.search(r"VmHWM:\s*(\d+)", status_path.read_text()) if status_path.exists() else None
    return int(match[1]) / 1024 if match else None


def _compute_percentiles(round_durations: list[list[float]]) -> dict[str, float]:
    times = np.concatenate(round_durations) * 1000
    return {f"p{percentile}_ms": float(np.percentile(times, percentile)) for percentile in (50, 95, 99)} | {
        "calls": len(times)
    }


def _generate_jpeg() -> bytes:
    return render.encode_jpeg(generate_forged_image(0, IMAGE_SIZE).image)


def prepare_workloads(localizer: Localizer, batch_sizes: Sequence[int]) -> dict[str, Callable[[], object]]:
    """Return warmed-up workloads by name: `localizer.locate` on a JPEG, and the backend at each of `batch_sizes`."""
    encoded, preprocessing = _generate_jpeg(), localizer.card.preprocessing
    inputs = np.stack(
        [resize_to_input(read_image(encoded), preprocessing.size, preprocessing.scaling)] * max(batch_sizes)
    )
    workloads: dict[str, Callable[[], object]] = {"locate": lambda: localizer.locate(encoded).mask}
    workloads |= {
        f"batch {batch_size}": partial(localizer.backend.infer, inputs[:batch_size]) for batch_size in batch_sizes
    }
    for call in [*workloads.values()] * _WARMUP_CALL_COUNT:
        call()
    return workloads


def measure_latency(localizer: Localizer, batch_sizes: Sequence[int], seconds: float) -> dict[str, Any]:
    """Time `localizer` at each of `batch_sizes` for about `seconds` in total, and return the benchmark result."""
    backend, preprocessing, encoded = localizer.backend, localizer.card.preprocessing, _generate_jpeg()
    image, reduced_image = read_image(encoded), read_image(encoded, preprocessing.min_decode_size)
    preprocess, probability = (
        partial(resize_to_input, reduced_image, preprocessing.size, preprocessing.scaling),
        localizer.locate(encoded).raw,
    )

    def encode_outputs() -> object:
        result = Result(IMAGE_SIZE, IMAGE_SIZE, localizer.card, 0.0, probability)
        return (
            render.encode_mask_png(result.mask),
            render.encode_heatmap_png(result.probability),
            render.encode_overlay_jpeg(image, result.mask),
        )

    stages: dict[str, Callable[[], object]] = {
        "decode": partial(read_image, encoded, preprocessing.min_decode_size),
        "prepare": preprocess,
        "infer": partial(backend.infer, preprocess()[None]),
        "write": encode_outputs,
    }
    workloads = prepare_workloads(localizer, batch_sizes)
    round_count = 7
    with ExitStack() as resources:
        times = time_interleaved(
            {"reference": _create_reference_workload(backend.device, resources)} | workloads,
            round_count,
            seconds / round_count / (len(workloads) + 1),
        )
    stage_times = time_interleaved(stages, rounds=2, seconds=seconds / 100)
    # Noise only ever adds time, so the fastest call of a round is its best estimate.
    ratios = {
        name: statistics.median(
            min(durations) / min(reference_durations)
            for durations, reference_durations in zip(times[name], times["reference"], strict=True)
        )
        for name in workloads
    }
    latency_by_batch_size = {
        batch_size: _compute_percentiles(times[f"batch {batch_size}"]) for batch_size in batch_sizes
    }
    return {
        "format": FORMAT,
        "model": localizer.card.model,
        "backend": backend.name,
        "precision": backend.precision,
        "machine": get_machine_type(backend.device),
        "locate": _compute_percentiles(times["locate"]),
        "batches": [
            {"batch": batch_size, **row, "images_per_second": 1000 * batch_size / row["p50_ms"]}
            for batch_size, row in latency_by_batch_size.items()
        ],
        "stages_ms": {
            name: _compute_percentiles(round_durations)["p50_ms"] for name, round_durations in stage_times.items()
        },
        "reference_ms": _compute_percentiles(times["reference"])["p50_ms"],
        "ratios": ratios,
        "peak_memory_mb": _read_peak_memory_mb(),
        "hardware": hardware.describe_machine(),
    }
