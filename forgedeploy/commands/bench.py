"""The `bench` command measures latency, throughput and memory, and detects regressions."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from forgedeploy.benchmarking import regression
from forgedeploy.benchmarking.comparison import compare_latency, profile_by_layer
from forgedeploy.benchmarking.latency import measure_latency
from forgedeploy.errors import UsageError
from forgedeploy.loading import load, open_bundle, resolve_model_path
from forgedeploy.runtime.profiles import MAX_BATCH
from forgedeploy.utils.files import StrPath, encode_json
from forgedeploy.utils.output_directory import get_producer_tag, require_writable_file, write_file
from forgedeploy.utils.progress import log
from forgedeploy.utils.validation import validate_range

_MAX_RETRIES = 2
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def bench(
    model: StrPath,
    baseline: StrPath | None = None,
    *,
    against: StrPath | None = None,
    min_speed_up: float | None = None,
    profile: bool = False,
    batches: Sequence[int] = (1, 8),
    seconds: float = 20,
    tolerance: float = regression.TOLERANCE,
    out: StrPath | None = None,
    plot: StrPath | None = None,
    backend: str | None = None,
    device: int = 0,
) -> dict[str, Any]:
    """Benchmark `model` at each batch size in `batches` for about `seconds`, and return the measurements.

    With `baseline`, `result["comparison"]["regressions"]` lists the metrics that regressed or could not be compared.
    With `min_speed_up`, `result["against"]["misses"]` lists the workloads whose speedup over `against` is lower.
    """
    if min_speed_up is not None:
        validate_range("--min-speed-up", min_speed_up, 0, 1000)
        if against is None:
            raise UsageError(f"--min-speed-up {min_speed_up} compares two models. Specify the other with --against.")
    for batch_size in batches or [0]:
        validate_range("A batch size", batch_size, 1, MAX_BATCH, integer=True)
    validate_range("--seconds", seconds, 0.001, 86_400)
    validate_range("--tolerance", tolerance, 0, 10)
    if plot and Path(plot).suffix.lower() not in _PLOT_SUFFIXES:
        raise UsageError(f"--plot must end in .png, .svg or .pdf, got {plot}.")
    for path in filter(None, (out, plot)):
        require_writable_file(Path(path), "bench")
    baseline_result = regression.read_baseline(Path(baseline)) if baseline else None
    start_time = time.perf_counter()
    with load(model, backend, device) as localizer:
        static_fields: dict[str, Any] = {"load_seconds": time.perf_counter() - start_time}
        static_fields["structure"] = (
            regression.get_structural_metrics(open_bundle(model).report) if resolve_model_path(model).is_dir() else {}
        )
        if against is not None:
            resolve_model_path(against)
        for attempt in range(1 + _MAX_RETRIES):
            log.info("Timing again, to confirm a slowdown." if attempt else "Timing.")
            result: dict[str, Any] = (
                {"made_by": "Made by forgedeploy bench"} | measure_latency(localizer, batches, seconds) | static_fields
            )
            if baseline_result:
                result["comparison"] = regression.compare_with_baseline(result, baseline_result, tolerance)
            if not baseline_result or not result["comparison"]["slower"]:
                break
        if against is not None:
            with load(against, backend, device) as other_localizer:
                result["against"] = model_comparison = compare_latency(localizer, other_localizer, batches, seconds)
            model_comparison["misses"] = [
                name
                for name, workload in model_comparison["work"].items()
                if workload["speed_up"] < (min_speed_up or 0)
            ]
        if profile:
            result["profile"] = profile_by_layer(localizer)
    if out and baseline and Path(out).resolve() == Path(baseline).resolve() and result["comparison"]["regressions"]:
        log.warning("--out %s is also --baseline and this run failed the comparison, so it was not overwritten.", out)
    elif out:
        write_file(Path(out), "bench", encode_json(result | {"made_by": get_producer_tag("bench")}))
    if plot:
        from forgedeploy.benchmarking.plot import plot_benchmark

        write_file(
            Path(plot), "bench", plot_benchmark(result, Path(plot).suffix[1:].lower(), get_producer_tag("bench"))
        )
    return result
