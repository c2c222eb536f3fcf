"""This module renders the HTML report and the CSV file of a `locate` run. Neither contains an absolute path."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from forgedeploy import viewer
from forgedeploy.batch import linked_files
from forgedeploy.batch.linked_files import IMAGE_INDEX_NAME as IMAGE_INDEX_NAME
from forgedeploy.batch.results import REPORT_NAME, Row
from forgedeploy.batch.tasks import OUTPUT_SUFFIXES
from forgedeploy.errors import ImageError
from forgedeploy.images import data_urls, render
from forgedeploy.images.decode import read_image
from forgedeploy.images.discovery import has_image_suffix
from forgedeploy.images.header import open_image
from forgedeploy.images.memory_budget import reserve_pixel_budget
from forgedeploy.metadata import ModelMetadata
from forgedeploy.utils.concurrency import map_ordered
from forgedeploy.utils.csv_io import encode_csv, merge_user_columns
from forgedeploy.utils.display_paths import make_display_paths, shorten_absolute_path
from forgedeploy.utils.files import StrPath
from forgedeploy.utils.output_directory import OutputDirectory

MAX_EMBEDDED_IMAGES = 500
"""The number of highest-scoring images whose thumbnails are embedded in the report. The others are only linked."""

_MAX_INLINE_MASK_BYTES = 100_000
_COLUMNS = (
    "name",
    "score",
    "forged",
    "marked_share",
    "width",
    "height",
    "sha256",
    "model",
    "error",
    "path",
    "page",
    "threshold",
)
_VIEWER_FIELDS = "page", "sha256", "score", "forged", "width", "height", "error", "columns"


def count_results(rows: Sequence[Row]) -> dict[str, int]:
    """Return the numbers of images, flagged images, errors and skipped files in `rows`."""
    image_rows = [row for row in rows if not row.get("passed_over")]
    return {
        "photos": len(image_rows),
        "flagged": sum(bool(row["forged"]) for row in image_rows),
        "errors": sum(bool(row["error"]) for row in image_rows),
        "passed_over": len(rows) - len(image_rows),
    }


def _select_embedded_indices(rows: Sequence[Row]) -> set[int]:
    """Return the indices of the highest-scoring `rows` that have output images."""
    indices = (index for index, row in enumerate(rows) if row.keys() & OUTPUT_SUFFIXES.keys())
    return set(sorted(indices, key=lambda index: -rows[index]["score"])[:MAX_EMBEDDED_IMAGES])


def _encode_inline_images(directory: Path, row: Row, include_mask: bool) -> dict[str, str]:
    """Return data URLs for the output images of `row` in `directory`, omitting any that the user has deleted."""
    urls = {}
    with reserve_pixel_budget(row["width"] * row["height"] // 3):
        with suppress(ImageError, KeyError):
            preview_path = directory / linked_files.list_linked_images(row)["original"]
            urls["preview"] = data_urls.encode_preview_url(read_image(preview_path, data_urls.PREVIEW_SHORT_SIZE))
        with suppress(ImageError, KeyError), open_image(directory / row["heatmap"]) as heatmap:
            urls["probabilityMap"] = data_urls.encode_probability_map_url(np.asarray(heatmap))
    if include_mask:
        with suppress(OSError, KeyError):
            urls["mask"] = data_urls.encode_png_url((directory / row["mask"]).read_bytes())
    return urls


def _has_small_mask(directory: Path, row: Row) -> bool:
    with suppress(OSError):
        return bool((directory / row["mask"]).stat().st_size <= _MAX_INLINE_MASK_BYTES)
    return False


def _make_row_display_paths(rows: Sequence[Row], input_paths: Sequence[StrPath]) -> list[str]:
    return make_display_paths([row["path"] for row in rows], input_paths, [row["name"] for row in rows])


def _shorten_column_paths(row: Row) -> Row:
    """Return `row` with each absolute image path in the user's columns, such as a mask's, shortened."""
    if not row.get("columns"):
        return row
    columns = {
        name: shorten_absolute_path(cell) if has_image_suffix(cell) else cell for name, cell in row["columns"].items()
    }
    return row | {"columns": columns}


def _make_record(row: Row, display_path: str, mask_archive_name: str | None) -> dict[str, Any]:
    """Return the viewer's record for `row`, without its inline images."""
    return (
        {key: row.get(key) for key in _VIEWER_FIELDS}
        | data_urls.get_name_fields(PurePosixPath(display_path))
        | {
            "skipped": row.get("passed_over") or None,
            "regions": None if row["error"] else data_urls.to_box_lists(row["regions"]),
            "linkedFiles": linked_files.make_links(row, mask_archive_name) or None,
        }
    )


def write_report(
    output_directory: OutputDirectory,
    rows: Sequence[Row],
    journal_rows: Iterable[Row],
    metadata: ModelMetadata,
    identity: str,
    warning: str | None,
    input_paths: Sequence[StrPath],
) -> None:
    """Write the HTML report and its data files. Inline images are encoded lazily, so they are never all in memory.

    Args:
        output_directory: The directory that contains the output images.
        rows: The rows of this run.
        journal_rows: The rows of all runs, whose images remain valid for previous reports.
        metadata: The model's metadata.
        identity: The model identifier.
        warning: A message to show above the list, or None.
        input_paths: The command's inputs as typed, at which the displayed paths start.
    """
    directory, embedded_indices = output_directory.path, _select_embedded_indices(rows)
    archived_rows = {
        index: row
        for index, row in enumerate(rows)
        if "mask" in row and not (index in embedded_indices and _has_small_mask(directory, row))
    }
    archive_names = linked_files.write_mask_archives(output_directory, archived_rows)
    linked_files.write_image_index(output_directory, journal_rows)
    inline_images = map_ordered(
        lambda index: _encode_inline_images(directory, rows[index], index not in archived_rows),
        sorted(embedded_indices),
    )
    records = (
        _make_record(_shorten_column_paths(row), display_path, archive_names.get(index))
        | {"imageUrls": next(inline_images) if index in embedded_indices else None}
        for index, (row, display_path) in enumerate(zip(rows, _make_row_display_paths(rows, input_paths), strict=True))
    )
    palette = render.get_heatmap_palette().tolist()
    output_directory.write(
        REPORT_NAME,
        viewer.render_page(
            "report", metadata, identity, palette, records, image_index_url=IMAGE_INDEX_NAME, warning=warning
        ),
    )


def render_csv(rows: Sequence[Row], input_paths: Sequence[StrPath] = ()) -> bytes:
    """Return `rows` as CSV. The `path` column starts at `input_paths`, and distinguishes equal names."""
    paths = _make_row_display_paths(rows, input_paths)
    return encode_csv(
        *merge_user_columns(
            _COLUMNS, [_shorten_column_paths(row) | {"path": path} for row, path in zip(rows, paths, strict=True)]
        )
    )
