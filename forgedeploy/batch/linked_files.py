"""This module writes the data files through which a report accesses the output images beside it.

A `file:` page can neither fetch a file, download it, nor read the pixels of a linked image, but it can load a
stylesheet. Each data file is therefore a stylesheet with one rule per version, for viewer/scripts/linked_files.js.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import batched
from pathlib import Path

from forgedeploy.batch.results import Row
from forgedeploy.batch.tasks import PREVIEW_KIND
from forgedeploy.images import data_urls
from forgedeploy.utils.files import hash_json
from forgedeploy.utils.output_directory import OutputDirectory

IMAGE_INDEX_NAME = "report.images.css"
"""The file that lists the version of each output image. Delete it before replacing or removing any of them."""

_MASK_ARCHIVE_PREFIX, _MASK_ARCHIVE_SUFFIX = "report.masks-", ".css"
_MASKS_PER_ARCHIVE = 100


def _compute_version(row: Row, name: str) -> str:
    """Return a token that changes whenever the output file `name` of `row` is written for another image or result."""
    return hash_json([name, *(row.get(key) for key in ("sha256", "page", "model", "forged"))])[:16]


def _encode_rule(row: Row, name: str, value: str = "") -> bytes:
    return f'.v{_compute_version(row, name)}{{content:"{value}"}}\n'.encode()


def list_linked_images(row: Row) -> dict[str, str]:
    """Return the names of the full-resolution images of `row` that the report links to, by layer."""
    names = {"original": row.get(PREVIEW_KIND, row.get("overlay")), "heatmap": row.get("heatmap")}
    return {layer: name for layer, name in names.items() if name}


def make_links(row: Row, mask_archive_name: str | None) -> dict[str, dict[str, str]]:
    """Return the viewer's `linkedFiles` for `row`. `mask_archive_name`, if not None, contains its mask."""
    links = {
        layer: {"url": data_urls.encode_relative_url(name), "version": _compute_version(row, name)}
        for layer, name in list_linked_images(row).items()
    }
    if mask_archive_name:
        links["maskArchive"] = {"url": mask_archive_name, "version": _compute_version(row, row["mask"])}
    return links


def write_image_index(output_directory: OutputDirectory, journal_rows: Iterable[Row]) -> None:
    """Write the versions of the linked images of `journal_rows` to `IMAGE_INDEX_NAME` in `output_directory`.

    A report shows a linked image only if the index has the expected version, so a report that was kept or moved never
    shows another image of the same name.
    """
    output_directory.write(
        IMAGE_INDEX_NAME, (_encode_rule(row, name) for row in journal_rows for name in list_linked_images(row).values())
    )


def _encode_mask_rules(directory: Path, rows: Iterable[Row]) -> Iterator[bytes]:
    for row in rows:
        with suppress(OSError):  # The user may have deleted the mask.
            yield _encode_rule(row, row["mask"], data_urls.encode_png_url((directory / row["mask"]).read_bytes()))


def write_mask_archives(output_directory: OutputDirectory, rows_by_index: Mapping[int, Row]) -> dict[int, str]:
    """Copy the masks of `rows_by_index` into archives, from which the report can download them.

    Delete the archives of previous runs from `output_directory`, and return each row's archive name by index.
    """
    for name in output_directory.list_owned_files():
        if name.startswith(_MASK_ARCHIVE_PREFIX) and name.endswith(_MASK_ARCHIVE_SUFFIX):
            output_directory.remove(name)
    archive_names: dict[int, str] = {}
    for number, indices in enumerate(batched(rows_by_index, _MASKS_PER_ARCHIVE), 1):
        name = f"{_MASK_ARCHIVE_PREFIX}{number}{_MASK_ARCHIVE_SUFFIX}"
        rules = _encode_mask_rules(output_directory.path, (rows_by_index[index] for index in indices))
        output_directory.write(name, rules, durable=False)
        archive_names |= dict.fromkeys(indices, name)
    return archive_names
