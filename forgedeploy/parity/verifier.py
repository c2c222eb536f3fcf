"""The verify stage, which `build` and `verify` share: check each artifact of a bundle on each available backend.

`verify_backends` returns a list of runs, and each later function maps that list to a new one.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Self

from forgedeploy import hardware
from forgedeploy.benchmarking.timer import measure_median_ms
from forgedeploy.errors import BackendError, InvalidOutputError
from forgedeploy.parity.comparator import ParityComparator
from forgedeploy.parity.report import Cause, ParityReport, ParityResult, Status
from forgedeploy.parity.sample_selection import BuildSamples
from forgedeploy.parity.tolerances import ParityMetrics, Tolerances
from forgedeploy.runtime.backend_selection import (
    get_unavailable_reason,
    list_backend_names,
    list_candidates,
    start_backend,
)
from forgedeploy.runtime.backends import BACKENDS
from forgedeploy.runtime.backends.base import Backend, BackendCandidate, LoadOptions, translate_runtime_errors
from forgedeploy.runtime.backends.onnx_runtime import OnnxRuntimeBackend
from forgedeploy.runtime.bundle import GOLDEN, GRAPH, PLAN, PLUGIN_PLAN, Bundle
from forgedeploy.runtime.golden import GoldenSamples
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.runtime.precisions import PRECISIONS
from forgedeploy.utils import cache

_LEGACY_FLIPPED_VERDICTS = 0.1


@dataclass(frozen=True)
class VerificationRun:
    """A run holds the `result` of one `candidate`, its `backend` if it started, and its score for each sample."""

    result: ParityResult
    candidate: BackendCandidate | None = None
    """None if the artifact was not built, or if this machine cannot run it."""
    backend: Backend | None = None
    scores: Sequence[float] = ()

    def with_result(self, **changes: Any) -> Self:
        """Return a copy whose result has the field values in `changes`."""
        return replace(self, result=replace(self.result, **changes))

    def with_failure(self, notes: list[str], cause: Cause) -> Self:
        """Return a copy whose result has the failure `notes` and `cause`."""
        optional = bool(self.candidate and self.candidate.optional)
        return replace(self, result=self.result.with_failure(notes, cause, optional))

    def with_metrics(self, metrics: ParityMetrics, tolerances: Tolerances) -> Self:
        """Return a copy whose result has `metrics`, and an accuracy failure if they exceed `tolerances`."""
        run, violations = self.with_result(difference=metrics), metrics.list_violations(tolerances)
        return run.with_failure(violations, Cause.ACCURACY) if violations else run


def list_verified_backends(runs: Sequence[VerificationRun]) -> list[Backend]:
    """Return the backends of `runs` that passed, in the order in which `load` tries them."""
    return [run.backend for run in runs if run.backend and run.result.is_verified]


def describe_parity_check(
    bundle: Bundle, samples: BuildSamples, comparator: ParityComparator, tolerances: Tolerances
) -> ParityReport:
    """Return a report with no results yet, which states the `samples` and `tolerances` that `bundle` is checked on."""
    settings = {
        "photos": len(samples.parity),
        "origin": samples.origin,
        "limits": asdict(tolerances),
        "score_tolerance": PRECISIONS[bundle.precision].score_tolerance,
    }
    report = ParityReport([], {"precision": bundle.precision, "gate": settings})
    if samples.usage:
        report = report.extend({"data": asdict(samples.usage)}, [str(samples.usage)])
    if not comparator.has_enough_marked_pixels:
        note = "The model marks almost no pixel in the parity check's images, so flipped_pixels is uninformative."
        report = report.extend({}, [note])
    return report


def read_stored_tolerances(bundle: Bundle) -> Tolerances:
    """Return the tolerances that `bundle` was built with.

    A report with no `score_tolerance` was written when `flipped_verdicts` also counted rounding errors, and so had a
    default above 0. That default is replaced by the current one. Any other value was the user's choice, and is kept.
    """
    settings = bundle.report["gate"]
    limits = dict(settings["limits"])
    if "score_tolerance" not in settings and limits["flipped_verdicts"] == _LEGACY_FLIPPED_VERDICTS:
        del limits["flipped_verdicts"]
    return Tolerances(**limits)


@contextmanager
def verify_backends(
    bundle: Bundle,
    comparator: ParityComparator | None,
    tolerances: Tolerances,
    device_index: int = 0,
    *,
    optional_plugins: bool = False,
    rebuild: bool = True,
    fail_fast: bool = False,
) -> Iterator[list[VerificationRun]]:
    """Yield a run for each backend candidate of `bundle`. The verified backends stay open until the block exits.

    Args:
        comparator: The reference outputs, which a backend must match within `tolerances`. If it is None, only the
            golden samples are run.
        device_index: The index of the GPU.
        optional_plugins: Whether a plugin plan that fails is unused, and no failure. The caller must then remove it
            from the bundle, because `load` tries that plan first.
        rebuild: Whether TensorRT builds an engine from the ONNX graph if the stored plan is not verified.
        fail_fast: Whether the first accuracy failure ends verification.
    """
    runs: list[VerificationRun] = []
    with ExitStack() as open_backends:
        for candidate in _iter_candidates(LoadOptions(bundle, device_index, for_verification=True)):
            if not _is_needed(candidate, runs, rebuild):
                continue
            if optional_plugins and candidate.artefact == PLUGIN_PLAN:
                candidate = candidate._replace(optional=True)
            runs.append(run := _verify_candidate(candidate, bundle, comparator, tolerances, open_backends))
            if run.backend and not run.result.is_verified:
                run.backend.close()
            if fail_fast and run.result.is_accuracy_failure:
                break
        else:
            runs = _list_unchecked_plans(bundle, runs, device_index) + runs
        yield runs


def _iter_candidates(load_options: LoadOptions) -> Iterator[BackendCandidate]:
    """Yield the candidates of each available backend, then the GPU's ONNX graph in ONNX Runtime on the CPU."""
    for name in list_backend_names(load_options):
        if not get_unavailable_reason(name, load_options.device_index):
            yield from list_candidates(name, load_options)
    if not get_unavailable_reason("onnxruntime"):
        bundle = load_options.bundle
        yield BackendCandidate(
            GRAPH, "onnxruntime", partial(OnnxRuntimeBackend, bundle.readers[GRAPH], bundle.precision)
        )


def _is_needed(candidate: BackendCandidate, previous_runs: Sequence[VerificationRun], rebuild: bool) -> bool:
    """Return False if `candidate` is a fallback for the GPU's ONNX graph that `previous_runs` make redundant."""
    if (candidate.artefact, candidate.backend) == (GRAPH, "tensorrt"):
        return rebuild and not any(run.result.artefact == PLAN and run.result.is_verified for run in previous_runs)
    if (candidate.artefact, candidate.backend) == (GRAPH, "onnxruntime"):
        return all(backend.device == "cpu" for backend in list_verified_backends(previous_runs))
    return True


def _verify_candidate(
    candidate: BackendCandidate,
    bundle: Bundle,
    comparator: ParityComparator | None,
    tolerances: Tolerances,
    open_backends: ExitStack,
) -> VerificationRun:
    """Start `candidate`, register its backend with `open_backends`, compare its outputs, and return the run."""
    artifact_size = len(bundle.read(candidate.artefact))
    run = VerificationRun(ParityResult(candidate.artefact, candidate.backend, artifact_size), candidate)
    try:
        with translate_runtime_errors(candidate.backend):
            backend = start_backend(candidate, bundle)
            open_backends.callback(backend.close)
            machine = hardware.get_cpu_name() if backend.device == "cpu" else backend.environment
            run = replace(run, backend=backend).with_result(precision=backend.precision, machine=machine)
            localizer = Localizer(backend, bundle.card)
            localizer.warm_up()
            run = run.with_result(status=Status.VERIFIED)
            if not comparator:
                return run
            metrics, scores = comparator.compare(localizer)
            return replace(run, scores=scores).with_metrics(metrics, tolerances)
    except InvalidOutputError as error:
        return run.with_failure([str(error)], Cause.ACCURACY)
    except BackendError as error:
        run = run.with_failure([str(error)], Cause.RUNTIME)
        # A GPU fallback that lacks a library must not fail the report.
        is_gpu_fallback = BACKENDS[candidate.backend].on_gpu and candidate.backend != "tensorrt"
        return run.with_result(status=Status.NOT_VERIFIED) if is_gpu_fallback else run


def _list_unchecked_plans(bundle: Bundle, runs: Sequence[VerificationRun], device_index: int) -> list[VerificationRun]:
    """Return a run for each plan of `bundle` that is not in `runs`, with the reason why it cannot run here."""
    checked_artifacts = {run.result.artefact for run in runs}
    return [
        VerificationRun(
            ParityResult(
                name,
                "tensorrt",
                len(bundle.read(name)),
                notes=[get_unavailable_reason("tensorrt", device_index) or "it was built for another GPU or library"],
            )
        )
        for name in (PLAN, PLUGIN_PLAN)
        if name in bundle.readers and name not in checked_artifacts
    ]


def verify_verdicts(
    runs: Sequence[VerificationRun], bundle: Bundle, comparator: ParityComparator, tolerances: Tolerances
) -> list[VerificationRun]:
    """Return `runs` with the flipped verdicts of each verified one counted, and checked against `tolerances`.

    This is separate from `verify_backends` because it needs the decision threshold of `bundle`, and `build` calibrates
    that on a verified backend.
    """
    score_tolerance = PRECISIONS[bundle.precision].score_tolerance

    def verify_run(run: VerificationRun) -> VerificationRun:
        if not (run.result.is_verified and run.result.difference):
            return run
        flipped_count = comparator.count_flipped_verdicts(run.scores, bundle.card.verdict, score_tolerance)
        return run.with_metrics(replace(run.result.difference, flipped_verdicts=flipped_count), tolerances)

    return list(map(verify_run, runs))


def measure_latency(
    runs: Sequence[VerificationRun], bundle: Bundle, reference: Backend | None
) -> tuple[list[VerificationRun], float | None]:
    """Time the verified backends of `runs` and `reference`, interleaved, on one golden sample of `bundle`.

    Return `runs` with their latencies, and the latency of `reference` in milliseconds, or None if there is none.
    """
    input_batch = GoldenSamples.from_bytes(bundle.read(GOLDEN)).inputs[:1]
    backends = list_verified_backends(runs) + ([reference] if reference else [])
    latencies = measure_median_ms({backend: partial(backend.infer, input_batch) for backend in backends}, rounds=3)
    reference_ms = latencies[reference] if reference else None

    def add_latency(run: VerificationRun) -> VerificationRun:
        if not (run.backend and run.result.is_verified):
            return run
        latency_ms = latencies[run.backend]
        return run.with_result(latency_ms=latency_ms, speed_up=reference_ms and reference_ms / latency_ms)

    return list(map(add_latency, runs)), reference_ms


def cache_parity_results(runs: Sequence[VerificationRun]) -> None:
    """Store the result of each of `runs` whose candidate `load` may use only after a full parity check."""
    for run in runs:
        if run.candidate and run.candidate.parity_cache_key:
            cache.write_entry(*run.candidate.parity_cache_key, content=b"yes" if run.result.is_verified else b"no")
