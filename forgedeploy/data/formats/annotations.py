"""Detection of annotation files: one COCO file per dataset or split, or one labelme file per image."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from forgedeploy.data.formats.coco import read_coco
from forgedeploy.data.formats.labelme import read_labelme
from forgedeploy.data.formats.pairing import find_child_path
from forgedeploy.data.formats.paths import PathResolver
from forgedeploy.data.samples import AnnotationFile, ReaderEntry, Sample
from forgedeploy.errors import DataError
from forgedeploy.images.discovery import find_images_recursive, is_hidden
from forgedeploy.utils.files import parse_json, read_text

_ANNOTATION_KEYS = b'"shapes"', b'"imageData"', b'"images"', b'"annotations"', b'"categories"'


def read_json(path: Path) -> Any:
    """Parse the JSON file at `path`. Raise `DataError` if it is invalid."""
    try:
        return parse_json(read_text(path))
    except ValueError as error:
        raise DataError(f"{path} is not valid JSON ({error}). Export it again.") from None


def detect_annotation_format(content: Any) -> str | None:
    """Return "COCO" or "labelme" according to the keys of the parsed JSON `content`, or None."""
    keys = content.keys() if isinstance(content, dict) else set()
    return "COCO" if keys >= {"images", "annotations"} else "labelme" if keys >= {"shapes", "imagePath"} else None


def read_annotation_file(path: Path, content: Any, resolver: PathResolver) -> list[Sample]:
    """Return the samples in `content`, the parsed COCO or labelme file at `path`. `resolver` finds their images."""
    try:
        if detect_annotation_format(content) == "COCO":
            return list(read_coco(path, content, resolver))
        return [read_labelme(path, content, resolver)]
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise DataError(f"{path} is not a valid COCO or labelme file ({error!r}). Export it again.") from None


def read_annotated_directory(directory: Path) -> Iterator[ReaderEntry]:
    """Yield the entries of the COCO and labelme files in `directory`, and the other images in its `authentic/`."""
    if find_child_path(directory, "masks"):
        return
    json_paths = [
        path
        for subdirectory in ("", "annotations", "images")
        for path in sorted((directory / subdirectory).glob("*.json"))
        if not is_hidden(path.name) and os.path.isfile(path)
    ]
    resolver, annotated_paths = PathResolver(), set()
    for path in filter(_has_annotation_keys, json_paths):
        if detect_annotation_format(content := read_json(path)):
            yield AnnotationFile(path)
            for sample in read_annotation_file(path, content, resolver):
                annotated_paths.add(sample.real_path)
                yield sample
    if annotated_paths and (authentic_directory := find_child_path(directory, "authentic")):
        for image_path in find_images_recursive(authentic_directory):
            if os.path.realpath(image_path) not in annotated_paths:
                yield Sample(image_path, None, image_path.stem)


def _has_annotation_keys(path: Path) -> bool:
    """Check the first 64 KiB of `path` for annotation keys, so that unrelated JSON, valid or not, causes no error."""
    with path.open("rb") as file:
        prefix = file.read(1 << 16)
    return any(key in prefix for key in _ANNOTATION_KEYS)
