"""Manifests that list images and masks, in CSV or in IMDLBenCo's JSON format."""

import csv
import io
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, cast, get_args

from forgedeploy.data.formats.annotations import detect_annotation_format, read_annotation_file, read_json
from forgedeploy.data.formats.columns import (
    LABELS,
    NO_MASK_VALUES,
    get_canonical_column,
    parse_mask_frame,
    parse_split_name,
)
from forgedeploy.data.formats.paths import PathResolver, get_name_error
from forgedeploy.data.formats.tables import find_header, parse_rows, split_lines
from forgedeploy.data.samples import AnnotationFile, DatasetEntry, ReaderEntry, Sample, SkippedSample
from forgedeploy.data.vector_masks import VectorMask
from forgedeploy.errors import DataError
from forgedeploy.images.discovery import has_image_suffix
from forgedeploy.images.masks import MaskEncoding
from forgedeploy.utils.csv_io import escape_cell, unescape_cell
from forgedeploy.utils.files import read_text

Cells = dict[str, str]


def read_manifest(path: Path) -> Iterator[ReaderEntry]:
    """Yield the entries of the CSV, IMDLBenCo, COCO or labelme file at `path`."""
    resolver = PathResolver()
    yield AnnotationFile(path)
    if path.suffix.lower() != ".json":
        if not (
            header := find_header(
                lines := split_lines(read_text(path, "surrogateescape")), required_columns=("mask", "label")
            )
        ):
            raise DataError(f"{path} has no header row. Start it with: image,mask")
        rows: Iterator[tuple[str, Cells]] = (
            (f"line {line_number}", cells) for line_number, cells in parse_rows(lines, header, path, path.parent)
        )
    elif detect_annotation_format(content := read_json(path)):
        yield from read_annotation_file(path, content, resolver)
        return
    else:
        rows = _parse_json_pairs(content, path)

    @cache
    def load_annotations(file: Path) -> dict[str, Sample]:
        return {sample.real_path: sample for sample in read_annotation_file(file, read_json(file), resolver)}

    for position, cells in rows:
        yield _parse_row(cells, path, position, resolver, load_annotations)


def _parse_json_pairs(items: Any, path: Path) -> Iterator[tuple[str, Cells]]:
    """Yield the location and cells of each [image, mask] pair in `items`, the parsed JSON file at `path`."""
    for item_number, item in enumerate(items if isinstance(items, list) else [None], 1):
        match item:
            case [str(image), str(mask)]:
                yield f"item {item_number}", {"image": image.strip(), "mask": mask.strip()}
            case _:
                raise DataError(
                    f"{path}, item {item_number} is not a pair of paths. "
                    'Pass a list of [image, mask or "Negative"] pairs, or a COCO or labelme file.'
                )


def _parse_row(
    cells: Cells,
    manifest_path: Path,
    position: str,
    resolver: PathResolver,
    load_annotations: Callable[[Path], dict[str, Sample]],
) -> DatasetEntry:
    """Convert the `cells` of the row at `position`, such as "line 2", of the file `manifest_path` to an entry."""
    row, location = (
        {get_canonical_column(header): cell for header, cell in cells.items()},
        f"{manifest_path}, {position}",
    )
    name, mask, label = row["image"], row.get("mask", ""), row.get("label", "").lower()
    image, mask_encoding = resolver.resolve_name(manifest_path.parent, name), row.get("ink", "").lower() or "bright"
    file = resolver.resolve_name(manifest_path.parent, mask)
    if error := get_name_error(name, image):
        return SkippedSample(Path(location), f"{position} {error}")
    if mask and (error := get_name_error(mask, file)):
        return SkippedSample(image, f"{location} {error}")
    if not (has_image_suffix(image.name) or os.path.isfile(image)):
        return SkippedSample(image, f"{location} names no image file")
    if label and label not in LABELS:
        raise DataError(f"{location}: the label {label!r} is unknown. Use forged or authentic.")
    if mask_encoding not in get_args(MaskEncoding):
        raise DataError(f"{location}: the ink {mask_encoding!r} is unknown. Use bright, black or green.")
    sample = Sample(
        image,
        None,
        row.get("host") or os.path.splitext(os.path.realpath(image))[0],
        cast(MaskEncoding, mask_encoding),
        parse_mask_frame(row.get("frame", ""), location),
        split_name=parse_split_name(row.get("split", ""), location),
        user_columns=tuple(
            (key, unescape_cell(cell))
            for key, cell in cells.items()
            if get_canonical_column(key) in ("", "host", "split")
        ),
    )
    if mask.lower() in NO_MASK_VALUES:
        return (
            SkippedSample(image, f"{location} has the label {label!r} but the mask {mask!r}")
            if LABELS.get(label)
            else sample
        )
    if not mask:
        if not label:
            return SkippedSample(
                image, f"no mask ({location}); add a label, or set its mask to authentic if applicable"
            )
        return replace(sample, labelled_forged=LABELS[label])
    if LABELS.get(label) is False:
        return SkippedSample(image, f"{location} labels it as authentic but has the mask {mask!r}")
    if file.suffix.lower() != ".json":
        return replace(sample, mask=file)
    annotated_entry = load_annotations(file).get(os.path.realpath(image)) if os.path.isfile(file) else None
    if not (annotated_entry and annotated_entry.mask):
        return SkippedSample(image, f"{file} has no segmentation for it")
    return replace(sample, mask=annotated_entry.mask, mask_frame=sample.mask_frame or annotated_entry.mask_frame)


def encode_manifest(path: Path, samples: Sequence[Sample]) -> bytes:
    """Return a CSV manifest of `samples`, including their user-defined columns, to be stored at `path`."""

    def format_relative_path(file: Path) -> str:
        # The "./" prefix also prevents a spreadsheet from interpreting the path as a formula.
        return "./" + Path(os.path.relpath(file.resolve(), path.parent.resolve())).as_posix()

    source_indices: dict[str, int] = {}
    user_column_names = list(
        dict.fromkeys(key for sample in samples for key, _ in sample.user_columns if not get_canonical_column(key))
    )
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    writer.writerow(["image", "mask", "label", "host", "ink", "mask_frame", *map(escape_cell, user_column_names)])
    for sample in samples:
        mask = sample.mask.file if isinstance(sample.mask, VectorMask) else sample.mask
        label, source_index = (
            "forged" if sample.forged else "authentic",
            source_indices.setdefault(sample.source_id, len(source_indices)),
        )
        cells = (
            format_relative_path(sample.image),
            format_relative_path(mask) if mask else "" if sample.forged else label,
            label,
        )
        user_cells = (escape_cell(dict(sample.user_columns).get(key, "")) for key in user_column_names)
        writer.writerow([*cells, f"{path.stem}-{source_index}", sample.mask_encoding, sample.mask_frame, *user_cells])
    return buffer.getvalue().encode(errors="surrogateescape")
