"""The column aliases and enumerated values of manifests and annotation files."""

import re
from functools import lru_cache
from typing import cast, get_args

from forgedeploy.data.samples import SplitName
from forgedeploy.errors import DataError
from forgedeploy.images.masks import MaskFrame

NO_MASK_VALUES = ("negative", "authentic")
LABELS = dict.fromkeys(
    ("0", "false", "no", "real", "genuine", "original", "pristine", *NO_MASK_VALUES), False
) | dict.fromkeys(("1", "true", "yes", "fake", "forged", "tampered", "manipulated", "positive"), True)
_SPLIT_ALIASES: dict[SplitName, tuple[str, ...]] = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing", "holdout"),
}
_COLUMN_ALIASES = {
    "image": ("image", "img", "photo"),
    "mask": ("mask", "gt", "groundtruth"),
    "label": ("label", "forged"),
    "host": ("host", "group"),
    "ink": ("ink",),
    "frame": ("maskframe",),
    "split": ("split", "subset"),
}


@lru_cache
def get_canonical_column(header: str) -> str:
    """Return the canonical name of the column `header`, or an empty string if it is user-defined."""
    normalized = re.sub(r"s?(path|file|filename|name)?$", "", re.sub(r"[^a-z]", "", header.lower()))
    return next((name for name, aliases in _COLUMN_ALIASES.items() if normalized in aliases), "")


def parse_split_name(value: str, location: str | None) -> SplitName:
    """Return the split that `value` names, or an empty string.

    If `location` is set, an unknown non-empty `value` raises a `DataError` that starts with `location`.
    """
    split_name: SplitName = next(
        (split_name for split_name, aliases in _SPLIT_ALIASES.items() if value.lower() in aliases), ""
    )
    if value and location and not split_name:
        raise DataError(f"{location}: the split {value!r} is unknown. Use train, validation or test.")
    return split_name


def parse_mask_frame(value: str, location: str) -> MaskFrame:
    """Return `value` as a `MaskFrame`. An unknown `value` raises a `DataError` that starts with `location`."""
    if value.lower() not in get_args(MaskFrame):
        raise DataError(f"{location}: the mask_frame {value!r} is unknown. Use upright or stored.")
    return cast(MaskFrame, value.lower())


def is_forgery_class(class_name: object) -> bool:
    """Return whether `class_name` marks a forgery. All do, except names that mean authentic, background or ignore."""
    name = str(class_name).lower().strip("_ ")
    return name == "0" or (LABELS.get(name, True) and name not in ("background", "ignore"))
