"""This module defines the metadata stored with the weights in checkpoints and bundles, which all backends follow."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np

BEST_CHECKPOINT_NAME = "best.safetensors"
"""The file name of the best checkpoint in a run directory."""
STARTER_NAME = "starter"
"""The model name of the weights that ship with the package."""
_DHASH_BYTES = 32
_MAX_JPEG_REDUCTION = 8

Scaling = Literal["full", "aligned", "halving", "area"]
"""How an image is decoded and resized to the network's input size. See `Preprocessing` and `images.resize`.

"aligned" and "halving" decode a large JPEG at a reduced scale, and otherwise equal "full". That is faster, but rounds
differently, and a network can amplify the difference.
"""
Pooling = Literal["logits", "probabilities"]
"""The quantity that is averaged to compute the image score. See `runtime.score`."""


@dataclass(frozen=True)
class Preprocessing:
    """These parameters convert an image to the network input of `size` × `size` pixels."""

    size: int
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    tiled: bool = False
    """Whether training used native-resolution crops, so that inference adds overlapping tiles to the resized image."""
    scaling: Scaling = "full"
    channels: Literal["rgb", "bgr"] = "rgb"
    """The channel order of the network, `mean` and `std`. An engine's input is always RGB."""

    @property
    def min_decode_size(self) -> int | None:
        """Return the minimum width and height for reduced JPEG decoding, or None to decode at full resolution."""
        return None if self.tiled else {"aligned": 2 * self.size, "halving": self.size}.get(self.scaling)

    def get_decode_size(self, height: int, width: int) -> int | None:
        """Return `min_decode_size` for a JPEG of `height` × `width` pixels.

        "aligned" reduces only by a factor that divides both dimensions. The decoder then averages the same blocks of
        pixels as halving the full-size image does, so that a file and its pixels give nearly the same network input.
        """
        if self.scaling != "aligned" or not self.min_decode_size:
            return self.min_decode_size
        return max(self.min_decode_size, min(height, width) // math.gcd(height, width, _MAX_JPEG_REDUCTION))


@dataclass(frozen=True)
class Rate:
    """A rate holds a measured fraction (`value`) and its 95% Wilson interval (`low`, `high`) over `photos` images."""

    value: float
    low: float
    high: float
    photos: int
    origin: str = ""
    synthetic: int | None = 0
    """The number of images that are synthetic forgeries, or None if it was not recorded."""

    def __str__(self) -> str:
        label_by_synthetic_count = {
            None: "forgeries that may be synthetic",
            self.photos: "synthetic forgeries",
            0: "photos",
        }
        label = label_by_synthetic_count.get(self.synthetic, f"forgeries, {self.synthetic} of them synthetic,")
        return (
            f"{self.value:.1%} (95% interval {self.low:.1%} to {self.high:.1%}) of {self.photos} {label} {self.origin}"
        )


@dataclass(frozen=True)
class DecisionThreshold:
    """An image is classified as forged if its score exceeds `threshold`. If that is None, `reason` says why."""

    threshold: float | None = None
    target_false_alarm_rate: float = 0.05
    """The false-positive rate that the threshold is fitted to achieve on the calibration images."""
    photos: int = 0
    """The number of authentic calibration images, or 0 if the caller supplied the threshold."""
    origin: str = ""
    false_alarm_rate: Rate | None = None
    """Measured only on images that were not used to fit the threshold."""
    detection_rate: Rate | None = None
    reason: str | None = "the threshold has not been set; run `forgedeploy calibrate` on authentic photos"
    is_at_chance: bool = False
    """Whether there is no threshold because the model's scores could not be distinguished from chance."""

    def classify(self, score: float) -> bool | None:
        """Return whether `score` exceeds the threshold, or None if there is no threshold."""
        return None if self.threshold is None else score > self.threshold

    def __str__(self) -> str:
        if self.threshold is None:
            return f"No verdicts: {self.reason}."
        rule = f"A score above {self.threshold:.4f} is called forged."
        if not self.photos:
            return f"{rule} That threshold is not the model's own, so its error rates are not known."
        return (
            f"{rule} That aims at {100 * self.target_false_alarm_rate:.3g}% false alarms, and was set on "
            f"{self.photos} authentic photos {self.origin}. "
            f"False alarms on other photos: {self.false_alarm_rate or 'not measured'}. "
            f"Forgeries caught: {self.detection_rate or 'not measured'}."
        )


@dataclass(frozen=True)
class DataLineage:
    """The lineage holds the digests of the images used for a model, so that later steps can avoid data leakage."""

    trained: frozenset[int] = frozenset()
    threshold: frozenset[int] = frozenset()
    reserved: frozenset[int] = frozenset()
    """The test split of the training run, which is reserved for evaluation."""
    dhashes: frozenset[bytes] = frozenset()
    """The perceptual hashes of the training images, which match re-saved copies. Formats 1 and 2 have none."""

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return each field as a sorted array: int64 [count] for digests, and uint8 [count, 32] for `dhashes`."""
        arrays = {name: np.array(sorted(values), np.int64) for name, values in vars(self).items() if name != "dhashes"}
        return arrays | {"dhashes": np.frombuffer(b"".join(sorted(self.dhashes)), np.uint8).reshape(-1, _DHASH_BYTES)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "DataLineage":
        """Return the lineage that `to_arrays` stored as `arrays`. A field that is absent is empty."""
        fields: dict[str, Any] = {
            name: frozenset(map(bytes, array) if name == "dhashes" else array.tolist())
            for name, array in arrays.items()
        }
        return cls(**fields)


@dataclass(frozen=True)
class ModelMetadata:
    """The metadata specifies a model's architecture, preprocessing and postprocessing."""

    model: str
    architecture: dict[str, Any]
    preprocessing: Preprocessing
    threshold: float = 0.5
    """A pixel belongs to the mask if its probability exceeds this value."""
    verdict: DecisionThreshold = DecisionThreshold()
    pooling: Pooling = "logits"

    def with_threshold(self, threshold: float | None) -> "ModelMetadata":
        """Return a copy with the decision `threshold` and no error rates, or `self` if `threshold` is None."""
        return self if threshold is None else replace(self, verdict=DecisionThreshold(threshold, reason=None))

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON-serializable dictionary."""
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any], version: int = 3) -> "ModelMetadata":
        """Deserialize the dictionary `stored`, which is in format `version`."""
        stored = _migrate_format_1(stored) if version == 1 else stored
        preprocessing = {
            key: tuple(value) if isinstance(value, list) else value for key, value in stored["preprocessing"].items()
        }
        verdict = {key: Rate(**value) if isinstance(value, dict) else value for key, value in stored["verdict"].items()}
        return cls(
            **stored | {"preprocessing": Preprocessing(**preprocessing), "verdict": DecisionThreshold(**verdict)}  # type: ignore[arg-type]
        )


def _migrate_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the format 1 dictionary `stored` converted to format 2.

    Format 1 measured the false-alarm rate on the calibration images, so only their count is retained.
    """
    verdict, origin = dict(stored["verdict"]), "of unrecorded origin"
    if calibration_rate := verdict.pop("false_alarm_rate"):
        verdict |= {"photos": calibration_rate["photos"], "origin": origin}
    if verdict["detection_rate"]:
        verdict["detection_rate"] = verdict["detection_rate"] | {"origin": origin, "synthetic": None}
    preprocessing = stored["preprocessing"] | {"scaling": "area"}
    return stored | {"preprocessing": preprocessing, "verdict": verdict, "pooling": "probabilities"}
