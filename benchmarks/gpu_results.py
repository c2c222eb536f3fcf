"""Interpret the results of `benchmarks.gpu_latency`. This module does not import torch."""

from typing import Any

COMPILE_MODES = "reduce-overhead", "max-autotune"
RESULT_PREFIX = "RESULT "

CandidateResults = dict[str, dict[str, Any]]
"""Each candidate's result, by name. `baseline` is whether it is a baseline rather than a forgedeploy backend.

`status` is "passed" (with `ms`), "not finished", or one of "unavailable", "crashed" and "incorrect" (with `reason`).
"""


def list_failures(results: CandidateResults) -> list[str]:
    """Return a message for each failure in `results`.

    Every available backend must pass, and there must be one. A baseline fails only by crashing: if it is inaccurate
    or slow to compile, that shows no fault in forgedeploy, and it is left out of the comparison.
    """
    failures = [
        f"{name}: {result['status']}" + (f" ({result['reason']})" if "reason" in result else "")
        for name, result in results.items()
        if result["status"] in (("crashed",) if result["baseline"] else ("crashed", "incorrect", "not finished"))
    ]
    backends = {name: result for name, result in results.items() if not result["baseline"]}
    if all(result["status"] == "unavailable" for result in backends.values()):
        reasons = "".join(f"\n  {name}: {result['reason']}" for name, result in backends.items())
        failures.append(f"no backend ran{reasons}")
    return failures


def compute_speedup(results: CandidateResults) -> float | None:
    """Return the speedup of the fastest backend over the fastest `torch.compile` mode, or None without both."""
    passed = {name: result for name, result in results.items() if result["status"] == "passed"}
    backend_ms = [result["ms"] for result in passed.values() if not result["baseline"]]
    compiled_ms = [result["ms"] for name, result in passed.items() if name.startswith("torch.compile")]
    return min(compiled_ms) / min(backend_ms) if backend_ms and compiled_ms else None
