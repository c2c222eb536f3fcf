"""These tests verify the pixel budget at every entry point. benchmarks/commands.py measures the actual memory use."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import cv2
import pytest
from fastapi.testclient import TestClient

import forgedeploy
from forgedeploy.images import lazy_image, memory_budget
from forgedeploy.metadata import Preprocessing
from forgedeploy.serving.app import create_app
from forgedeploy.utils.concurrency import WeightedSemaphore
from tests.helpers import make_image, save_image, write_dataset


def post_images(localizer, data_directory):
    with TestClient(create_app(localizer), base_url="http://127.0.0.1") as client, ThreadPoolExecutor(8) as pool:
        list(
            pool.map(
                lambda path: client.post("/v1/locate", files={"image": path.read_bytes()}),
                data_directory.glob("images/*"),
            )
        )


ENTRY_POINTS = {
    "locate": lambda bundle, localizer, data_directory: forgedeploy.locate(
        localizer, data_directory / "images", data_directory / "out", outputs=[]
    ),
    "eval": lambda bundle, localizer, data_directory: forgedeploy.evaluate(bundle, data_directory),
    "synth": lambda bundle, localizer, data_directory: forgedeploy.synthesize(
        data_directory / "images", data_directory / "out"
    ),
    "serve": lambda bundle, localizer, data_directory: post_images(localizer, data_directory),
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_images_that_fill_budget_are_decoded_serially(bundle, localizer, tmp_path, monkeypatch, entry_point):
    decode_lock, overlapped = threading.Lock(), []

    def mock_imdecode(*arguments, original_imdecode=cv2.imdecode):
        overlapped.append(decode_lock.locked())
        with decode_lock:
            time.sleep(0.01)
            return original_imdecode(*arguments)

    monkeypatch.setattr(memory_budget, "_budget", WeightedSemaphore(64 * 64))
    monkeypatch.setattr(cv2, "imdecode", mock_imdecode)
    ENTRY_POINTS[entry_point](bundle, localizer, write_dataset(tmp_path, 8, 0, size=64))
    assert len(overlapped) >= 8 and not any(overlapped)


@pytest.mark.parametrize(("width", "expected_pixel_count"), [(128, 128 * 128 // 4), (129, 128 * 129)])
def test_jpeg_reserves_pixels_for_the_scale_that_is_decoded(tmp_path, monkeypatch, width, expected_pixel_count):
    monkeypatch.setattr(lazy_image, "reserve_pixel_budget", lambda count: nullcontext(pixel_counts.append(count)))
    pixel_counts, path = [], save_image(tmp_path / "a.jpg", make_image(0, 128, width))
    with lazy_image.open_lazy_image(path, Preprocessing(32, scaling="aligned")):
        assert pixel_counts == [expected_pixel_count]


def test_read_ahead_of_large_frames_is_bounded(localizer, monkeypatch):
    monkeypatch.setattr(memory_budget, "PIXEL_BUDGET", 48 * 64)
    generated = []
    for completed_count, _ in enumerate(
        localizer.locate_many(generated.append(1) or make_image() for _ in range(12)), 1
    ):
        assert len(generated) <= completed_count + 1
