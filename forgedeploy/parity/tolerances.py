"""Define how far a backend's outputs may differ from PyTorch's."""

from dataclasses import dataclass

from forgedeploy.errors import UsageError


@dataclass(frozen=True)
class Tolerances:
    """Each tolerance is a fraction, not a percentage. A value of 1 disables it."""

    max_error: float = 1.0
    mean_error: float = 1.0
    flipped_pixels: float = 1.0
    f1_loss: float = 1.0
    auc_loss: float = 1.0
    flipped_verdicts: float = 0.0

    def __post_init__(self) -> None:
        if not all(0 <= tolerance <= 1 for tolerance in vars(self).values()):
            raise UsageError(
                f"Each of `limits` must be a fraction from 0 to 1, such as 0.005 for 0.5%, got {vars(self)}."
            )


@dataclass(frozen=True)
class ParityMetrics:
    """The metrics measure a backend's difference from PyTorch over `photos` images."""

    photos: int
    max_error: float
    mean_error: float
    flipped_pixels: float
    f1_change: float | None
    auc_change: float | None
    flipped_verdicts: int | None = None

    def list_violations(self, tolerances: Tolerances) -> list[str]:
        """Return a message for each metric that exceeds its value in `tolerances`."""
        measured = {
            "max_error": self.max_error,
            "mean_error": self.mean_error,
            "flipped_pixels": self.flipped_pixels,
            "f1_loss": -(self.f1_change or 0),
            "auc_loss": -(self.auc_change or 0),
            "flipped_verdicts": (self.flipped_verdicts or 0) / self.photos,
        }
        return [
            f"{key} {value:.3g} > {tolerance:g}"
            for key, value in measured.items()
            if value > (tolerance := getattr(tolerances, key))
        ]
