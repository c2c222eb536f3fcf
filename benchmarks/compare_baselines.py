"""Compare bundles with every baseline on the CPU, interleaved in one run.

python -m benchmarks.compare_baselines CHECKPOINT BUNDLE... --photos DIR [--cameras DIR]

CHECKPOINT is the source of the bundles: a file, a run directory or `starter`.
"""

import argparse
import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import forgedeploy
from benchmarks import baseline_runtimes
from benchmarks.cpu_overhead import write_images
from benchmarks.targets import Targets
from forgedeploy import hardware
from forgedeploy.benchmarking.timer import measure_median_ms
from forgedeploy.images.decode import read_image
from forgedeploy.images.discovery import find_images_recursive
from forgedeploy.images.resize import resize_to_input
from forgedeploy.loading import open_checkpoint
from forgedeploy.models.checkpoint import Checkpoint
from forgedeploy.runtime.backends.pytorch import TorchBackend
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.runtime.precisions import PRECISIONS
from forgedeploy.runtime.score import compute_image_score
from forgedeploy.utils.concurrency import get_cpu_count

IMAGE_COUNT = 16
MAX_MEAN_ERROR = PRECISIONS["int8"].tolerances["mean_error"]


def compare_at_batch_size(
    checkpoint: Checkpoint,
    candidates: dict[str, Localizer],
    onnx_paths: dict[str, Path],
    images: list[np.ndarray],
    batch_size: int,
    round_count: int,
    targets: Targets,
) -> Localizer:
    """Time `candidates` and the baselines on `images`, and return the fastest baseline with correct outputs.

    At `batch_size` 1, all of them run through `Localizer.locate`. Above that, the candidates run through
    `locate_many`, and the baselines receive a preprocessed batch, which favors them.
    """
    preprocessing = checkpoint.card.preprocessing
    inputs = np.stack([resize_to_input(image, preprocessing.size, preprocessing.scaling) for image in images[:8]])
    expected = TorchBackend(checkpoint.network, checkpoint.card.preprocessing).infer(inputs)
    baselines = {
        baseline.name: Localizer(baseline, checkpoint.card)
        for baseline in baseline_runtimes.list_baselines(checkpoint, onnx_paths, inputs[:batch_size].shape)
    }
    localizers, workloads, images_per_call = baselines | candidates, {}, {}
    for name, localizer in localizers.items():
        if batch_size == 1:
            workloads[name], images_per_call[name] = lambda localizer=localizer: localizer.locate(images[0]).mask, 1
        elif name in candidates:
            workloads[name], images_per_call[name] = (
                lambda localizer=localizer: [result.mask for result in localizer.locate_many(images)],
                IMAGE_COUNT,
            )
        else:
            workloads[name], images_per_call[name] = partial(localizer.backend.infer, inputs[:batch_size]), batch_size
    outputs = {
        name: np.concatenate([localizer.backend.infer(part) for part in np.split(inputs, 8 // batch_size)])
        for name, localizer in localizers.items()
    }
    errors = {name: np.abs(output - expected).mean() for name, output in outputs.items()}
    ms = {
        name: total_ms / images_per_call[name]
        for name, total_ms in measure_median_ms(workloads, rounds=round_count).items()
    }
    print(f"\n{checkpoint.card.model}, batch {batch_size}: ms per image, mean probability error, flipped pixels")
    for name in localizers:
        flipped_fraction = np.mean((outputs[name] > 0.5) != (expected > 0.5))
        remark = "  INCORRECT" if errors[name] > MAX_MEAN_ERROR and name in baselines else ""
        print(f"  {name:48} {ms[name]:7.1f} {errors[name]:8.1e} {flipped_fraction:7.2%}{remark}")
    fastest_unquantized_ms = min(
        ms[name] for name in baselines if errors[name] <= MAX_MEAN_ERROR and "INT8" not in name
    )
    fastest_name = min((name for name in baselines if errors[name] <= MAX_MEAN_ERROR), key=ms.__getitem__)
    for name, localizer in candidates.items():
        print(f"  {name} is {ms[fastest_name] / ms[name]:.2f}× the fastest baseline of all: {fastest_name}")
        is_int8 = "int8" in localizer.backend.precision
        min_speedup = 1 if not is_int8 else 2 if checkpoint.card.model == "fltnet" else 2.7 if batch_size == 1 else 3
        min_speedup = 5 if is_int8 and localizer.card.architecture.get("narrowed") else min_speedup
        targets.check_minimum(
            f"{name} over the fastest unquantized baseline", fastest_unquantized_ms / ms[name], min_speedup
        )
        if batch_size == 1 and not is_int8 and hardware.has_cpu_bf16() and checkpoint.card.model == "dfst-unet":
            targets.check_minimum(f"{name} over eager FP32", ms["PyTorch eager, FP32"] / ms[name], 3.5)
    return baselines[fastest_name]


def compare_on_camera_files(
    baseline: Localizer,
    candidates: dict[str, Localizer],
    camera_directory: Path,
    temporary_directory: Path,
    targets: Targets,
) -> None:
    """Time the scoring of 12-megapixel JPEGs against a user's script: Pillow in threads, followed by `baseline`."""
    files, metadata = (
        write_images(list(find_images_recursive(camera_directory)), temporary_directory / "cameras", (4000, 3000), 32),
        baseline.card,
    )

    def load_input(path: Path) -> np.ndarray:
        with Image.open(path) as image:
            oriented = ImageOps.exif_transpose(image).convert("RGB")
            return np.asarray(oriented.resize((metadata.preprocessing.size,) * 2, Image.Resampling.BOX))

    def run_script() -> list[float]:
        with ThreadPoolExecutor(get_cpu_count()) as pool:
            inputs = pool.map(load_input, files)
            batches = (np.stack(list(itertools.islice(inputs, 8))) for _ in files[::8])
            return [
                compute_image_score(probability, metadata.pooling)
                for batch in batches
                for probability in baseline.backend.infer(batch)
            ]

    for (name, localizer), scaling in itertools.product(list(candidates.items()), ("full", "aligned", "halving")):
        if "int8" in name and scaling != localizer.card.preprocessing.scaling:  # Only the time is of interest here.
            rescaled_metadata = replace(
                localizer.card, preprocessing=replace(localizer.card.preprocessing, scaling=scaling)
            )
            candidates = candidates | {
                f"{name}, with {scaling} scaling": Localizer(localizer.backend, rescaled_metadata)
            }
    output_directories = (temporary_directory / f"out{index}" for index in itertools.count())
    workloads = {
        name: lambda localizer=localizer: forgedeploy.locate(localizer, files, next(output_directories), outputs=[])
        for name, localizer in candidates.items()
    }
    ms = {
        name: total / len(files)
        for name, total in measure_median_ms(workloads | {"script": run_script}, rounds=2).items()
    }
    for name in candidates:
        description = (
            f"{name}, {ms[name]:.0f} ms per camera JPEG, over a script's {ms['script']:.0f} on {baseline.backend.name}"
        )
        targets.check_minimum(description, ms["script"] / ms[name], 3 if "int8" in name else 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("bundles", nargs="+")
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--cameras", type=Path, help="A directory of camera photos, for timing large JPEGs.")
    parser.add_argument("--batches", type=int, nargs="+", choices=(1, 2, 4, 8), default=[1, 8])
    parser.add_argument("--rounds", type=int, help="The number of timing rounds: by default 13 at batch 1, else 7.")
    arguments, targets = parser.parse_args(), Targets()
    checkpoint, paths = open_checkpoint(arguments.checkpoint), list(find_images_recursive(arguments.photos))
    images = [read_image(paths[index]) for index in np.random.default_rng(0).choice(len(paths), 2 * IMAGE_COUNT)]
    loaded = {Path(bundle).name: forgedeploy.load(bundle, "openvino") for bundle in arguments.bundles}
    candidates = {f"{name}, {localizer.backend.precision}": localizer for name, localizer in loaded.items()}
    with tempfile.TemporaryDirectory() as temporary_directory:
        preprocessing = checkpoint.card.preprocessing
        calibration_inputs = np.stack(
            [resize_to_input(image, preprocessing.size, preprocessing.scaling) for image in images[IMAGE_COUNT:]]
        )
        onnx_paths = baseline_runtimes.export_baselines(checkpoint, calibration_inputs, Path(temporary_directory))
        for batch_size in arguments.batches:
            round_count = arguments.rounds or (13 if batch_size == 1 else 7)
            fastest_baseline = compare_at_batch_size(
                checkpoint, candidates, onnx_paths, images[:IMAGE_COUNT], batch_size, round_count, targets
            )
            if arguments.cameras and batch_size == 8:
                compare_on_camera_files(
                    fastest_baseline, candidates, arguments.cameras, Path(temporary_directory), targets
                )
    targets.exit()


if __name__ == "__main__":
    main()
