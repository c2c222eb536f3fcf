"""Pairing of images with masks by file name, never by list order."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from forgedeploy.data.formats.paths import normalize_name
from forgedeploy.data.samples import DatasetEntry, IgnoredFile, ReaderEntry, Sample, SkippedSample
from forgedeploy.utils.files import check_path_permission

KeyFunction = Callable[[Path], str]


def find_child_path(directory: Path, *names: str) -> Path | None:
    """Return the subdirectory of `directory` for the first of `names` that exists, ignoring case, or None."""
    subdirectories = {path.name.lower(): path for path in directory.iterdir() if path.is_dir()}
    return next((subdirectories[name.lower()] for name in names if name.lower() in subdirectories), None)


def _group_by_key(paths: Iterable[Path], key: KeyFunction) -> dict[str, list[Path]]:
    paths_by_key = defaultdict(list)
    for path in paths:
        paths_by_key[normalize_name(key(path))].append(path)
    return paths_by_key


def pair_images_with_masks(
    images: Iterable[Path], masks: Iterable[Path], keys: Iterable[KeyFunction], get_source_id: Callable[[Path], str]
) -> Iterator[ReaderEntry]:
    """Pair `images` with `masks`, applying each of `keys` in order to the files that are still unpaired.

    Only a one-to-one match forms a pair. `get_source_id` receives the path of the mask.
    """
    images, unpaired_masks = list(images), set(masks)
    ambiguous_images: set[Path] = set()
    for key in keys:
        masks_by_key = _group_by_key(unpaired_masks, key)
        images_by_key, images = _group_by_key(images, key), []
        for name, group in images_by_key.items():
            matching_masks = masks_by_key.get(name, [])
            if len(matching_masks) == len(group) == 1:
                unpaired_masks.remove(matching_masks[0])
                yield Sample(group[0], matching_masks[0], get_source_id(matching_masks[0]))
            else:
                images += group
                ambiguous_images.update(group if matching_masks else ())
    for image in images:
        yield SkippedSample(
            image, "multiple files match its name, so its mask is ambiguous" if image in ambiguous_images else "no mask"
        )
    yield from (IgnoredFile(mask, "it is a mask that pairs with no image") for mask in sorted(unpaired_masks))


def make_entry_if_present(image: Path, mask: Path | None, source_id: str) -> DatasetEntry:
    """Return a `Sample` for `image` if the file `mask` exists, and a `SkippedSample` otherwise."""
    return (
        Sample(image, mask, source_id)
        if mask and check_path_permission(mask).is_file()
        else SkippedSample(image, "no mask")
    )
