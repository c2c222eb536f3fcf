"""The reader for COCO's JSON files, including those that Roboflow exports."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from forgedeploy.data.formats.columns import (
    LABELS,
    get_canonical_column,
    is_forgery_class,
    parse_mask_frame,
    parse_split_name,
)
from forgedeploy.data.formats.paths import PathResolver
from forgedeploy.data.formats.split_names import find_filename_split
from forgedeploy.data.samples import Sample
from forgedeploy.data.vector_masks import VectorMask

_COCO_KEYS = {"id", "file_name", "width", "height", "license", "coco_url", "flickr_url", "date_captured", "mask_frame"}
_ROBOFLOW_VARIANT_SUFFIX = re.compile(r"\.rf\.[0-9a-zA-Z]+$")
"""Roboflow appends this to the stem of each augmented variant of a source image."""


def _list_image_directories(path: Path, split_word: str) -> list[Path]:
    """Return the directories to search for the images of the COCO file at `path`, whose name has `split_word`."""
    subsets = [subset for subset in (path.stem.removeprefix("instances_"), split_word) if subset]
    subset_names = [name for subset in subsets for name in (f"images/{subset}", subset)]
    directories = [path.parent / name for name in (*subset_names, "", "images", "data")]
    directories += [path.resolve().parent.parent / name for name in (*subset_names, "images", "")]
    return list(filter(os.path.isdir, dict.fromkeys(directories)))


def read_coco(path: Path, content: dict[str, Any], resolver: PathResolver) -> Iterator[Sample]:
    """Yield the samples in `content`, the parsed COCO file at `path`. `resolver` finds their image files."""
    ignored_category_ids = {
        category["id"] for category in content.get("categories", ()) if not is_forgery_class(category["name"])
    }
    segmentations_by_id = defaultdict(list)
    for annotation in content["annotations"]:
        if annotation.get("category_id") not in ignored_category_ids:
            segmentations_by_id[annotation["image_id"]].append(annotation.get("segmentation"))
    image_ids = [image["id"] for image in content["images"]]
    if len(set(image_ids)) < len(image_ids) or segmentations_by_id.keys() - set(image_ids):
        raise ValueError("each annotation's image_id must be the id of exactly one image")
    file_split_name, split_word = find_filename_split(path.stem)
    image_directories = _list_image_directories(path, split_word)
    for image in content["images"]:
        name = image["file_name"]
        candidates = (resolver.resolve_name(directory, name) for directory in image_directories)
        image_path = next(filter(os.path.isfile, candidates), path.parent / name)
        user_columns = {
            field: str(field_value)
            for field, field_value in image.items()
            if field not in _COCO_KEYS and isinstance(field_value, str | int | float)
        }
        canonical_columns = {get_canonical_column(key): value for key, value in user_columns.items()}
        shapes, location = segmentations_by_id[image["id"]], f"{path}, image {image['id']}"
        vector_mask = VectorMask(path, "COCO", int(image["height"]), int(image["width"]), json.dumps(shapes))
        yield Sample(
            image_path,
            vector_mask if shapes and all(shapes) else None,  # A bounding box alone gives a label but no mask.
            # Each split's file may number its images from 1.
            canonical_columns.get("host") or f"{file_split_name}/{_ROBOFLOW_VARIANT_SUFFIX.sub('', image_path.stem)}",
            mask_frame=parse_mask_frame(image.get("mask_frame", ""), location),
            labelled_forged=bool(shapes) or LABELS.get(canonical_columns.get("label", "").lower(), False),
            split_name=parse_split_name(canonical_columns.get("split", ""), location) or file_split_name,
            user_columns=tuple(user_columns.items()),
        )
