"""Compare the latency of two models, interleaved so that the ratio holds on any machine, and profile one by layer."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from forgedeploy.benchmarking.latency import prepare_workloads
from forgedeploy.benchmarking.timer import time_interleaved
from forgedeploy.runtime.localizer import Localizer

_ROUND_COUNT = 9
_PROFILED_RUN_COUNT = 10


def compare_latency(
    localizer: Localizer, other_localizer: Localizer, batch_sizes: Sequence[int], seconds: float
) -> dict[str, Any]:
    """Time `localizer` and `other_localizer` interleaved at `batch_sizes`, for about `seconds` in total.

    The result has, for each workload, both median latencies and the median and interval of the per-round speedups.
    """
    workloads_by_model = prepare_workloads(localizer, batch_sizes), prepare_workloads(other_localizer, batch_sizes)
    workloads = {
        (name, model_index): workloads_by_model[model_index][name]
        for name in workloads_by_model[0]
        for model_index in (0, 1)
    }
    times = time_interleaved(workloads, _ROUND_COUNT, seconds / _ROUND_COUNT / len(workloads))

    def compare_workload(name: str) -> dict[str, float]:
        ms, other_ms = (
            1000 * np.array([np.median(durations) for durations in times[name, model_index]]) for model_index in (0, 1)
        )
        low, speedup, high = np.percentile(other_ms / ms, (12.5, 50, 87.5)).tolist()  # The second round from each end.
        return {
            "ms": np.median(ms).item(),
            "other_ms": np.median(other_ms).item(),
            "speed_up": speedup,
            "low": low,
            "high": high,
        }

    other_model_info = {
        "model": other_localizer.card.model,
        "backend": other_localizer.backend.name,
        "precision": other_localizer.backend.precision,
    }
    return other_model_info | {"work": {name: compare_workload(name) for name in workloads_by_model[0]}}


def profile_by_layer(localizer: Localizer) -> list[dict[str, Any]]:
    """Return the latency of each layer of `localizer` at batch size 1, slowest first.

    A runtime names a layer after the ONNX nodes in it, whose names start with the graph node's name.
    """
    size = localizer.card.preprocessing.size
    inputs = np.random.default_rng(0).integers(256, size=(1, size, size, 3), dtype=np.uint8)
    ms_by_layer: dict[tuple[str, str], float] = defaultdict(float)
    times: Mapping[tuple[str, str], float] = localizer.backend.profile_layers(inputs, _PROFILED_RUN_COUNT)
    for (name, layer_type), ms in times.items():
        ms_by_layer[name.partition("/")[0] or name, layer_type] += ms / _PROFILED_RUN_COUNT
    ranked, total_ms = sorted(ms_by_layer.items(), key=lambda item: -item[1]), sum(ms_by_layer.values())
    return [
        {"layer": name, "kind": layer_type, "ms": ms, "share": ms / total_ms} for (name, layer_type), ms in ranked if ms
    ]
