"""Specify the steps by which a client without forgedeploy reproduces its output, and a sample to test them on."""

import io
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from forgedeploy.data.synthetic_images import generate_forged_image
from forgedeploy.metadata import ModelMetadata
from forgedeploy.runtime import score

_HALVING_STEPS = [
    "While a side is at least 2 x size, halve that side, rounding down, with OpenCV's INTER_LINEAR. "
    "If both are, halve both in one call.",
    "Resize to size x size with INTER_LINEAR.",
]
_SCALING_STEPS = {
    "full": _HALVING_STEPS,
    "aligned": _HALVING_STEPS,
    "halving": _HALVING_STEPS,
    "area": [
        "While both sides are at least 4 x size, halve both, rounding down, with OpenCV's INTER_LINEAR.",
        "If exactly one side is below size, resize the other to size with INTER_AREA.",
        "Resize to size x size: with INTER_AREA if no side is below size, and otherwise with INTER_LINEAR.",
    ],
}
_POOLING_STEPS = {
    "logits": f"Clip each p to [{score.PROBABILITY_EPSILON}, 1 - {score.PROBABILITY_EPSILON}]. "
    f"The score is sigmoid(mean(log(p / (1 - p))) / {score.TEMPERATURE}).",
    "probabilities": "The score is their mean.",
}
_EXIF_ROTATE_90_CLOCKWISE = 6


def generate_sample_jpeg(size: int) -> bytes:
    """Return a synthetic JPEG that tests a client's preprocessing for the network input `size`.

    It is large, non-square and EXIF-rotated, so a client that skips any step computes a different score.
    """
    base_image = Image.fromarray(generate_forged_image(2, size).image).resize((10 * size + 6, 4 * size + 122))
    noise = (
        np.random.default_rng(0).normal(0, 1, (base_image.height, base_image.width, 1))
        * np.linspace(0, 14, base_image.width)[:, None]
    )
    (exif := Image.Exif())[ExifTags.Base.Orientation] = _EXIF_ROTATE_90_CLOCKWISE
    noisy_image = Image.fromarray((np.asarray(base_image) + noise).clip(0, 255).astype(np.uint8))
    noisy_image.save(buffer := io.BytesIO(), "JPEG", quality=80, exif=exif)
    return buffer.getvalue()


def describe_client_steps(metadata: ModelMetadata) -> dict[str, Any]:
    """Return the preprocessing, scoring and mask steps for the model in `metadata`, as a JSON object."""
    preprocessing = metadata.preprocessing
    condition = (
        "width and height are integers and at least 2 x size"
        if preprocessing.scaling == "aligned"
        else "shorter side is at least size"
    )
    reduced_decode_step = (
        "Decode a JPEG that is not CMYK at 1/8, 1/4 or 1/2 scale, by libjpeg's DCT scaling: "
        f"the smallest at which the scaled {condition}. Decode any other image at full resolution."
    )
    return {
        "size": preprocessing.size,
        "prepare": [
            reduced_decode_step if preprocessing.min_decode_size else "Decode the image at full resolution.",
            "Convert it to 8-bit sRGB by its ICC profile, composite it over white, and apply its EXIF orientation.",
            *_SCALING_STEPS[preprocessing.scaling],
            "Pass the result as `images`, uint8 RGB [batch, size, size, 3]. The graph normalises it.",
        ],
        "score": [
            f"`score` uses the highest {score.get_top_k_count(preprocessing.size**2)} values of `probability`.",
            _POOLING_STEPS[metadata.pooling],
            "An image is classified as forged if its score is above card.verdict.threshold.",
        ],
        "mask": [
            "Resize `probability` to the EXIF-oriented image with INTER_LINEAR, and mark pixels above card.threshold."
        ],
        "complete": not preprocessing.tiled,
    }
