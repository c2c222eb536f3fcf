"""The plain layout: `images/` and `masks/` paired by file stem, with an optional `authentic/`.

Without `masks/`, the directory names are image-level labels.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from forgedeploy.data.formats.pairing import find_child_path, pair_images_with_masks
from forgedeploy.data.samples import DatasetEntry, ReaderEntry, Sample, SkippedSample
from forgedeploy.images.discovery import find_images_recursive

_FORGERY_DIRECTORY_PATTERN = re.compile(
    r"(?<![a-z])(?<!no[nt][-_ ])"
    r"(fakes?|forged|forgery|forgeries|tampered|manipulated|spliced|doctored|edited|masks)(?![a-z])"
)


def read_plain_layout(directory: Path) -> Iterator[ReaderEntry]:
    """Yield the entries of `directory`, or nothing if it does not have the plain layout."""
    image_directory, mask_directory, authentic_directory = (
        find_child_path(directory, "images", "forged"),
        find_child_path(directory, "masks"),
        find_child_path(directory, "authentic"),
    )

    def get_relative_stem(path: Path) -> str:
        """Return `path` relative to `images/`, `masks/` or `authentic/`, without its extension."""
        return "/".join(path.relative_to(directory).with_suffix("").parts[1:])

    def get_normalized_stem(path: Path) -> str:
        return re.sub(r"[_-](mask|gt)$", "", get_relative_stem(path).lower())

    if image_directory and mask_directory:
        yield from pair_images_with_masks(
            find_images_recursive(image_directory),
            find_images_recursive(mask_directory),
            (get_relative_stem, get_normalized_stem),
            get_normalized_stem,
        )
    elif image_directory and (authentic_directory or image_directory.name.lower() == "forged"):
        yield from (
            Sample(image_path, None, get_normalized_stem(image_path), labelled_forged=True)
            for image_path in find_images_recursive(image_directory)
        )
    if authentic_directory:
        yield from (
            Sample(image_path, None, get_normalized_stem(image_path))
            for image_path in find_images_recursive(authentic_directory)
        )


def make_unlabelled_entry(path: Path, directory: Path) -> DatasetEntry:
    """Return an authentic sample for the image at `path` under `directory`, unless its path suggests a forgery."""
    relative_path = path.relative_to(directory)
    for name in relative_path.parent.parts:
        if _FORGERY_DIRECTORY_PATTERN.search(name.lower()):
            return SkippedSample(
                path, f"the directory name {name!r} suggests that it is not authentic; move or rename the directory"
            )
    return Sample(path, None, relative_path.as_posix())
