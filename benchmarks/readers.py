"""Time the dataset readers and `import` at a typical size and at ten times that. Time must grow at most linearly.

python -m benchmarks.readers
"""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import forgedeploy
from benchmarks.targets import Targets
from forgedeploy.batch.tasks import find_tasks
from forgedeploy.data.formats import read_dataset
from forgedeploy.images import render

BASE_IMAGE_COUNT = 1000
_POLYGON = (32 + 20 * np.exp(2j * np.pi * np.arange(40) / 40)).view(float).round(1).tolist()


def measure_seconds(workload: Callable[[], object]) -> float:
    """Return the duration of one call of `workload`."""
    start_time = time.perf_counter()
    workload()
    return time.perf_counter() - start_time


def time_readers(directory: Path, count: int) -> dict[str, float]:
    """Write `count` annotated images to `directory`, and return the seconds that each reader takes.

    The images are 64 pixels wide, so that decoding time is negligible.
    """
    (image_directory := directory / "photos").mkdir(parents=True)
    rng, names = np.random.default_rng(0), [f"{index}.jpg" for index in range(count)]
    shapes = [{"label": "edit", "points": np.reshape(_POLYGON, (-1, 2)).tolist()}]
    for name in names:
        (image_directory / name).write_bytes(render.encode_jpeg(rng.integers(256, size=(64, 64, 3), dtype=np.uint8)))
        annotation = {"imagePath": name, "imageHeight": 64, "imageWidth": 64, "shapes": shapes}
        (image_directory / name).with_suffix(".json").write_text(json.dumps(annotation))
    images = [
        {"id": index, "file_name": f"photos/{name}", "height": 64, "width": 64} for index, name in enumerate(names)
    ]
    annotations = [{"image_id": index, "segmentation": [_POLYGON]} for index in range(count)]
    (directory / "coco.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    lines = (
        f"photos/{name},{index % 2},{'test' if index % 9 == 0 else 'train'},{index // 9}"
        for index, name in enumerate(names)
    )
    (manifest_path := directory / "list.csv").write_text("\n".join(["image,label,split,claim", *lines]))
    return {
        "COCO": measure_seconds(lambda: read_dataset(directory / "coco.json")),
        "labelme": measure_seconds(lambda: read_dataset(image_directory)),
        "a manifest with labels": measure_seconds(lambda: read_dataset(manifest_path, group_by="claim")),
        "a list for locate": measure_seconds(lambda: find_tasks([manifest_path], directory / "out")),
    }


def time_weight_import(directory: Path, width: int) -> dict[str, float]:
    """Return the seconds that importing a DFST-UNet takes. Its parameter count grows with the square of `width`."""
    with torch.device("meta"):
        shapes = forgedeploy.models.create("dfst-unet", width=width).state_dict()
    torch.save({"state_dict": {name: torch.ones(value.shape) for name, value in shapes.items()}}, directory / "w.pth")
    return {
        "import": measure_seconds(
            lambda: forgedeploy.import_weights(directory / "w.pth", "dfst-unet", directory / "out")
        )
    }


def main() -> None:
    targets = Targets()
    with tempfile.TemporaryDirectory() as temporary_directory:
        base_seconds, scaled_seconds = (
            time_readers(Path(temporary_directory, str(count)), count)
            | time_weight_import(Path(temporary_directory, str(count)), width)
            for count, width in ((BASE_IMAGE_COUNT, 96), (10 * BASE_IMAGE_COUNT, 303))
        )
    for name in base_seconds:
        targets.check_maximum(
            f"{name}, {scaled_seconds[name]:.1f} s at ten times the size, over {base_seconds[name]:.2f} s",
            scaled_seconds[name] / base_seconds[name],
            13,
        )
    targets.exit()


if __name__ == "__main__":
    main()
