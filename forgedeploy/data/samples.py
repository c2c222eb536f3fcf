"""The dataset and sample types."""

import base64
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from forgedeploy.data.vector_masks import VectorMask
from forgedeploy.errors import ImageError
from forgedeploy.images.decode import read_image
from forgedeploy.images.header import EncodedImage
from forgedeploy.images.masks import MaskEncoding, MaskFrame, align_mask, read_mask, read_upright_shape
from forgedeploy.images.reader import read_encoded_image
from forgedeploy.utils.files import escape_filename, parse_json, read_text

SplitName = Literal["", "train", "validation", "test"]
USER_LAYOUTS = "plain", "manifest", "annotations", "loose photos"
"""The layouts that do not belong to a public dataset."""


def normalize_column_name(column: str) -> str:
    """Return `column` case-folded and with only letters and digits, so that `claim_id` equals `Claim ID`."""
    return "".join(filter(str.isalnum, column.casefold()))


def get_real_path(path: Path) -> str:
    """Return `path` with symbolic links resolved. A path with a NUL character, which no file has, is unchanged."""
    return str(path) if "\0" in str(path) else os.path.realpath(path)


def _read_embedded_image(path: Path) -> EncodedImage:
    """Return the decoded `imageData` of the labelme file at `path`, named after that file."""
    try:
        content = base64.b64decode(parse_json(read_text(path))["imageData"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ImageError(f"{escape_filename(path)} has no valid imageData ({error!r}). Export it again.") from None
    return read_encoded_image(content, str(path))


@dataclass(frozen=True)
class Sample:
    """An image file with its label, mask and metadata."""

    image: Path
    """The image file, or a labelme file that embeds the image. Decode `image_source`."""
    mask: Path | VectorMask | None
    """None for an authentic image, and for a forgery with only an image-level label."""
    source_id: str
    """Identifies the source image that this image derives from. Samples with equal values go to the same split."""
    mask_encoding: MaskEncoding = "bright"
    mask_frame: MaskFrame = ""
    digest: int = 0
    """The file digest from `provenance.compute_digest`."""
    source_digest: int | None = None
    """The digest of the source image, if `synth` generated this image."""
    forged_fraction: float = 0.0
    """The fraction of the pixels that the mask marks as forged."""
    pixel_count: int = 0
    dhash: bytes = b""
    """The perceptual hash from `perceptual_hash.compute_dhash`."""
    labelled_forged: bool = False
    split_name: SplitName = ""
    """The split that the user assigned, or an empty string."""
    group: str = ""
    """Samples with equal non-empty values go to the same split."""
    user_columns: tuple[tuple[str, str], ...] = ()
    """The user-defined columns, as (name, value) pairs."""
    sha256: str = ""
    """The SHA-256 of the encoded image, in hexadecimal."""

    @property
    def forged(self) -> bool:
        return self.mask is not None or self.labelled_forged

    @property
    def real_path(self) -> str:
        """Return the path that identifies the image file across readers."""
        return get_real_path(self.image)

    @property
    def image_source(self) -> Path | EncodedImage:
        """Return the encoded image: its path, or the content of a labelme file's `imageData`."""
        return _read_embedded_image(self.image) if self.image.suffix.lower() == ".json" else self.image

    @property
    def digests(self) -> set[int]:
        return {self.digest, self.source_digest or self.digest}

    def get_column_value(self, column: str) -> str:
        """Return the value of the user-defined `column`, or an empty string if it is absent."""
        return next(
            (value for key, value in self.user_columns if normalize_column_name(key) == normalize_column_name(column)),
            "",
        )

    def load_mask(self, encoded_image: EncodedImage | None = None) -> np.ndarray | None:
        """Return the bool [height, width] mask, aligned with the image, or None if the sample has no mask.

        Pass `encoded_image` if the image file has already been read.
        """
        if not (mask := self.mask):
            return None
        source = encoded_image or self.image_source
        if not isinstance(mask, VectorMask):
            return read_mask(mask, source, self.mask_encoding, self.mask_frame)
        if not (mask.height and mask.width):
            height, width = read_upright_shape(source)
            mask = mask._replace(height=height, width=width)
        return align_mask(mask.rasterize().view(np.uint8), mask.file, source, self.mask_frame)

    def read(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the decoded image and its mask, which is None if the sample has no mask."""
        encoded_image = read_encoded_image(self.image_source)
        return read_image(encoded_image), self.load_mask(encoded_image)


def collect_digests(samples: Iterable[Sample]) -> frozenset[int]:
    """Return the file digests and source image digests of `samples`."""
    return frozenset(digest for sample in samples for digest in sample.digests)


@dataclass(frozen=True)
class SkippedSample:
    """An image that belongs to a dataset but cannot be used, with the reason."""

    image: Path
    reason: str

    @property
    def path(self) -> Path:
        return self.image


class IgnoredFile(NamedTuple):
    """A file or directory that is no input of a dataset, such as a README, with the reason."""

    path: Path
    reason: str


class AnnotationFile(NamedTuple):
    """A manifest or an annotation file that a reader has used."""

    path: Path


DatasetEntry = Sample | SkippedSample
ExcludedFile = SkippedSample | IgnoredFile
ReaderEntry = DatasetEntry | IgnoredFile | AnnotationFile


def summarize_exclusions(skipped: Iterable[SkippedSample], ignored: Iterable[IgnoredFile]) -> dict[str, Any]:
    """Return the counts and the records of `skipped` and `ignored`, under the keys of a command's result."""
    skips = [{"image": escape_filename(sample.image), "reason": sample.reason} for sample in skipped]
    ignored_files = [{"file": escape_filename(path), "reason": reason} for path, reason in ignored]
    return {"skipped": len(skips), "skips": skips, "ignored": len(ignored_files), "ignored_files": ignored_files}


@dataclass
class Dataset:
    """The usable samples and the excluded files of one or more directories or manifests."""

    samples: list[Sample] = field(default_factory=list)
    skipped: list[SkippedSample] = field(default_factory=list)
    ignored: list[IgnoredFile] = field(default_factory=list)
    layouts: dict[str, str] = field(default_factory=dict)
    """The detected layout of each directory or manifest."""

    def describe_origin(self, description: str | None = None) -> str:
        """Return the origin text for reported error rates, from `description` or else from the layout names.

        It contains no file path, because it is stored in models that get distributed.
        """
        layout_names = (
            layout if layout not in USER_LAYOUTS else "the user's own data" for layout in self.layouts.values()
        )
        return f"from {description or ' and '.join(sorted(set(layout_names)))}"
