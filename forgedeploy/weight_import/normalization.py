"""Conversion of `--mean`, `--std` and `--channels` to a checkpoint's preprocessing."""

from collections.abc import Sequence

from forgedeploy.errors import UsageError
from forgedeploy.metadata import Preprocessing
from forgedeploy.utils.validation import apply_overrides, validate_range


def _expand_to_channels(option: str, values: Sequence[float] | None, minimum: float) -> list[float]:
    """Return the 1 or 3 `values` of `option` as one float per channel, or [] if `values` is None."""
    if values is None:
        return []
    if len(values) not in (1, 3):
        raise UsageError(f"{option} takes 1 or 3 numbers, got {len(values)}.")
    return [float(validate_range(option, value, minimum, 255)) for value in values] * (3 // len(values))


def create_preprocessing(mean: Sequence[float] | None, std: Sequence[float] | None, channels: str) -> Preprocessing:
    """Return a `Preprocessing` with area scaling, because external training code decodes images at full resolution.

    `mean` and `std` are in the order of `channels`. They are on the scale of 0 to 255 if any value exceeds 1, and
    otherwise on that of 0 to 1. None selects ImageNet's statistics, whichever scale the other is on.
    """
    means, stds = _expand_to_channels("--mean", mean, 0), _expand_to_channels("--std", std, 0.001)
    scale = 255 if any(value > 1 for value in means + stds) else 1
    if scale == 255 and any(0 < value < 1 for value in means + stds):
        options = (f"{option} {values}" for option, values in (("--mean", means), ("--std", stds)) if values)
        raise UsageError(
            f"The values of {' and '.join(options)} mix the scales of 0 to 1 and 0 to 255. Give all on one scale."
        )
    step = -1 if channels == "bgr" else 1
    preprocessing = Preprocessing(
        0,
        tuple(value / scale for value in means) or Preprocessing.mean[::step],
        tuple(value / scale for value in stds) or Preprocessing.std[::step],
        scaling="area",
    )
    return apply_overrides(preprocessing, {"channels": channels}, "key")
