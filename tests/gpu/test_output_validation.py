"""Tests that no invalid output is returned silently, under faults that only a simulated GPU can inject."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

from forgedeploy.errors import BackendError, GpuMemoryError, InvalidOutputError, UsageError
from forgedeploy.runtime.backend_selection import open_backend
from forgedeploy.runtime.backends.base import LoadOptions
from forgedeploy.runtime.batching import Batcher

pytestmark = pytest.mark.simulated
parametrize_library = pytest.mark.parametrize("library", ["tensorrt_rtx", "tensorrt"])


def open_fp32_backend(tiny_exporter, backend="tensorrt", device_index=0):
    """Open an FP32 bundle on `backend` and return a context manager that closes it."""
    return closing(
        open_backend(
            LoadOptions(tiny_exporter.create_bundle("fp32"), device_index, lambda: tiny_exporter.checkpoint.network),
            backend,
        )
    )


def has_correct_output(backend, tiny_exporter, batch_size, seed=0):
    """Return whether `backend` returns the expected outputs for `batch_size` randomly chosen golden inputs."""
    indices = np.random.default_rng(seed).integers(3, size=batch_size)
    return np.allclose(
        backend.infer(tiny_exporter.golden.inputs[indices]), tiny_exporter.golden.expected[indices], atol=0.01
    )


@pytest.mark.parametrize(
    ("library", "backend", "fault", "message"),
    [
        ("tensorrt_rtx", "tensorrt", "logs an error and returns True", "kernel could not be compiled"),
        ("tensorrt_rtx", "tensorrt", "enqueue refused", "Enqueue failed"),
        ("tensorrt_rtx", "tensorrt", "writes nothing", "wrote no output"),
        ("tensorrt_rtx", "tensorrt", "copy does nothing", "wrote no output"),
        ("tensorrt_rtx", "tensorrt", "launch failure", "cudaErrorLaunchFailure"),
        ("tensorrt", "tensorrt", "replay does nothing", "wrote no output"),
        ("tensorrt", "pytorch-fused", "replay does nothing", "NaN"),
    ],
)
def test_failed_launch_raises_and_next_launch_succeeds(simulate, tiny_exporter, library, backend, fault, message):
    machine = simulate(libraries=[library])
    with open_fp32_backend(tiny_exporter, backend) as engine:
        assert has_correct_output(engine, tiny_exporter, 1)
        machine.faults[fault] = True
        with pytest.raises(BackendError, match=message):
            engine.infer(tiny_exporter.golden.inputs[:1])
        machine.faults.clear()
        assert has_correct_output(engine, tiny_exporter, 1)


@parametrize_library
@pytest.mark.parametrize(
    "fault", ["no context", "no profile", "no shape", "no address", "out of memory", "enqueue refused"]
)
def test_each_context_setup_step_is_checked(simulate, tiny_exporter, library, fault):
    machine = simulate(libraries=[library])
    with open_fp32_backend(tiny_exporter) as engine:
        machine.faults[fault] = True
        with pytest.raises(GpuMemoryError if fault in ("no context", "out of memory") else BackendError):
            engine.infer(tiny_exporter.golden.inputs)
        machine.faults.clear()
        assert has_correct_output(engine, tiny_exporter, 3)


def test_failed_enqueue_ends_graph_capture(simulate, tiny_exporter):
    machine = simulate(libraries=["tensorrt"])
    with open_fp32_backend(tiny_exporter) as engine:
        machine.faults["enqueue refused"] = lambda stream, **_: machine.streams[stream].captured is not None
        with pytest.raises(BackendError, match="Enqueue failed"):
            engine.infer(tiny_exporter.golden.inputs)
        machine.faults.clear()
        assert has_correct_output(engine, tiny_exporter, 3)


def make_stale_corruption():
    """Return a function that replaces the last output of each batch with that of the first batch."""
    last_outputs = []
    return lambda outputs: np.concatenate(
        [outputs[:-1], (last_outputs.append(outputs[-1:].copy()), last_outputs[0])[1]]
    )


CORRUPTION_FACTORIES = {
    "swapped": lambda: lambda outputs: outputs[[3, 1, 2, 0, 4, 5, 6, 7]],
    "repeated": lambda: lambda outputs: outputs[[0, 1, 2, 3, 4, 5, 0, 7]],
    "stale": make_stale_corruption,
    "zeroed": lambda: lambda outputs: outputs * (np.arange(8) != 5)[:, None, None],
}


@pytest.mark.parametrize("corruption", CORRUPTION_FACTORIES)
def test_batch_size_with_corrupt_rows_always_raises(simulate, tiny_exporter, corruption):
    machine, corrupt = simulate(), CORRUPTION_FACTORIES[corruption]()
    machine.faults["wrong rows"] = lambda size, **_: size == 8 and corrupt
    with open_fp32_backend(tiny_exporter) as engine:
        for _ in range(2):
            with pytest.raises(InvalidOutputError, match="in a batch of 8"):
                engine.infer(np.zeros((7, 32, 32, 3), np.uint8))
        assert has_correct_output(engine, tiny_exporter, 4) and has_correct_output(engine, tiny_exporter, 16)


def test_second_execution_slot_is_verified(simulate, tiny_exporter):
    machine = simulate()
    with open_fp32_backend(tiny_exporter) as engine:
        (first_stream,) = machine.streams
        machine.faults["wrong rows"] = lambda stream, **_: stream != first_stream and np.flipud
        assert has_correct_output(engine, tiny_exporter, 32)
        with pytest.raises(InvalidOutputError):
            engine.infer(np.zeros((64, 32, 32, 3), np.uint8))


@parametrize_library
def test_memory_use_is_proportional_to_batch_size(simulate, tiny_exporter, library):
    machine = simulate(libraries=[library])
    with open_fp32_backend(tiny_exporter) as engine:
        assert has_correct_output(engine, tiny_exporter, 1)
        single_image_bytes = machine.peak_bytes
        assert len(machine.streams) == 1 and has_correct_output(engine, tiny_exporter, 64)
        assert machine.peak_bytes == 64 * single_image_bytes


@parametrize_library
@pytest.mark.parametrize("release_method", ["close", "drop"])
def test_all_resources_are_released_in_order(simulate, tiny_exporter, library, release_method):
    machine = simulate(libraries=[library])
    engine = open_fp32_backend(tiny_exporter).thing
    assert has_correct_output(engine, tiny_exporter, 40)
    if release_method == "close":
        engine.close()
        with pytest.raises(UsageError, match="closed"):
            engine.infer(tiny_exporter.golden.inputs)
    else:
        del engine
        gc.collect()
    assert (machine.violations, machine.count_leaks()) == ([], {})


def test_each_thread_uses_selected_gpu(simulate, tiny_exporter):
    machine = simulate("A10", "L4")
    with open_fp32_backend(tiny_exporter, device_index=1) as engine, ThreadPoolExecutor(1) as executor:
        assert executor.submit(has_correct_output, engine, tiny_exporter, 5).result()
        assert {block.device for block in machine.blocks} == {1, None}


@parametrize_library
def test_submitted_batches_overlap_on_two_streams(simulate, tiny_exporter, library):
    machine, golden = simulate(libraries=[library]), tiny_exporter.golden
    with open_fp32_backend(tiny_exporter) as engine:
        for _ in range(2):  # The first round prepares the second execution slot.
            batches = [engine.submit(golden.inputs[[index]], ["probability"]) for index in range(2)]
            busy_stream_count = sum(bool(stream.pending) for stream in machine.streams.values())
            for index in (1, 0):
                np.testing.assert_allclose(batches[index].wait()["probability"][0], golden.expected[index], atol=0.01)
        assert busy_stream_count == 2


def test_closing_fails_a_pending_batch(simulate, tiny_exporter):
    simulate()
    with open_fp32_backend(tiny_exporter) as engine:
        batch = engine.submit(tiny_exporter.golden.inputs)
    with pytest.raises(BackendError, match="closed or reset"):
        batch.wait()


def test_pytorch_out_of_memory_raises_gpu_memory_error(simulate, tiny_exporter):
    machine = simulate()
    with open_fp32_backend(tiny_exporter, "pytorch-fused") as engine:
        machine.faults["torch is out of memory"] = True
        with pytest.raises(GpuMemoryError):
            engine.infer(tiny_exporter.golden.inputs)


@pytest.mark.slow
@parametrize_library
def test_concurrent_outputs_are_correct_under_random_faults(simulate, tiny_exporter, library):
    machine, fault_rng = simulate(libraries=[library]), random.Random(0)
    inputs = np.random.default_rng(0).integers(256, size=(50, 32, 32, 3), dtype=np.uint8)
    expected = tiny_exporter.reference.infer(inputs)

    def infer_with_retries(seed):
        rng = np.random.default_rng(seed)
        indices = rng.integers(50, size=rng.choice([1, 1, 1, 2, 3, 7, 16, 33, 70]))
        for failures in range(100):
            try:
                return np.allclose(
                    batcher.infer(inputs[indices], ["probability"])["probability"], expected[indices], atol=1e-4
                ), failures
            except BackendError:
                continue

    with open_fp32_backend(tiny_exporter) as engine, ThreadPoolExecutor(16) as pool:
        batcher = Batcher(engine)
        for fault in ("logs an error and returns True", "writes nothing", "replay does nothing", "launch failure"):
            machine.faults[fault] = lambda **_: fault_rng.random() < 0.003
        for fault in ("no context", "out of memory", "no shape"):
            machine.faults[fault] = lambda **_: fault_rng.random() < 0.02
        matches, failures = zip(*pool.map(infer_with_retries, range(2000)), strict=True)
        machine.faults.clear()
    assert sum(matches) == 2000 and sum(failures) > 10
    assert (machine.violations, machine.count_leaks()) == ([], {})


def _patch_shared_workspace(patch):
    from forgedeploy.runtime.trt_engine import ExecutionSlot

    def allocate(slot, *sizes, original=ExecutionSlot._allocate):
        original(slot, *sizes)
        slot._workspace = slot._engine.slots[0]._workspace

    patch.setattr(ExecutionSlot, "_allocate", allocate)


def _patch_wrong_batch_size(patch):
    from forgedeploy.runtime.trt_engine import ExecutionSlot

    patch.setattr(
        ExecutionSlot,
        "start",
        lambda slot, size, *arguments, original=ExecutionSlot.start: original(slot, min(slot.launchers), *arguments),
    )


def _patch_early_engine_release(patch):
    from forgedeploy.runtime.trt_engine import Engine

    patch.setattr(
        Engine, "release", lambda engine, original=Engine.release: (setattr(engine, "_engine", None), original(engine))
    )


def _patch_early_memory_release(patch):
    from forgedeploy.runtime.trt_engine import Engine

    patch.setattr(
        Engine,
        "release",
        lambda engine, original=Engine.release: ([slot.free() for slot in engine.slots], original(engine)),
    )


MUTATIONS = {
    "no mutation": (lambda patch: None, None),
    "a missing synchronization": (
        lambda patch: patch.setattr("forgedeploy.runtime.cuda.Stream.synchronize", lambda _: None),
        "no output",
    ),
    "a buffer shared by two execution slots": (_patch_shared_workspace, "two streams"),
    "a graph replayed at another size": (_patch_wrong_batch_size, "no output"),
    "the engine released before its contexts": (_patch_early_engine_release, "ICudaEngine was released before"),
    "memory released before its contexts": (_patch_early_memory_release, "freed before a context"),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_mutation_is_detected(simulate, tiny_exporter, monkeypatch, mutation):
    from tests.gpu.simulated.machine import ApiViolation

    machine, (apply_mutation, expected_message), messages = simulate(libraries=["tensorrt"]), MUTATIONS[mutation], []
    apply_mutation(monkeypatch)
    try:
        with ExitStack() as stack:
            engine = stack.enter_context(open_fp32_backend(tiny_exporter))
            assert all(has_correct_output(engine, tiny_exporter, batch_size) for batch_size in (64, 1, 8, 64))
    except (BackendError, ApiViolation) as error:
        messages.append(str(error))
    messages += machine.violations
    assert any(expected_message in message for message in messages) if expected_message else not messages
    engine = stack = None
    gc.collect()
    for collection in (machine.violations, machine.blocks, machine.streams, machine.graphs, machine.live_objects):
        collection.clear()


@parametrize_library
def test_profile_layers_leaves_engine_usable(simulate, tiny_exporter, library):
    simulate(libraries=[library])
    with open_fp32_backend(tiny_exporter) as engine:
        layer_times = engine.profile_layers(tiny_exporter.golden.inputs[:1], 3)
        assert (
            len(layer_times) > 10
            and min(layer_times.values()) == pytest.approx(0.03)
            and has_correct_output(engine, tiny_exporter, 2)
        )
    with (
        open_fp32_backend(tiny_exporter, "onnxruntime-cuda") as engine,
        pytest.raises(UsageError, match="no per-layer timings"),
    ):
        engine.profile_layers(tiny_exporter.golden.inputs[:1], 1)
