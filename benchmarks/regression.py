"""CI's latency check: full-size DFST-UNet in FP16 on OpenVINO, at batch sizes 1 and 2, on any CPU.

python -m benchmarks.regression

The engine is timed interleaved with a frozen copy of its own graph (see `reference_engine`), which needs no stored
timing. An OpenVINO upgrade would slow both alike, so on a machine type that has a recorded baseline, the speedup over
eager PyTorch is checked too.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.reference_engine import create_reference_engine, freeze_graph
from forgedeploy.benchmarking.latency import get_machine_type
from forgedeploy.benchmarking.timer import time_interleaved
from forgedeploy.export.exporter import Exporter
from forgedeploy.models.checkpoint import Checkpoint
from forgedeploy.runtime.backend_selection import open_backend
from forgedeploy.runtime.backends.base import LoadOptions
from forgedeploy.runtime.bundle import CPU_GRAPH
from forgedeploy.runtime.golden import Infer
from forgedeploy.utils.concurrency import get_cpu_count
from forgedeploy.utils.files import encode_json

BASELINES_PATH = Path(__file__).parent / "baselines.json"
FROZEN_GRAPH_PATH = Path(__file__).parent / "reference_graph.onnx.xz"
PLANTED_SLOWDOWN = 0.3
TOLERANCES = {
    "reference": 0.14,  # The geometric midpoint between no slowdown and PLANTED_SLOWDOWN.
    "eager": 0.2,  # Contention affects eager PyTorch and the engine differently.
}
"""The relative slowdown that is accepted as noise, for each comparison."""
MAX_ATTEMPTS = 3
_ROUND_COUNT, _ROUND_SECONDS = 5, 0.15
_BATCH_SIZES = 2, 1

Comparison = tuple[str, int]
"""The name of what the engine is compared with (a key of `TOLERANCES`), and the engine's batch size."""


def measure_speedups(
    engine: Infer, reference: Infer, eager: Infer | None, inputs: np.ndarray
) -> dict[Comparison, list[float]]:
    """Return the per-image speedup of `engine` in each round, over `reference` and over `eager` at batch size 1."""
    workloads = {
        (name, batch_size): partial(infer, inputs[:batch_size])
        for batch_size in _BATCH_SIZES
        for name, infer in (("reference", reference), ("engine", engine))
    }
    if eager:
        workloads["eager", 1] = partial(eager, inputs[:1])
    # Noise and cold caches only add time, so the fastest call of a round is its best estimate.
    seconds_per_image = {
        (name, batch_size): np.array([min(durations) for durations in rounds]) / batch_size
        for (name, batch_size), rounds in time_interleaved(workloads, _ROUND_COUNT, _ROUND_SECONDS, False).items()
    }
    return {
        (name, batch_size): (seconds_per_image[key] / seconds_per_image["engine", batch_size]).tolist()
        for batch_size in sorted(_BATCH_SIZES)
        for name, key in (("reference", ("reference", batch_size)), ("eager", ("eager", 1)))
        if key in workloads
    }


def check_speedups(measure: Callable[[], Mapping[Comparison, list[float]]], baseline: Mapping[str, float]) -> bool:
    """Return whether each median speedup from `measure` is within tolerance: of 1, or for eager, of `baseline`.

    After a failure it measures again, and takes the medians over the rounds of all attempts.
    """
    speedups: dict[Comparison, list[float]] = {}
    for _ in range(MAX_ATTEMPTS):
        has_passed = True
        for (name, batch_size), new_speedups in measure().items():
            speedups.setdefault((name, batch_size), []).extend(new_speedups)
            speedup = statistics.median(speedups[name, batch_size])
            minimum = (baseline[f"batch {batch_size}"] if name == "eager" else 1) / (1 + TOLERANCES[name])
            has_passed &= speedup >= minimum
            print(f"batch {batch_size}: {speedup:.2f}× the speed of {name} (at least {minimum:.2f})", flush=True)
        if has_passed:
            return True
    return False


def infer_with_delay(infer: Infer, inputs: np.ndarray) -> np.ndarray:
    """Return `infer(inputs)`, after taking longer by the fraction `PLANTED_SLOWDOWN`."""
    start_time = time.perf_counter()
    outputs = infer(inputs)
    time.sleep(PLANTED_SLOWDOWN * (time.perf_counter() - start_time))
    return outputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true", help="Write this machine type's baseline. Keep it idle.")
    parser.add_argument("--freeze", action="store_true", help="Make the current graph the reference.")
    parser.add_argument(
        "--prove",
        type=int,
        nargs="?",
        const=10,
        metavar="RUNS",
        help="Check that RUNS unchanged runs (10 by default) pass, and that a planted 30%% slowdown fails.",
    )
    arguments, machine = parser.parse_args(), get_machine_type("cpu")
    baselines = json.loads(BASELINES_PATH.read_bytes())
    torch.manual_seed(0)
    torch.set_num_threads(get_cpu_count())  # Otherwise OMP_NUM_THREADS would change the speedup over eager PyTorch.
    exporter = Exporter(Checkpoint.create_untrained("dfst-unet"))
    bundle, inputs = exporter.create_bundle("fp16"), exporter.golden.inputs
    if arguments.freeze:
        FROZEN_GRAPH_PATH.write_bytes(freeze_graph(bundle.read(CPU_GRAPH)))
    backend = open_backend(LoadOptions(bundle, for_verification=True), "openvino")
    engine, reference = backend.infer, create_reference_engine(FROZEN_GRAPH_PATH.read_bytes())
    for infer in (engine, reference):  # The first batch initializes the streams.
        infer(inputs[:2])
    eager = exporter.reference.infer if arguments.record or machine in baselines else None
    measure = partial(measure_speedups, reference=reference, eager=eager, inputs=inputs)
    if arguments.record:
        runs = [measure(engine) for _ in range(MAX_ATTEMPTS)]
        baselines[machine] = {
            f"batch {batch_size}": round(np.median([run["eager", batch_size] for run in runs]).item(), 2)
            for batch_size in sorted(_BATCH_SIZES)
        }
        BASELINES_PATH.write_bytes(encode_json(baselines))
    baseline = baselines.get(machine, {})
    print(f"{machine}, in {backend.precision}, {'with' if baseline else 'without'} a recorded baseline")
    for _ in range(arguments.prove or 1):
        if not check_speedups(partial(measure, engine), baseline):
            sys.exit("The engine's latency has regressed. If that is intended, run this with --freeze --record.")
    if arguments.prove:
        print(f"With a planted slowdown of {PLANTED_SLOWDOWN:.0%}, against the reference alone:")
        if check_speedups(partial(measure, partial(infer_with_delay, engine), eager=None), {}):
            sys.exit("The planted slowdown passed. If the engine is now faster than the reference, use --freeze.")


if __name__ == "__main__":
    main()
