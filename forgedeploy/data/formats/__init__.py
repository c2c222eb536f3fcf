"""Dataset loading: layout detection and sample validation."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from forgedeploy.data.formats import public_datasets
from forgedeploy.data.formats.accounting import classify_files, describe_exclusions, log_exclusions
from forgedeploy.data.formats.annotations import read_annotated_directory
from forgedeploy.data.formats.columns import get_canonical_column
from forgedeploy.data.formats.image_folder import make_unlabelled_entry, read_plain_layout
from forgedeploy.data.formats.manifests import read_manifest
from forgedeploy.data.formats.split_names import find_directory_split
from forgedeploy.data.formats.validation import validate_entries
from forgedeploy.data.samples import (
    USER_LAYOUTS,
    Dataset,
    DatasetEntry,
    IgnoredFile,
    ReaderEntry,
    Sample,
    SkippedSample,
    SplitName,
    get_real_path,
    normalize_column_name,
)
from forgedeploy.data.vector_masks import VectorMask
from forgedeploy.errors import DataError, UsageError
from forgedeploy.images.discovery import find_images_recursive, is_hidden
from forgedeploy.utils.files import StrPath, check_path_permission
from forgedeploy.utils.progress import log
from forgedeploy.utils.validation import make_unknown_name_error

DataPaths = StrPath | Sequence[StrPath]

_READERS: dict[str, Callable[[Path], Iterable[ReaderEntry]]] = {
    "CASIA": public_datasets.read_casia,
    "Columbia": public_datasets.read_columbia,
    "COVERAGE": public_datasets.read_coverage,
    "CoMoFoD": public_datasets.read_comofod,
    "IMD2020": public_datasets.read_imd2020,
    "NIST16": public_datasets.read_nist16,
    "annotations": read_annotated_directory,
    "plain": read_plain_layout,
}
_UNLABELLED_LAYOUT = "loose photos"


class _Layout(NamedTuple):
    """A dataset that was found at or below `root`, one of the paths that the user passed."""

    root: Path
    path: Path
    """The dataset's directory, or its manifest."""
    name: str
    entries: list[ReaderEntry]

    @property
    def directory(self) -> Path:
        return self.path.parent if self.name == "manifest" else self.path


def list_data_paths(data: DataPaths) -> list[Path]:
    """Return `data`, which is one path or several, as a list."""
    return [Path(path) for path in ([data] if isinstance(data, str | os.PathLike) else data)]


def _detect_layouts(root: Path, path: Path, depth: int = 0) -> Iterator[_Layout]:
    """Yield each dataset at `path` or below it, up to two directory levels below `root`."""
    candidates = (path, path / "manifest.csv", path / "manifest.json")
    if manifest_path := next(filter(os.path.isfile, candidates), None):
        yield _Layout(root, manifest_path, "manifest", list(read_manifest(manifest_path)))
        return
    for name, reader in _READERS.items():
        try:
            entries = list(reader(path))
        except (KeyError, UnicodeDecodeError) as error:
            raise DataError(
                f"A reference table in {path} is not in the {name} format ({error}). Extract the dataset again."
            ) from None
        if any(isinstance(entry, DatasetEntry) for entry in entries):
            yield _Layout(root, path, name, entries)
            return
    if depth < 2:
        for subdirectory in sorted(path.iterdir()):
            if os.path.isdir(subdirectory) and os.access(subdirectory, os.R_OK) and not is_hidden(subdirectory.name):
                yield from _detect_layouts(root, subdirectory, depth + 1)


def _list_entry_paths(entry: ReaderEntry) -> list[Path]:
    """Return the files that `entry` accounts for."""
    if not isinstance(entry, Sample):
        return [entry.path]
    mask_path = entry.mask.file if isinstance(entry.mask, VectorMask) else entry.mask
    return [entry.image, mask_path] if mask_path else [entry.image]


def _classify_unused_image(path: Path, layouts: Sequence[_Layout]) -> SkippedSample | IgnoredFile:
    """Return why none of `layouts` uses the image at `path`.

    A manifest selects its images and a public dataset has auxiliary ones, so their other images are only ignored.
    """
    name = next((layout.name for layout in layouts if path.is_relative_to(layout.directory)), None)
    if name == "manifest":
        return IgnoredFile(path, "the manifest does not use it")
    if name == "annotations":  # The image may be unreviewed, so it is not assumed to be authentic.
        return SkippedSample(path, "no annotation file lists it")
    if name in (None, "plain"):
        return SkippedSample(path, "it is in no known layout; move it to images/, masks/ or authentic/")
    return IgnoredFile(path, f"the {name} layout does not use it")


def _read_remaining_files(
    root: Path, layouts: Sequence[_Layout], known_paths: set[str], allow_unlabelled: bool
) -> _Layout:
    """Return an entry for each file under the directory `root` whose real path is not in `known_paths`.

    If `allow_unlabelled`, images are authentic if the `layouts` of `root` consist only of `authentic/` directories.
    """
    is_unlabelled = allow_unlabelled and all(
        layout.name == "plain" and all(isinstance(entry, Sample) and not entry.forged for entry in layout.entries)
        for layout in layouts
    )
    entries: list[ReaderEntry] = []
    for item in classify_files(root, known_paths):
        if isinstance(item, Path):
            entries.append(
                make_unlabelled_entry(item, root) if is_unlabelled else _classify_unused_image(item, layouts)
            )
        else:
            entries.append(item)
    if not layouts and not (is_unlabelled and any(isinstance(entry, DatasetEntry) for entry in entries)):
        contents = "images, but in no known layout" if any(find_images_recursive(root)) else "no images"
        raise DataError(
            f"{root} contains {contents}. Put forgeries in "
            "images/ with masks of the same names in masks/, and authentic images in authentic/."
        )
    return _Layout(root, root, _UNLABELLED_LAYOUT, entries)


def _read_layouts(roots: Sequence[Path], allow_unlabelled: bool) -> list[_Layout]:
    """Return the layouts of `roots`, whose entries together account for every file under each directory."""
    layouts_by_root = {}
    for root in map(check_path_permission, roots):
        if not root.exists():
            raise DataError(f"{root} does not exist. Pass a dataset directory or a manifest.")
        layouts_by_root[root] = list(_detect_layouts(root, root))
    layouts = [layout for root_layouts in layouts_by_root.values() for layout in root_layouts]
    known_paths = {
        get_real_path(path) for layout in layouts for entry in layout.entries for path in _list_entry_paths(entry)
    }
    return layouts + [
        _read_remaining_files(root, root_layouts, known_paths, allow_unlabelled)
        for root, root_layouts in layouts_by_root.items()
        if root.is_dir()
    ]


def _find_directory_split(sample: Sample, layout: _Layout, include_subdirectories: bool) -> SplitName:
    """Return the split that a directory of `sample`, at or below the root of `layout`, is named after.

    Directories inside the layout, such as `authentic/test`, count only with `include_subdirectories`.
    """
    is_csv_argument = layout.name == "manifest" and layout.path == layout.root and layout.path.suffix.lower() != ".json"
    if is_csv_argument or layout.name == _UNLABELLED_LAYOUT:
        return ""
    root = os.path.abspath(layout.directory if layout.path == layout.root else layout.root)
    names = Path(os.path.relpath(os.path.abspath(sample.image.parent), root)).parts
    if not include_subdirectories or layout.name == "manifest" or os.pardir in names:
        names = Path(os.path.relpath(layout.directory, root)).parts
    return find_directory_split([os.path.basename(root), *names])


def _collect_entries(layouts: Sequence[_Layout], group_by: str | None) -> list[DatasetEntry]:
    """Return one entry for each image in `layouts`, sorted by path, with its source ID, group and split."""
    layout_entries = [(layout, entry) for layout in layouts for entry in layout.entries]
    for include_subdirectories in (True, False):
        directory_splits = [
            _find_directory_split(entry, layout, include_subdirectories) if isinstance(entry, Sample) else None
            for layout, entry in layout_entries
        ]
        if len(set(filter(None, directory_splits))) > 1:  # A single subdirectory may be named `test` by coincidence.
            break
    # A directory name that all samples have in common does not partition them, as with `--data test/` alone.
    is_partitioned = len(set(directory_splits) - {None}) > 1
    # The source IDs of a public dataset are global. Those of a user's dataset are local to its directory.
    scopes = {
        (layout.path, layout.name): layout.directory.resolve() if layout.name in USER_LAYOUTS else layout.name
        for layout in layouts
    }
    entries: dict[str, DatasetEntry] = {}
    for (layout, entry), directory_split in zip(layout_entries, directory_splits, strict=True):
        if isinstance(entry, Sample):
            entry = replace(
                entry,
                source_id=f"{scopes[layout.path, layout.name]}:{entry.source_id}",
                group=entry.get_column_value(group_by) if group_by else "",
                split_name=entry.split_name or (directory_split if is_partitioned and directory_split else ""),
            )
        if isinstance(entry, DatasetEntry):
            key = get_real_path(entry.image)
            entries[key] = _merge_entries(entries[key], entry) if key in entries else entry
    return [entries[key] for key in sorted(entries)]


def _merge_entries(existing: DatasetEntry, entry: DatasetEntry) -> DatasetEntry:
    """Merge two entries for the same image file. Return a `SkippedSample` if they conflict."""
    if isinstance(existing, SkippedSample) or isinstance(entry, SkippedSample):
        return existing
    if existing.forged != entry.forged:
        return SkippedSample(entry.image, "it is listed both as forged and as authentic")
    masks = {
        get_real_path(mask) if isinstance(mask, Path) else mask[1:] for mask in (existing.mask, entry.mask) if mask
    }
    if len(masks) > 1:
        return SkippedSample(entry.image, "it is listed with two masks; merge them into one")
    if existing.split_name and entry.split_name not in ("", existing.split_name):
        return SkippedSample(entry.image, f"it is listed both for {existing.split_name} and for {entry.split_name}")
    return replace(
        existing if existing.mask or not entry.mask else entry, split_name=existing.split_name or entry.split_name
    )


def _check_columns(entries: Iterable[DatasetEntry], used_columns: Sequence[str]) -> None:
    """Raise `UsageError` if one of `used_columns` is missing from `entries`, and warn about unused columns."""
    available_columns = dict.fromkeys(
        key for entry in entries if isinstance(entry, Sample) for key, _ in entry.user_columns
    )
    for name in used_columns:
        if normalize_column_name(name) not in map(normalize_column_name, available_columns):
            raise (
                make_unknown_name_error("column", name, available_columns)
                if available_columns
                else UsageError(f"The data has no column {name!r}. Pass a manifest with that column.")
            )
    if unused_columns := [
        key
        for key in available_columns
        if not get_canonical_column(key) and normalize_column_name(key) not in map(normalize_column_name, used_columns)
    ]:
        log.warning("These columns are unused and only copied to the output: %s.", ", ".join(unused_columns))


def read_dataset(
    data: DataPaths, allow_unlabelled: bool = False, group_by: str | None = None, used_columns: Sequence[str] = ()
) -> Dataset:
    """Read and validate the samples in `data`, which is one or more directories or manifests.

    Every file under a directory is used, skipped or ignored, and the log gives the counts and the reasons. If
    `allow_unlabelled`, the images in a directory with no labels are treated as authentic. `group_by` and
    `used_columns` name columns that must exist.
    """
    layouts = _read_layouts(list_data_paths(data), allow_unlabelled)
    entries = _collect_entries(layouts, group_by)
    _check_columns(entries, [*used_columns, *filter(None, [group_by])])
    samples, skipped = validate_entries(entries)
    if not samples:
        lines = describe_exclusions("Skipped", skipped)
        raise DataError("\n".join([f"None of the {len(entries)} images can be used.", *lines]))
    ignored = {entry.path: entry for layout in layouts for entry in layout.entries if isinstance(entry, IgnoredFile)}
    layout_names: dict[str, str] = {}
    for layout in layouts:
        if layout.name != _UNLABELLED_LAYOUT or any(isinstance(entry, Sample) for entry in layout.entries):
            layout_names.setdefault(str(layout.path), layout.name)
    dataset = Dataset(samples, skipped, list(ignored.values()), layout_names)
    log_exclusions(len(samples), skipped, dataset.ignored)
    return dataset
