"""Tests for `Localizer`, dynamic batching and process-level behavior."""

import io
import json
import os
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import forgedeploy
from forgedeploy import hardware
from forgedeploy.errors import BackendError, ImageError, NotAnImageError, UsageError
from forgedeploy.metadata import ModelMetadata, Preprocessing
from forgedeploy.runtime.backend_selection import get_unavailable_reason
from forgedeploy.runtime.backends.base import BlockingBackend
from forgedeploy.runtime.batching import Batcher
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.runtime.profiles import DEFAULT_PROFILES, Profile, get_graph_batch_sizes, split_batch
from forgedeploy.runtime.result import Result
from forgedeploy.utils.concurrency import get_cpu_count
from tests.helpers import make_box_mask, make_image, run_python, save_image

requires_no_gpu = pytest.mark.skipif(bool(hardware.list_gpus()), reason="requires a machine without a GPU")


class EchoBackend(BlockingBackend):
    """Outputs the first input channel, or NaN for 255. It records batch sizes and rejects concurrency."""

    name, precision, batch_size = "echo", "fp32", 4

    def __init__(self):
        self.batch_sizes, self._lock = [], threading.Lock()

    def _run(self, inputs):
        assert self._lock.acquire(blocking=False)
        self.batch_sizes.append(len(inputs))
        time.sleep(0.002)
        self._lock.release()
        return np.where(inputs[..., 0] == 255, np.nan, inputs[..., 0]).astype(np.float32)


@pytest.mark.parametrize("shape", [(1, 1), (16, 4000), (4000, 16), (301, 203)])
def test_result_has_image_size(localizer, shape):
    result = localizer.locate(make_image(0, *shape))
    assert result.probability.shape == result.mask.shape == shape and result.probability.dtype == np.float32
    assert 0 <= result.probability.min() <= result.score <= 1 and isinstance(result.forged, bool)


def test_all_source_types_give_same_result(localizer, tmp_path):
    images = [make_image(seed, 90, 120) for seed in range(20)]
    paths = [save_image(tmp_path / f"{index}.png", image) for index, image in enumerate(images)]
    for image, path, batched in zip(images, paths, localizer.locate_many(paths), strict=True):
        for source in (
            image,
            content := path.read_bytes(),
            bytearray(content),
            io.BytesIO(content),
            Image.open(path),
            np.asfortranarray(image),
        ):
            np.testing.assert_allclose(
                localizer.locate(source).probability,
                batched.probability,
                atol=0.01 if hardware.list_gpus() else 0,
                rtol=0,
            )


def test_locate_many_is_lazy_and_can_return_errors(localizer):
    endless_sources = (b"junk" if index == 1 else make_image() for index in range(10**9))
    results = localizer.locate_many(endless_sources, errors="return")
    assert [type(next(results)) for _ in range(3)] == [Result, NotAnImageError, Result]
    with pytest.raises(ImageError):
        list(localizer.locate_many([b"junk"]))


@pytest.mark.parametrize("backend", [None, "pytorch", "openvino", "onnxruntime"])
def test_checkpoint_matches_bundle_on_each_backend(checkpoint, localizer, backend):
    loaded = forgedeploy.load(checkpoint, backend)
    assert loaded.backend.name == (
        backend
        or (
            ("tensorrt", "onnxruntime-cuda")[bool(get_unavailable_reason("tensorrt"))]
            if hardware.list_gpus()
            else "openvino"
        )
    )
    for result in loaded.locate_many([make_image()] * 3):
        np.testing.assert_allclose(result.probability, localizer.locate(make_image()).probability, atol=0.05)


@requires_no_gpu
@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime-cuda"])
def test_requested_backend_never_falls_back(bundle, backend):
    with pytest.raises(BackendError, match="no NVIDIA GPU"):
        forgedeploy.load(bundle, backend)
    with pytest.raises(UsageError, match="Did you mean 'openvino'"):
        forgedeploy.load(bundle, "openvno")


def infer_constant(batcher, value):
    return batcher.infer(np.full((1, 8, 8, 3), value, np.uint8), ["probability"])["probability"][0, 0, 0]


def test_each_caller_gets_only_the_outputs_that_it_requested():
    batcher, requests = Batcher(backend := EchoBackend()), [["score"], ["probability"], ["score", "probability"]] * 20
    backend.pooling = "probabilities"

    def infer(index):
        return batcher.infer(np.full((1 + index % 2, 8, 8, 3), index, np.uint8), requests[index])

    with ThreadPoolExecutor(12) as pool:
        for index, outputs in enumerate(pool.map(infer, range(len(requests)))):
            assert list(outputs) == requests[index]
            assert all(len(array) == 1 + index % 2 and (array == index).all() for array in outputs.values())
    assert max(backend.batch_sizes) > 2
    with pytest.raises(UsageError, match="Did you mean 'score'"):
        backend.submit(np.zeros((1, 8, 8, 3), np.uint8), ["scores"])


def test_score_only_result_has_same_score_and_no_map(localizer):
    images = [make_image(seed) for seed in range(3)]
    for image, result in zip(images, localizer.locate_many(images, score_only=True), strict=True):
        expected = localizer.locate(image)
        assert (result.score, result.forged) == (expected.score, expected.forged)
        with pytest.raises(UsageError, match="score_only"):
            _ = result.mask


def test_batcher_returns_matching_output_to_each_caller():
    batcher = Batcher(backend := EchoBackend())
    with ThreadPoolExecutor(16) as pool:
        outputs = pool.map(lambda index: infer_constant(batcher, index), range(250))
    assert list(outputs) == list(range(250)) and max(backend.batch_sizes) == 4


def test_batcher_respects_max_in_flight():
    class CountingBackend(EchoBackend):
        max_in_flight, active_threads, peak_concurrency = 2, frozenset(), 0

        def _run(self, inputs):
            with self._lock:
                self.active_threads |= {threading.get_ident()}
                self.peak_concurrency = max(self.peak_concurrency, len(self.active_threads))
            time.sleep(0.002)
            with self._lock:
                self.active_threads -= {threading.get_ident()}
            return inputs[..., 0].astype(np.float32)

    batcher = Batcher(backend := CountingBackend())
    with ThreadPoolExecutor(12) as pool:
        outputs = pool.map(lambda index: infer_constant(batcher, index), range(250))
    assert list(outputs) == list(range(250)) and backend.peak_concurrency == 2


def test_locate_many_fills_large_batches_with_few_threads_and_preserves_order():
    backend = EchoBackend()
    backend.batch_size, backend.device = 32, "cuda:0"
    sources = [b"junk" if index % 50 == 7 else np.full((4, 4, 3), index % 200, np.uint8) for index in range(1500)]
    results, initial_thread_count = [], threading.active_count()
    for result in Localizer(backend, ModelMetadata("", {}, Preprocessing(4))).locate_many(sources, errors="return"):
        assert threading.active_count() <= initial_thread_count + get_cpu_count() + 1
        results.append(result)
    assert [isinstance(result, ImageError) or result.raw[0, 0] for result in results] == [
        index % 50 == 7 or index % 200 for index in range(1500)
    ]
    assert max(backend.batch_sizes) > get_cpu_count() + 2


def test_locate_many_fills_cpu_batches_regardless_of_core_count():
    class SlowBackend(EchoBackend):
        def _run(self, inputs):
            time.sleep(0.01 * len(inputs))
            return super()._run(inputs)

    (backend := SlowBackend()).batch_size = get_cpu_count() + 6
    images = [np.zeros((4, 4, 3), np.uint8)] * 6 * backend.batch_size
    assert len(list(Localizer(backend, ModelMetadata("", {}, Preprocessing(4))).locate_many(images))) == len(images)
    assert np.median(backend.batch_sizes) >= backend.batch_size - 1


def test_locate_many_does_not_delay_slow_source_to_fill_batch():
    backend, generated_indices = EchoBackend(), []
    backend.batch_size, backend.device = 32, "cuda:0"

    def generate_frames():
        for index in range(12):
            time.sleep(0.03)
            generated_indices.append(index)
            yield np.zeros((4, 4, 3), np.uint8)

    lags = [
        len(generated_indices) - index
        for index, _ in enumerate(
            Localizer(backend, ModelMetadata("", {}, Preprocessing(4))).locate_many(generate_frames())
        )
    ]
    assert len(lags) == 12 and max(lags) < 8


def test_batcher_raises_on_nan_and_recovers():
    batcher = Batcher(EchoBackend())
    with pytest.raises(BackendError, match="NaN"):
        infer_constant(batcher, 255)
    assert infer_constant(batcher, 1) == 1


def test_regions_are_connected_components_sorted_by_area():
    raw = make_box_mask().astype(np.float32)
    raw[40, 50] = 1
    assert Result(48, 64, ModelMetadata("", {}, Preprocessing(8)), 0.5, raw).regions == [
        (8, 8, 32, 16, 512),
        (50, 40, 1, 1, 1),
    ]


def test_split_batch_fits_profiles():
    batch_sizes = get_graph_batch_sizes(DEFAULT_PROFILES)
    assert batch_sizes == {1: 0, 2: 1, 4: 1, 8: 1, 16: 1, 32: 1}
    assert list(split_batch(67, list(batch_sizes))) == [(slice(0, 32), 32), (slice(32, 64), 32), (slice(64, 67), 4)]
    assert list(split_batch(1, list(get_graph_batch_sizes([Profile(3, 5, 6)])))) == [(slice(0, 1), 3)]


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_bundle_inference_uses_no_torch_or_telemetry(bundle, image_directory, tmp_path, backend):
    code = """
import json, os, sys
events = []
sys.addaudithook(lambda event, _: event.startswith(("socket.", "urllib.", "subprocess.")) and events.append(event))
import forgedeploy, forgedeploy.hardware as hardware
hardware.list_gpus = lambda: (hardware.Gpu("Simulated RTX 4090", 89, 13000),)
forgedeploy.locate(*sys.argv[1:4], backend=sys.argv[4])
print(json.dumps([list(sys.modules), events, os.environ.get("ORT_DISABLE_TELEMETRY")]))
"""
    (home := tmp_path / "home").mkdir()
    # Omit the CI variable, because the runtimes disable their telemetry when it is set.
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "FORGEDEPLOY_CACHE": str(tmp_path / "cache")}
    modules, network_events, ort_disable_telemetry = json.loads(
        run_python(code, bundle, image_directory, tmp_path / "out", backend, env=environment)
    )
    assert backend in modules and not {"torch", "onnx", "openvino_telemetry", "openvino.tools.ovc"} & set(modules)
    assert not {"cuda", "tensorrt", "tensorrt_rtx"} & set(modules)
    assert network_events == [] and list(home.iterdir()) == []
    assert ort_disable_telemetry == "1" or backend != "onnxruntime"


def test_locate_raises_when_image_exceeds_memory_limit(bundle, tmp_path):
    save_image(tmp_path / "huge.png", Image.new("1", (15_000, 15_000)))
    code = f"""
import resource, sys, forgedeploy
localizer = forgedeploy.load(sys.argv[1], "openvino")
localizer.warm_up()
used_bytes = int(open("/proc/self/statm").read().split()[0]) * {resource.getpagesize()}
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 500 * 2**20,) * 2)
try:
    localizer.locate(sys.argv[2])
except forgedeploy.ForgedeployError as error:
    print(error)
"""
    assert "does not fit in memory" in run_python(code, bundle, tmp_path / "huge.png")


@pytest.mark.parametrize("source_type", ["array", "bytearray", "image", "file object", "path"])
def test_locate_many_supports_generator_that_reuses_buffer(localizer, tmp_path, source_type):
    images = [make_image(seed) for seed in range(24)]

    def generate_frames():
        array, encoded, pil_image, file = (
            np.empty_like(images[0]),
            bytearray(),
            Image.new("RGB", (64, 48)),
            io.BytesIO(),
        )
        for image in images:
            array[:], encoded[:] = image, (path := save_image(tmp_path / "frame.bmp", image)).read_bytes()
            pil_image.paste(Image.fromarray(image))
            file.seek(0), file.write(encoded)
            yield {"array": array, "bytearray": encoded, "image": pil_image, "file object": file, "path": path}[
                source_type
            ]

    expected = [localizer.locate(image).score for image in images]
    assert [result.score for result in localizer.locate_many(generate_frames())] == pytest.approx(expected, abs=1e-3)


def test_locate_many_yields_results_before_generator_error(localizer):
    def generate_then_fail():
        yield from (make_image(seed) for seed in range(5))
        raise ConnectionError("the camera disconnected")

    results = []
    with pytest.raises(ConnectionError):
        results.extend(localizer.locate_many(generate_then_fail()))
    assert len(results) == 5


def test_locate_reads_pipe_and_rejects_invalid_source_type(localizer, tmp_path):
    read_fd, write_fd = os.pipe()
    os.write(write_fd, save_image(tmp_path / "a.png", make_image()).read_bytes())
    os.close(write_fd)
    with open(read_fd, "rb") as pipe:
        assert localizer.locate(pipe).score == localizer.locate(make_image()).score
    for invalid_source in (None, 3, io.StringIO("text")):
        with pytest.raises(ImageError, match="is not an image"):
            localizer.locate(invalid_source)


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_locate_after_close_raises_usage_error(bundle, backend):
    (localizer := forgedeploy.load(bundle, backend)).close()
    with pytest.raises(UsageError, match="has been closed"):
        localizer.locate(make_image())


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("warm_up", ["", "warm"])
def test_forked_child_produces_same_scores(bundle, image_directory, backend, warm_up):
    code = """
import glob, os, signal, sys, forgedeploy
localizer, paths = forgedeploy.load(*sys.argv[1:3]), glob.glob(sys.argv[3] + "/*") * 8
if sys.argv[4]:
    localizer.warm_up()
expected = [localizer.locate(path).score for path in paths]
if not (child_pid := os.fork()):
    signal.alarm(30)
    localizer.warm_up()
    print([result.score for result in localizer.locate_many(paths)] == expected, flush=True)
    os._exit(0)
os.waitpid(child_pid, 0)
"""
    assert run_python(code, bundle, backend, image_directory, warm_up, timeout=60).strip() == "True"


def test_fork_immediately_after_inference_does_not_deadlock(bundle, image_directory):
    code = """
import glob, os, signal, sys, forgedeploy
localizer, paths = forgedeploy.load(sys.argv[1], "openvino"), glob.glob(sys.argv[2] + "/*") * 4
for index in range(60):
    localizer.locate(paths[0]) if index < 40 else list(localizer.locate_many(paths[:4]))
    if not (child_pid := os.fork()):
        signal.alarm(10)
        localizer.warm_up()
        os._exit(0)
    assert not os.waitpid(child_pid, 0)[1]
print("done")
"""
    assert run_python(code, bundle, image_directory, timeout=90).strip() == "done"
