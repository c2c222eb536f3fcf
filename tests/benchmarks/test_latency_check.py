"""Tests of CI's latency check, on a simulated clock."""

import time
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from benchmarks import regression
from benchmarks.reference_engine import freeze_graph, restore_graph


@pytest.fixture
def create_engine(monkeypatch):
    """Return a factory of stub engines. Each call advances the clock by its latency, and one in five is 60% slower."""
    clock, generator = [0.0], np.random.default_rng(0)

    def sleep(seconds):
        clock[0] += seconds

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(time, "sleep", sleep)

    def create(*latency_by_batch_size):
        return lambda inputs: sleep(
            latency_by_batch_size[len(inputs) - 1] * generator.uniform(1, 1.05) * generator.choice([1, 1, 1, 1, 1.6])
        )

    return create


def run_check(engine, reference, eager=None, baseline=None):
    measure = partial(regression.measure_speedups, engine, reference, eager, np.zeros(2))
    return regression.check_speedups(measure, baseline or {})


@pytest.mark.parametrize("latency", [0.01, 0.2, 1.0])
def test_unchanged_engine_passes_and_planted_slowdown_fails_at_any_cpu_speed(create_engine, latency):
    engine, reference = (create_engine(latency, 1.7 * latency) for _ in range(2))
    assert all(run_check(engine, reference) for _ in range(10))
    assert not run_check(partial(regression.infer_with_delay, engine), reference)


@pytest.mark.parametrize("latencies", [(0.026, 0.03), (0.02, 0.039)])
def test_slowdown_at_one_batch_size_fails(create_engine, latencies):
    assert not run_check(create_engine(*latencies), create_engine(0.02, 0.03))


def test_recorded_baseline_detects_slowdown_shared_with_reference(create_engine):
    baseline, eager = {"batch 1": 3, "batch 2": 4}, create_engine(0.06)
    assert run_check(create_engine(0.02, 0.03), create_engine(0.02, 0.03), eager, baseline)
    assert not run_check(create_engine(0.026, 0.039), create_engine(0.026, 0.039), eager, baseline)


def test_frozen_graph_replaces_only_weight_values():
    weight = np.random.default_rng(1).normal(size=(64, 64)).astype(np.float16)
    retained = {"indices": np.arange(64), "zeros": np.zeros(64, np.float32), "scalars": np.float32([0.5, 2])}
    initializers = [numpy_helper.from_array(array, name) for name, array in ({"weight": weight} | retained).items()]
    model = helper.make_model(helper.make_graph([], "graph", [], [], initializers))
    frozen_graph = freeze_graph(model.SerializeToString())
    restored_weight, *restored = onnx.load_from_string(restore_graph(frozen_graph)).graph.initializer
    assert len(frozen_graph) < weight.nbytes / 10 and restored == initializers[1:]
    array = numpy_helper.to_array(restored_weight)
    assert (array.shape, array.dtype) == (weight.shape, weight.dtype) and array.std() > 0
