"""The `synth` command generates a dataset of forgeries from a directory of authentic images."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from forgedeploy.data import forgery_synthesis
from forgedeploy.data.augmentation import RecompressionParams
from forgedeploy.data.formats.accounting import classify_files, log_exclusions
from forgedeploy.data.formats.manifests import encode_manifest
from forgedeploy.data.instance_segmentation import segment_objects
from forgedeploy.data.provenance import compute_digest, encode_with_source_digest, read_source_digest
from forgedeploy.data.samples import ExcludedFile, IgnoredFile, Sample, SkippedSample, summarize_exclusions
from forgedeploy.errors import DataError, ImageError
from forgedeploy.images import render
from forgedeploy.images.decode import read_image
from forgedeploy.images.header import count_pixels
from forgedeploy.images.memory_budget import reserve_pixel_budget
from forgedeploy.utils.concurrency import map_ordered
from forgedeploy.utils.files import StrPath, check_path_permission
from forgedeploy.utils.output_directory import lock_output_directory
from forgedeploy.utils.progress import track_progress
from forgedeploy.utils.validation import MAX_INTEGER, validate_range

_MANIFEST_FILENAME = "manifest.csv"
_MAX_FORGERY_COUNT = 10**7


def synthesize(
    photos: StrPath,
    out: StrPath,
    count: int | None = None,
    *,
    seed: int = 0,
    recompress: bool = True,
    objects: str | None = None,
) -> dict[str, Any]:
    """Write `count` forgeries of the images in `photos` to `out`, with their masks, source images and a manifest.

    `count` defaults to two per image. Each source image is rescaled and encoded exactly as its forgery is, so that only
    the edit differs. `objects` names a Segment Anything 2 model, which segments better than the default method. Return
    the numbers of forged and authentic images, and the excluded input files.
    """
    validate_range("--seed", seed, 0, MAX_INTEGER, integer=True)
    if count is not None:
        validate_range("--count", count, 1, _MAX_FORGERY_COUNT, integer=True)
    with lock_output_directory(Path(out), "synth") as output_directory:
        output_directory.require_new()
        with output_directory.stage_files(_MANIFEST_FILENAME) as staging_directory:
            return _write_dataset(photos, staging_directory, count, seed, recompress, objects) | {"out": str(out)}


def _write_dataset(
    input_directory: StrPath,
    output_directory: Path,
    count: int | None,
    seed: int,
    recompress: bool,
    objects: str | None,
) -> dict[str, Any]:
    source_paths, exclusions = _find_source_images(input_directory)
    count = 2 * len(source_paths) if count is None else count
    source_order = np.random.default_rng(seed).permutation(len(source_paths))

    object_polygons = segment_objects(source_paths, objects) if objects else [None] * len(source_paths)

    def generate_samples(forgery_index: int) -> list[Sample]:
        rng, source_index = (
            np.random.default_rng([seed, forgery_index]),
            source_order[forgery_index % len(source_paths)],
        )
        image_indices = source_index, (source_index + rng.integers(1, max(2, len(source_paths)))) % len(source_paths)
        with reserve_pixel_budget(sum(count_pixels(source_paths[index]) for index in image_indices)):
            return write_forgery(
                forgery_index,
                rng,
                source_index,
                *(
                    forgery_synthesis.SourceImage(read_image(source_paths[index]), object_polygons[index])
                    for index in image_indices
                ),
            )

    def write_forgery(
        forgery_index: int,
        rng: np.random.Generator,
        source_index: int,
        source: forgery_synthesis.SourceImage,
        donor: forgery_synthesis.SourceImage,
    ) -> list[Sample]:
        recompression, source_digest = (
            RecompressionParams.sample(rng) if recompress else RecompressionParams(1.0, 0),
            read_source_digest(source_paths[source_index]) or compute_digest(source_paths[source_index]),
        )

        def save_image(stem: Path, image: np.ndarray) -> Path:
            path = stem.with_suffix(".jpg" if recompress else ".png")
            path.write_bytes(
                encode_with_source_digest(recompression.rescale(image), recompression.quality, source_digest)
            )
            return path

        image, mask, forgery_type = forgery_synthesis.synthesize_forgery(rng, source, donor)
        name = f"{forgery_index:06d}-{forgery_type}"
        (mask_path := output_directory / "masks" / f"{name}.png").write_bytes(
            render.encode_mask_png(recompression.rescale(mask.view(np.uint8) * np.uint8(255)) > 0)
        )
        new_samples = [Sample(save_image(output_directory / "images" / name, image), mask_path, str(source_index))]
        # Without recompression, a second copy of a source image would be an identical file.
        if recompress or forgery_index < len(source_paths):
            new_samples.append(
                Sample(
                    save_image(output_directory / "authentic" / f"{forgery_index:06d}", source.image),
                    None,
                    str(source_index),
                )
            )
        return new_samples

    for subdirectory in ("images", "masks", "authentic"):
        (output_directory / subdirectory).mkdir()
    # Close the iterator first, so that no worker thread writes after the staging directory is removed.
    with closing(map_ordered(generate_samples, range(count))) as results:
        samples = [
            sample for new_samples in track_progress(results, "Synthesizing forgeries", count) for sample in new_samples
        ]
    (output_directory / _MANIFEST_FILENAME).write_bytes(encode_manifest(output_directory / _MANIFEST_FILENAME, samples))
    return {"forged": count, "authentic": len(samples) - count, **exclusions}


def _find_source_images(input_directory: StrPath) -> tuple[list[Path], dict[str, Any]]:
    """Return the usable images under `input_directory`, and the summary of every other file."""
    if not check_path_permission(input_directory).is_dir():
        raise DataError(f"{input_directory} is not a directory. Specify a directory of authentic images.")
    items = list(classify_files(Path(input_directory)))
    items = list(track_progress(map_ordered(_check_source_image, items), "Reading images", len(items)))
    source_paths = [item for item in items if isinstance(item, Path)]
    skipped = [item for item in items if isinstance(item, SkippedSample)]
    ignored = [item for item in items if isinstance(item, IgnoredFile)]
    log_exclusions(len(source_paths), skipped, ignored)
    if not source_paths:
        raise DataError(
            f"{input_directory} contains no usable image. Add images whose width and height are at least "
            f"{forgery_synthesis.MIN_IMAGE_SIZE} pixels."
        )
    return source_paths, summarize_exclusions(skipped, ignored)


def _check_source_image(item: Path | ExcludedFile) -> Path | ExcludedFile:
    """Return `item`, or a `SkippedSample` if it is the path of an image that cannot be a source image."""
    if not isinstance(item, Path):
        return item
    min_size = forgery_synthesis.MIN_IMAGE_SIZE
    try:
        with reserve_pixel_budget(count_pixels(item)):
            is_too_small = min(read_image(item, min_size).shape[:2]) < min_size
    except ImageError as error:
        return SkippedSample(item, str(error))
    return SkippedSample(item, f"it has a side shorter than {min_size} pixels") if is_too_small else item
