"""Measure the CPU time per image with a backend that takes no time. It limits throughput when a GPU runs the network.

python -m benchmarks.cpu_overhead --photos DIR
"""

import argparse
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import forgedeploy
from benchmarks.server import Client
from benchmarks.targets import Targets
from forgedeploy.benchmarking.timer import measure_median_ms
from forgedeploy.images import render
from forgedeploy.images.decode import read_image
from forgedeploy.images.discovery import find_images_recursive
from forgedeploy.metadata import DecisionThreshold, ModelMetadata, Preprocessing
from forgedeploy.runtime.backends.base import BlockingBackend
from forgedeploy.runtime.localizer import Localizer

IMAGE_SETS = {"small": ((384, 256), 600), "12-megapixel": ((4000, 3000), 64)}
"""Each set has an image size (width, height) and an image count."""


class NullBackend(BlockingBackend):
    """This backend accepts a GPU's batch size, and returns the same probability map for every input."""

    name, precision, device, batch_size = "null", "none", "none", 64

    def __init__(self) -> None:
        logits = cv2.resize(
            np.random.default_rng(0).normal(-4, 1.5, (14, 14)), (224, 224), interpolation=cv2.INTER_CUBIC
        )
        self._probability = (1 / (1 + np.exp(-logits))).astype(np.float32)

    def _run(self, inputs: np.ndarray) -> np.ndarray:
        return np.repeat(self._probability[None], len(inputs), 0)


def create_null_localizer() -> Localizer:
    return Localizer(
        NullBackend(), ModelMetadata("null", {}, Preprocessing(224), verdict=DecisionThreshold(0.9, reason=None))
    )


def compose_camera_jpeg(sources: list[Path], first_index: int, width: int, height: int) -> bytes:
    """Return a JPEG of `width` by `height`, tiled from `sources` starting at `first_index`.

    The tiles are not scaled, so that the result has a camera's level of detail and bytes per pixel.
    """
    tiles = (read_image(sources[index % len(sources)]) for index in itertools.count(first_index))
    canvas, left, top, row_height = np.zeros((height, width, 3), np.uint8), 0, 0, height
    while top < height:
        tile = next(tiles)[: height - top, : width - left]
        canvas[top : top + len(tile), left : left + tile.shape[1]], row_height = tile, min(row_height, len(tile))
        if (left := left + tile.shape[1]) >= width:
            left, top, row_height = 0, top + row_height, height
    return render.encode_jpeg(canvas, 90)


def write_images(sources: list[Path], directory: Path, size: tuple[int, int], count: int) -> list[Path]:
    """Write `count` JPEGs of `size` (width, height), made from `sources`, to `directory`, and return their paths."""
    directory.mkdir()
    jpegs = [compose_camera_jpeg(sources, 13 * index, *size) for index in range(min(count, 8))]
    for index in range(count):
        (directory / f"{index}.jpg").write_bytes(jpegs[index % len(jpegs)])
    return sorted(directory.iterdir())


def measure_library_throughput(directory: Path) -> dict[str, float]:
    """Return the images per second of `locate_many` and `locate` on `directory`, in this process."""
    localizer, files = create_null_localizer(), sorted(directory.iterdir())
    output_directories = (directory.with_name(f"out-{os.getpid()}-{index}") for index in itertools.count())
    workloads = {
        "locate_many": lambda: [result.score for result in localizer.locate_many(files)],
        "locate": lambda: forgedeploy.locate(localizer, directory, next(output_directories), outputs=[]),
    }
    return {name: 1000 * len(files) / ms for name, ms in measure_median_ms(workloads, rounds=3).items()}


def run_server() -> None:
    """Serve the null backend on a free loopback port, which is printed."""
    from forgedeploy.serving import connections
    from forgedeploy.serving.app import create_app

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(listener.getsockname()[1], flush=True)
    connections.run_server(create_app(create_null_localizer()), listener)


def measure_throughput(directory: Path, cores: list[int]) -> dict[str, float]:
    """Return the images per second on `directory`, in processes pinned to `cores`. The HTTP clients share them."""

    set_affinity = partial(os.sched_setaffinity, 0, cores)

    def start_process(*arguments: object) -> subprocess.Popen[str]:
        command = [sys.executable, "-m", "benchmarks.cpu_overhead", *map(str, arguments)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=set_affinity)

    throughput, uploads = (
        json.loads(start_process("--time", directory).communicate()[0]),
        [path.read_bytes() for path in directory.iterdir()],
    )
    with start_process("--serve") as server, ThreadPoolExecutor(8, initializer=set_affinity) as pool:
        try:
            client = Client(int(server.stdout.readline()))

            def send_uploads() -> None:
                if set(pool.map(lambda upload: client.send_request("/v1/locate", upload)[0], uploads)) != {200}:
                    sys.exit("The server responded to an upload with a status other than 200.")

            return throughput | {
                "HTTP": 1000 * len(uploads) / measure_median_ms({"HTTP": send_uploads}, rounds=3)["HTTP"]
            }
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="A directory of camera photos, to compose the test images from.")
    parser.add_argument("--time", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve or arguments.time:
        return run_server() if arguments.serve else print(json.dumps(measure_library_throughput(arguments.time)))
    targets, localizer, cores = Targets(), create_null_localizer(), sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as temporary_directory:
        for (set_name, (size, count)), max_ratio in zip(IMAGE_SETS.items(), (1.4, 0.4), strict=True):
            files = write_images(
                list(find_images_recursive(arguments.photos)),
                directory := Path(temporary_directory, set_name),
                size,
                count,
            )[:8]
            workloads = {
                "decode": lambda files=files: [read_image(file).shape for file in files],
                "score": lambda files=files: [localizer.locate(file).score for file in files],
            }
            ms = {name: total / len(files) for name, total in measure_median_ms(workloads).items()}
            description = f"a {set_name} JPEG's score, {ms['score']:.2f} ms, over a full decode's {ms['decode']:.2f}"
            targets.check_maximum(description, ms["score"] / ms["decode"], max_ratio)
            one_core_rates, two_core_rates = (
                measure_throughput(directory, cores[:1]),
                measure_throughput(directory, cores[:2]),
            )
            for name in one_core_rates:
                description = (
                    f"{name} of {set_name} JPEGs, {two_core_rates[name]:.0f} per second on two cores, "
                    f"over {one_core_rates[name]:.0f} on one"
                )
                targets.check_minimum(description, two_core_rates[name] / one_core_rates[name], 1.8)
            with ThreadPoolExecutor(2) as pool:
                first_rates, second_rates = pool.map(partial(measure_throughput, directory), (cores[:1], cores[1:2]))
            for name in one_core_rates:
                print(f"       {name} with one process per core: {first_rates[name] + second_rates[name]:.0f}/s")
    targets.exit()


if __name__ == "__main__":
    main()
