"""A grid of thumbnails with mask overlays, for checking visually that masks are aligned with their images."""

import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from forgedeploy.data.samples import Sample
from forgedeploy.errors import ImageError
from forgedeploy.images import render
from forgedeploy.images.header import open_image
from forgedeploy.images.resize import make_thumbnail
from forgedeploy.utils.output_directory import get_producer_tag

COMMAND = "data check"
_COLUMN_COUNT, _ROW_COUNT, _CELL_SIZE = 6, 5, 256


def is_contact_sheet(path: Path) -> bool:
    """Return whether `render_contact_sheet` produced the file at `path`. Its default location may be in a dataset."""
    with suppress(ImageError), open_image(path) as image:
        return get_producer_tag(COMMAND).partition(",")[0] in str(image.info.get("comment"))
    return False


def render_contact_sheet(samples: Sequence[Sample]) -> bytes:
    """Return a JPEG grid of up to 30 `samples`, forged ones first, with the producer tag as its JPEG comment."""
    selected_samples = sorted(samples, key=lambda sample: (not sample.forged, sample.digest))[
        : _COLUMN_COUNT * _ROW_COUNT
    ]
    sheet = np.full(
        (-(-len(selected_samples) // _COLUMN_COUNT) * _CELL_SIZE, _COLUMN_COUNT * _CELL_SIZE, 3), 32, np.uint8
    )
    for index, sample in enumerate(selected_samples):
        image, mask = sample.read()
        thumbnail = make_thumbnail(image if mask is None else render.render_overlay(image, mask), _CELL_SIZE - 6)
        top, left = (
            np.array(divmod(index, _COLUMN_COUNT)) * _CELL_SIZE + (_CELL_SIZE - np.array(thumbnail.shape[:2])) // 2
        )
        sheet[top : top + thumbnail.shape[0], left : left + thumbnail.shape[1]] = thumbnail
    Image.fromarray(sheet).save(buffer := io.BytesIO(), "JPEG", quality=88, comment=get_producer_tag(COMMAND))
    return buffer.getvalue()
