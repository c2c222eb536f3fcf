"""Define the results that `build` and `verify` report."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

from forgedeploy.parity.tolerances import ParityMetrics


class Status(StrEnum):
    """The outcome of a parity check. The values are stored in bundles."""

    VERIFIED = "verified"
    FAILED = "failed"
    NOT_USED = "not used"
    """An optional variant failed or was no faster, so the next candidate replaces it."""
    NOT_VERIFIED = "not verified"
    """This machine cannot run the artifact."""


class Cause(StrEnum):
    """The cause of a failure. The values are stored in bundles."""

    ACCURACY = "accuracy"
    """The output was incorrect."""
    RUNTIME = "runtime"
    """The artifact could not be built or run, which is no evidence about its precision."""


@dataclass(frozen=True)
class ParityResult:
    """A result describes the parity check of one artifact on one backend."""

    artefact: str
    backend: str
    size: int
    status: Status = Status.NOT_VERIFIED
    notes: list[str] = field(default_factory=list)
    cause: Cause | None = None
    precision: str | None = None
    """This is the precision in which the backend actually computed."""
    machine: str | None = None
    difference: ParityMetrics | None = None
    latency_ms: float | None = None
    speed_up: float | None = None

    @property
    def is_verified(self) -> bool:
        return self.status is Status.VERIFIED

    @property
    def is_unused(self) -> bool:
        return self.status is Status.NOT_USED

    @property
    def is_failure(self) -> bool:
        return self.status is Status.FAILED

    @property
    def is_accuracy_failure(self) -> bool:
        return self.is_failure and self.cause is Cause.ACCURACY

    def with_failure(self, notes: list[str], cause: Cause, optional: bool) -> Self:
        """Return a copy with `notes` and `cause`, which is unused if `optional`, or else a failure."""
        return replace(self, status=Status.NOT_USED if optional else Status.FAILED, notes=notes, cause=cause)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"status": self.status.value, "cause": self.cause and self.cause.value}

    def __str__(self) -> str:
        return f"{self.artefact} on {self.backend}: {'; '.join(self.notes)}"


@dataclass(frozen=True)
class ParityReport:
    """A report holds each result in `checks`, further top-level JSON fields in `details`, and `notes` for the user."""

    checks: list[ParityResult]
    details: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def failures(self) -> list[ParityResult]:
        return [check for check in self.checks if check.is_failure]

    @property
    def has_accuracy_failure(self) -> bool:
        """Return whether a check failed in a way that a higher precision could fix."""
        return any(check.is_accuracy_failure for check in self.checks)

    @property
    def passed(self) -> bool:
        """Return whether no check failed and at least one was verified."""
        return not self.failures and any(check.is_verified for check in self.checks)

    def extend(self, details: dict[str, Any], notes: Sequence[str] = ()) -> Self:
        """Return a copy with `details` and `notes` added."""
        return replace(self, details=self.details | details, notes=[*self.notes, *notes])

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "checks": [check.to_json() for check in self.checks],
            **self.details,
            "notes": self.notes,
        }
