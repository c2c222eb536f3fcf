"""Measure whole commands, each in a new process: startup, directories, large images and builds.

python -m benchmarks.commands BUNDLE --photos DIR [--checkpoint FILE --data DIR]
"""

import argparse
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import forgedeploy
from benchmarks.server import measure_server_memory
from benchmarks.targets import Targets
from forgedeploy.benchmarking.timer import measure_median_ms
from forgedeploy.images import render
from forgedeploy.images.decode import read_image
from forgedeploy.images.discovery import find_images_recursive
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.utils.concurrency import map_ordered
from forgedeploy.utils.files import write_bytes

SECTIONS = "start", "directory", "large", "huge"

# A child's peak memory starts at its parent's, so a small intermediate process starts the command.
_MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9)
"""


def measure_command(*arguments: object) -> tuple[float, float]:
    """Run the CLI with `arguments`, and return its duration in seconds and its peak memory in GB."""
    command = [sys.executable, "-c", _MEASUREMENT_SCRIPT, sys.executable, "-m", "forgedeploy", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    seconds, memory_gb = map(float, process.stdout.split())
    return seconds, memory_gb


def measure_engine_throughput(localizer: Localizer) -> float:
    """Return the images per second of `localizer`'s backend alone, in full batches."""
    size, batch_size = localizer.card.preprocessing.size, localizer.backend.batch_size
    inputs = np.random.default_rng(0).integers(256, size=(batch_size, size, size, 3), dtype=np.uint8)
    return (
        1000 * batch_size / measure_median_ms({"": partial(localizer.backend.infer, inputs)}, rounds=1, seconds=5)[""]
    )


def check_startup(bundle: str, image_path: Path, temporary_directory: Path, targets: Targets) -> None:
    """Check the time and memory that a new process needs for `--help`, and for `image_path`."""
    targets.check_maximum("--help, seconds", statistics.median(measure_command("--help")[0] for _ in range(5)), 0.3)
    runs = [
        measure_command("locate", bundle, image_path, "--out", temporary_directory / f"one{index}")
        for index in range(4)
    ][1:]
    targets.check_maximum("one image in a new process, seconds", statistics.median(seconds for seconds, _ in runs), 2)
    targets.check_maximum("one image in a new process, GB", max(memory_gb for _, memory_gb in runs), 1)


def check_directory_throughput(
    bundle: str, localizer: Localizer, paths: list[Path], temporary_directory: Path, targets: Targets
) -> None:
    """Check the throughput and memory growth of `locate` on 1,000 copies of the images at `paths`."""
    memory_by_count = {}
    initial_engine_rate = measure_engine_throughput(localizer)
    for count in (100, 1000):
        (image_directory := temporary_directory / f"photos{count}").mkdir()
        for index, path in zip(range(count), itertools.cycle(paths)):
            shutil.copy(path, image_directory / f"{index}{path.suffix}")
        memory_by_count[count] = measure_command(
            "locate", bundle, image_directory, "--out", temporary_directory / f"out{count}"
        )[1]
    seconds, _ = measure_command(
        "locate", bundle, image_directory, "--out", temporary_directory / "masks", "--write", "mask"
    )
    rate, engine_rate = 1000 / seconds, (initial_engine_rate + measure_engine_throughput(localizer)) / 2
    targets.check_minimum(
        f"1,000 masks at {rate:.1f} per second, as a fraction of the engine's {engine_rate:.1f}",
        rate / engine_rate,
        0.8,
    )
    description = f"memory for 1,000 images with all outputs, {memory_by_count[1000]:.2f} GB, over that for 100"
    targets.check_maximum(description, memory_by_count[1000] / memory_by_count[100], 1.1)


def check_huge_image_memory(bundle: str, paths: list[Path], temporary_directory: Path, targets: Targets) -> None:
    """Check the peak memory for sixteen 48-megapixel images against that for one."""
    noise, mask = np.random.default_rng(0).integers(0, 12, (6000, 8000, 3), np.uint8), np.zeros((6000, 8000), bool)
    mask[1000:3000, 2000:5000] = True
    for index, path in enumerate(paths[:16]):
        encoded = render.encode_jpeg(cv2.add(cv2.resize(read_image(path), (8000, 6000)), noise), 85)
        for name in ("sixteen", "one")[: 1 + (index == 0)]:
            write_bytes(temporary_directory / name / "images" / f"{index}.jpg", encoded)
            write_bytes(temporary_directory / name / "masks" / f"{index}.png", render.encode_mask_png(mask))
    commands = {
        "locate": lambda data_directory: measure_command(
            "locate", bundle, data_directory / "images", "--out", data_directory / "out"
        )[1],
        "eval": lambda data_directory: measure_command("eval", bundle, "--data", data_directory)[1],
        "serve": lambda data_directory: measure_server_memory(bundle, sorted((data_directory / "images").iterdir())),
    }
    for name, measure_memory in commands.items():
        single_image_gb, sixteen_images_gb = (
            measure_memory(temporary_directory / "one"),
            measure_memory(temporary_directory / "sixteen"),
        )
        targets.check_maximum(
            f"{name} of sixteen 48-megapixel images, {sixteen_images_gb:.2f} GB, over one",
            sixteen_images_gb / single_image_gb,
            2,
        )


def check_large_image_latency(
    localizer: Localizer, paths: list[Path], temporary_directory: Path, targets: Targets
) -> None:
    """Check the latency of `locate` on 12-megapixel JPEGs against decoding and encoding alone."""
    (image_directory := temporary_directory / "large").mkdir()
    noise = np.random.default_rng(0).integers(0, 12, (3000, 4000, 3), np.uint8)
    for index, path in enumerate(paths[:16]):
        enlarged = cv2.resize(read_image(path), (4000, 3000), interpolation=cv2.INTER_CUBIC)
        (image_directory / f"{index}.jpg").write_bytes(render.encode_jpeg(cv2.add(enlarged, noise), 92))
    files = sorted(image_directory.iterdir())
    maps = [(result.probability, result.mask) for result in localizer.locate_many(files)]

    def run_codecs(index: int) -> object:
        probability, mask = maps[index]
        return (
            render.encode_jpeg(read_image(files[index])),
            render.encode_mask_png(mask),
            render.encode_heatmap_png(probability),
        )

    output_directories = (temporary_directory / f"large{index}" for index in itertools.count())
    workloads = {
        "locate": lambda: forgedeploy.locate(localizer, image_directory, next(output_directories)),
        "codecs": lambda: list(map_ordered(run_codecs, range(len(files)))),
    }
    ms = measure_median_ms(workloads, rounds=2)
    ms_per_image = {name: round(total / len(files)) for name, total in ms.items()}
    targets.check_maximum(
        f"12-megapixel JPEGs over decoding and encoding alone (ms each: {ms_per_image})",
        ms["locate"] / ms["codecs"],
        1.5,
    )


def check_builds(checkpoint: str, data: str, temporary_directory: Path, targets: Targets) -> None:
    """Check the time and memory of an FP16 and an INT8 build of `checkpoint` with `data`."""
    os.environ["FORGEDEPLOY_CACHE"] = str(temporary_directory / "cache")
    for precision, max_seconds in (("fp16", 90), ("int8", 300)):
        seconds, memory_gb = measure_command(
            "build", checkpoint, "--precision", precision, "--data", data, "--out", temporary_directory / precision
        )
        targets.check_maximum(f"{precision} build, seconds", seconds, max_seconds)
        targets.check_maximum(f"{precision} build, GB", memory_gb, 6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--checkpoint", help="With --data, also time the builds.")
    parser.add_argument("--data")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    arguments, targets = parser.parse_args(), Targets()
    paths, localizer, start_time = (
        list(find_images_recursive(arguments.photos)),
        forgedeploy.load(arguments.bundle),
        time.monotonic(),
    )
    with tempfile.TemporaryDirectory() as directory_name:
        if "start" in arguments.only:
            check_startup(arguments.bundle, paths[0], Path(directory_name), targets)
        if "directory" in arguments.only:
            check_directory_throughput(arguments.bundle, localizer, paths, Path(directory_name), targets)
        if "large" in arguments.only:
            check_large_image_latency(localizer, paths, Path(directory_name), targets)
        if "huge" in arguments.only:
            check_huge_image_memory(arguments.bundle, paths, Path(directory_name), targets)
        if arguments.checkpoint:
            check_builds(arguments.checkpoint, arguments.data, Path(directory_name), targets)
    print(f"Took {time.monotonic() - start_time:.0f} s.")
    targets.exit()


if __name__ == "__main__":
    main()
