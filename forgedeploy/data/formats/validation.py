"""Validation of samples, which decodes each image and mask once before a command uses them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from forgedeploy.data.perceptual_hash import PREVIEW_SIZE, compute_dhash
from forgedeploy.data.provenance import read_source_digest, truncate_sha256
from forgedeploy.data.samples import DatasetEntry, Sample, SkippedSample
from forgedeploy.errors import ImageError
from forgedeploy.images.decode import read_preview
from forgedeploy.images.header import count_pixels
from forgedeploy.images.memory_budget import reserve_pixel_budget
from forgedeploy.images.reader import read_encoded_image
from forgedeploy.utils.concurrency import map_ordered
from forgedeploy.utils.progress import track_progress


def _validate_entry(entry: DatasetEntry) -> DatasetEntry:
    """Return `entry` with its digests, hash and pixel statistics, or a `SkippedSample` if its files are unusable."""
    if isinstance(entry, SkippedSample):
        return entry
    try:
        # Use the same decoders as training and evaluation, so that a bad file fails here instead of there.
        source = read_encoded_image(entry.image_source)
        with reserve_pixel_budget(pixel_count := count_pixels(source)):
            dhash, mask = compute_dhash(read_preview(source, PREVIEW_SIZE)), entry.load_mask(source)
            forged_fraction = 0.0 if mask is None else np.count_nonzero(mask) / pixel_count
            source_digest = read_source_digest(source)
    except ImageError as error:
        return SkippedSample(entry.image, str(error))
    if entry.mask and not forged_fraction:
        return SkippedSample(entry.image, "its mask is empty; if the image is authentic, label it as authentic")
    return replace(
        entry,
        sha256=source.sha256,
        digest=truncate_sha256(source.sha256),
        source_digest=source_digest,
        forged_fraction=float(forged_fraction),
        pixel_count=pixel_count,
        dhash=dhash,
    )


def validate_entries(entries: Sequence[DatasetEntry]) -> tuple[list[Sample], list[SkippedSample]]:
    """Return the usable samples in `entries`, with their digests and statistics, and the skipped ones."""
    results = list(track_progress(map_ordered(_validate_entry, entries), "Checking the data", len(entries)))
    return (
        [entry for entry in results if isinstance(entry, Sample)],
        [entry for entry in results if isinstance(entry, SkippedSample)],
    )
