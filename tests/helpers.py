"""Provide the test data generators and process runners that several test modules use."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from PIL import Image

from forgedeploy.cli import main
from forgedeploy.data.synthetic_images import generate_forged_image, generate_image
from forgedeploy.runtime.bundle import FILES, Bundle

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "forgedeploy"]


def save_image(path, image, **options):
    """Save `image`, an array or a PIL image, with Pillow's `options`. Create the parent directory and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def make_image(seed=0, height=48, width=64):
    """Return a synthetic uint8 [height, width, 3] image that is determined by `seed`."""
    return generate_image(np.random.default_rng(seed), height, width)


def make_box_mask(height=48, width=64):
    """Return a bool [height, width] mask with one 16 x 32 rectangle set."""
    mask = np.zeros((height, width), bool)
    mask[8:24, 8:40] = True
    return mask


def write_dataset(directory, forged, authentic, size=128):
    """Write `forged` forgeries and `authentic` authentic images of `size` x `size` pixels, and return `directory`.

    The forged regions contain Gaussian noise, so that a small network learns them in seconds.
    """
    first_seed = 10_000 * ((size - 128) % 1000)  # A rescaled image of the `dataset` fixture would count as seen.
    for index in range(forged):
        forgery = generate_forged_image(first_seed + 1000 + index, size)
        noise = np.random.default_rng(index).normal(0, 40, (size, size, 1)) * forgery.mask[..., None]
        save_image(
            directory / "images" / f"f{index}.jpg", (forgery.image + noise).clip(0, 255).astype(np.uint8), quality=92
        )
        save_image(directory / "masks" / f"f{index}.png", forgery.mask)
    for index in range(authentic):
        save_image(
            directory / "authentic" / f"a{index}.jpg", make_image(first_seed + 5000 + index, size, size), quality=92
        )
    return directory


def run_cli(*arguments):
    """Run the command line in this process with `arguments`, and return click's result."""
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def run_python(code, *arguments, **options):
    """Run `code` with `arguments` in a new interpreter, assert that it succeeds, and return its stdout."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **options)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


def rewrite_bundle(directory, modify):
    """Apply `modify` to the bundle in `directory` and rewrite it with valid checksums, to simulate a faulty build."""
    modify(bundle := Bundle.open(directory))
    files = bundle.serialize_files()
    for name in FILES:
        (directory / name).unlink(missing_ok=True)
    for name, content in files.items():
        (directory / name).write_bytes(content)


def read_directory(directory):
    """Return the content of each file under `directory`, by relative path."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def read_result_rows(directory):
    """Return the parsed rows of results.jsonl in `directory`."""
    return [json.loads(line) for line in (directory / "results.jsonl").read_text().splitlines()]
