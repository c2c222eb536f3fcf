"""Tests for the OpenVINO backend: stream verification, fallback, BF16 and signal handling."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import forgedeploy
from forgedeploy import hardware
from forgedeploy.runtime.backend_selection import open_backend
from forgedeploy.runtime.backends import openvino_backend
from forgedeploy.runtime.backends.base import LoadOptions
from forgedeploy.runtime.batching import Batcher
from forgedeploy.utils.concurrency import get_cpu_count
from tests.helpers import make_image, rewrite_bundle, run_python
from tests.networks import create_exporter

requires_streams = pytest.mark.skipif(get_cpu_count() < 2, reason="streams require at least two cores")


@pytest.fixture(scope="module")
def exporter():
    return create_exporter("dfst-unet-small", size=56, heads=(1, 2))


def inject_stream_fault(monkeypatch, is_persistent, factor):
    """Multiply the second stream's outputs by `factor`. With `is_persistent`, do so for every second stream."""
    stream_indices, lock = {}, threading.Lock()

    def run_request(request, inputs, original=openvino_backend._run_request):
        if (thread := threading.current_thread()) is threading.main_thread():
            return original(request, inputs)
        with lock:
            index = stream_indices.setdefault(thread, len(stream_indices))
        return original(request, inputs) * np.float32(factor if (index % 2 if is_persistent else index == 1) else 1)

    monkeypatch.setattr(openvino_backend, "_run_request", run_request)


@requires_streams
@pytest.mark.parametrize("factor", [0, 0.999], ids=["large error", "within the golden tolerance"])
@pytest.mark.parametrize("is_persistent", [False, True])
def test_faulty_stream_is_never_used_for_inference(exporter, monkeypatch, warnings, is_persistent, factor):
    bundle, (inputs, expected) = exporter.create_bundle("fp32"), exporter.golden
    # A previous successful load must not exempt the next load from the check.
    open_backend(LoadOptions(bundle), "openvino").infer(inputs)
    inject_stream_fault(monkeypatch, is_persistent, factor)
    outputs = open_backend(LoadOptions(bundle), "openvino").infer(inputs[[1] * 32])
    np.testing.assert_allclose(outputs, expected[[1] * 32], atol=1e-4)
    assert len(warnings()) == is_persistent


def test_concurrent_calls_match_sequential_calls(exporter):
    backend, inputs = open_backend(LoadOptions(exporter.create_bundle("fp32")), "openvino"), exporter.golden.inputs
    single_outputs, batcher = [backend.infer(image[None]) for image in inputs], Batcher(backend)
    with ThreadPoolExecutor(3) as pool:
        outputs = pool.map(lambda index: batcher.infer(inputs[index % len(inputs), None])["probability"], range(90))
    assert all(np.array_equal(output, single_outputs[index % len(inputs)]) for index, output in enumerate(outputs))


def test_each_load_runs_golden_check_and_falls_back_on_failure(exporter, monkeypatch, warnings):
    monkeypatch.setattr(hardware, "list_gpus", tuple)
    assert open_backend(LoadOptions(bundle := exporter.create_bundle("fp32"))).name == "openvino"
    monkeypatch.setattr(openvino_backend, "_run_request", lambda _, inputs: np.zeros(inputs.shape[:3], np.float32))
    backend = open_backend(LoadOptions(bundle))
    assert backend.name == "onnxruntime" and "Trying the next" in warnings()[0]
    np.testing.assert_allclose(backend.infer(exporter.golden.inputs), exporter.golden.expected, atol=1e-4)


@pytest.mark.skipif(not hardware.has_cpu_bf16(), reason="needs a CPU with BF16")
def test_bf16_is_close_to_pytorch_and_batch_invariant():
    exporter = create_exporter("dfst-unet-small")
    backend = open_backend(LoadOptions(exporter.create_bundle("fp16"), for_verification=True), "openvino")
    inputs, expected = exporter.golden
    batch_outputs = backend.infer(inputs[[0, 1, 2, 0]])
    assert backend.precision == "bf16" and 1e-5 < np.abs(batch_outputs[:3] - expected).mean() < 0.005
    assert np.array_equal(batch_outputs[:3], np.concatenate([backend.infer(image[None]) for image in inputs]))


@pytest.mark.parametrize("passes_parity", [True, False])
def test_bf16_is_enabled_only_after_parity_check(bundle_copy, checkpoint, tmp_path, monkeypatch, passes_parity):
    """The BF16 backend is a stub that computes in FP32, so that this test runs on any CPU."""

    def remove_bf16_checks(bundle):
        bundle.report["checks"] = [check for check in bundle.report["checks"] if check["precision"] != "bf16"]
        bundle.allow_bf16 = True

    class StubBf16Backend(openvino_backend.OpenVinoBackend):
        def __init__(self, *arguments, bf16):
            super().__init__(*arguments, bf16=False)
            self.precision = "bf16" if bf16 else "fp32"

        def _submit(self, inputs):
            wait, error = super()._submit(inputs), np.float32(0.02 * (self.precision == "bf16" and not passes_parity))
            return lambda: wait() + error

        def _start(self):
            self._check_golden_outputs(lambda inputs: super(StubBf16Backend, self)._submit(inputs)())

    def get_loaded_precision():
        with forgedeploy.load(bundle_copy, "openvino") as localizer:
            assert localizer.locate(make_image()).score
            return localizer.backend.precision

    rewrite_bundle(bundle_copy, remove_bf16_checks)
    monkeypatch.setenv("FORGEDEPLOY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hardware, "has_cpu_bf16", lambda: True)
    monkeypatch.setattr(openvino_backend, "OpenVinoBackend", StubBf16Backend)
    assert (
        get_loaded_precision() == "fp32" and forgedeploy.verify(bundle_copy).passed and get_loaded_precision() == "fp32"
    )
    assert forgedeploy.verify(bundle_copy, checkpoint).passed and get_loaded_precision() == (
        "bf16" if passes_parity else "fp32"
    )


def test_signal_is_handled_after_closing_models_in_any_order_or_thread(bundle):
    code = """import gc, signal, sys, threading, forgedeploy
signal.signal(signal.SIGINT, lambda *_: print("handled"))
def close_models():
    while models:
        models.pop(0).close()
        gc.collect()
for close in (close_models, lambda: (thread := threading.Thread(target=close_models), thread.start(), thread.join())):
    models = [forgedeploy.load(sys.argv[1], "openvino") for _ in range(2)]
    close()
    signal.raise_signal(signal.SIGINT)"""
    assert run_python(code, bundle).split() == ["handled"] * 2


def test_threads_follow_the_cpu_quota(bundle, monkeypatch):
    monkeypatch.setattr("forgedeploy.utils.concurrency.read_cpu_quota", lambda: 1)
    with forgedeploy.load(bundle, "openvino") as localizer:
        assert localizer.backend._latency_request.get_compiled_model().get_property("INFERENCE_NUM_THREADS") == 1
