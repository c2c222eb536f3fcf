"""The storage format of each precision, and its tolerances relative to PyTorch."""

from typing import NamedTuple

from forgedeploy.utils.validation import make_unknown_name_error


class Precision(NamedTuple):
    """The export settings and tolerances of one precision."""

    uses_fp16: bool
    """Whether layers are FP16, except those at risk of overflow. A CPU may then compute them in BF16."""
    quantized: bool
    """Whether linear and convolution layers are INT8."""
    golden_tolerance: float
    """The maximum error of the golden samples' logits, as a fraction of their standard deviation."""
    approximation_budget: float
    """The fraction of `tolerances` that graph approximations may use. The rest is reserved for rounding error."""
    score_tolerance: float
    """A score that crosses the decision threshold counts as a flipped verdict if it moved by more than this.

    It bounds the error of one image, so it is `max_error`, or else four times `mean_error`, which is a mean over all
    images. docs/build.md has the measurement behind that factor.
    """
    parity_sample_count: int
    tolerances: dict[str, float]
    """Field values for `parity.tolerances.Tolerances`."""


PRECISIONS = {
    "fp32": Precision(
        uses_fp16=False,
        quantized=False,
        golden_tolerance=0.005,
        approximation_budget=0,
        score_tolerance=1e-4,
        parity_sample_count=24,
        tolerances={"max_error": 1e-4},
    ),
    "fp16": Precision(
        uses_fp16=True,
        quantized=False,
        golden_tolerance=0.1,
        approximation_budget=0.1,
        score_tolerance=0.02,
        parity_sample_count=24,
        tolerances={"mean_error": 0.005, "flipped_pixels": 0.002, "f1_loss": 0.002},
    ),
    "int8": Precision(
        uses_fp16=True,
        quantized=True,
        golden_tolerance=0.3,
        approximation_budget=0.25,
        score_tolerance=0.06,
        parity_sample_count=64,
        tolerances={"mean_error": 0.015, "flipped_pixels": 0.005, "f1_loss": 0.005, "auc_loss": 0.005},
    ),
}


def get_precision(name: str) -> Precision:
    """Return the precision called `name`. Raise `UsageError` if there is none."""
    if name not in PRECISIONS:
        raise make_unknown_name_error("precision", name, PRECISIONS)
    return PRECISIONS[name]
