"""Run the GPU tests and benchmarks on every installed backend, and write one results file.

python -m benchmarks.gpu_check

It runs from a bare checkout with torch, Triton, NumPy, msgspec and pytest, and downloads nothing. The starter also
needs safetensors, and is skipped without it. The exit status is 1 unless the tests pass, and every available backend
produces correct outputs in time.
"""

import argparse
import importlib.util
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.gpu_results import COMPILE_MODES, RESULT_PREFIX, compute_speedup, list_failures
from forgedeploy import hardware
from forgedeploy.metadata import STARTER_NAME
from forgedeploy.utils.concurrency import get_cpu_count

PYTEST_COMMAND = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/kernels/test_kernels.py"]
LATENCY_COMMAND = [sys.executable, "-m", "benchmarks.gpu_latency"]
# These fractions of the total time are deadlines, counted from the start. The timing steps get the rest.
_TESTS_DEADLINE_FRACTION, _COMPILE_DEADLINE_FRACTION = 0.35, 0.5
_POLL_SECONDS = 0.05

StepResult = dict[str, Any]


def kill_process_group(process: subprocess.Popen[bytes]) -> None:
    """Kill `process` and its descendants, such as the compilers that it started."""
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
    else:
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_command(
    command: Sequence[str], deadline: float, cancelled: threading.Event | None = None, **environment: str
) -> StepResult:
    """Run `command` with `environment` added, until it exits, `time.monotonic()` is `deadline` or `cancelled` is set.

    Return its `outcome` ("passed", "failed" or "timed out"), `seconds`, `output` and last reported `candidates`.
    """
    start_time, cancelled = time.monotonic(), cancelled or threading.Event()
    if start_time >= deadline or cancelled.is_set():
        return {"outcome": "timed out", "seconds": 0.0, "output": ""}
    with tempfile.TemporaryFile("w+", errors="replace") as output_file:
        process = subprocess.Popen(
            command,
            stdout=output_file,
            stderr=output_file,
            cwd=Path(__file__).parent.parent,
            env=os.environ | environment,
            start_new_session=True,
        )
        try:
            while process.poll() is None and time.monotonic() < deadline and not cancelled.wait(_POLL_SECONDS):
                pass
        finally:
            if (exit_code := process.poll()) is None:
                kill_process_group(process)
        output_file.seek(0)
        lines = output_file.readlines()
    reports = [line for line in lines if line.startswith(RESULT_PREFIX) and line.endswith("\n")]
    return {
        "outcome": "timed out" if exit_code is None else "failed" if exit_code else "passed",
        "exit_code": exit_code,
        "seconds": round(time.monotonic() - start_time, 1),
        "output": "".join(line for line in lines if not line.startswith(RESULT_PREFIX))[-3000:],
    } | ({"candidates": json.loads(reports[-1].removeprefix(RESULT_PREFIX))} if reports else {})


@contextmanager
def fill_compile_caches(
    cases: Mapping[str, Sequence[str]], process_count: int, deadline: float
) -> Iterator[dict[str, StepResult]]:
    """Run `torch.compile` for each of `cases` (commands by name) and each mode, in `process_count` processes.

    They run concurrently with the `with` block, whose exit waits for them until `deadline`. The yielded dict then
    holds their results. A failure costs only time, because the timing step compiles whatever is not cached.
    """
    commands = {
        f"{name}, {mode}": [*command, "--compile-only", mode]
        for mode, (name, command) in itertools.product(COMPILE_MODES, cases.items())
        if process_count
    }
    worker_count = max(1, min(process_count, len(commands)))
    # By default each process would start a compiler worker for each core. This count is not part of the cache key.
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": str(-(-get_cpu_count() // worker_count))}
    results: dict[str, StepResult] = {}
    cancelled = threading.Event()
    with ThreadPoolExecutor(worker_count) as pool:
        try:
            futures = {
                name: pool.submit(run_command, command, deadline, cancelled, **environment)
                for name, command in commands.items()
            }
            yield results
            results |= {name: future.result() for name, future in futures.items()}
        finally:
            cancelled.set()


def list_step_failures(steps: Mapping[str, StepResult], case_names: Sequence[str]) -> list[str]:
    """Return a message for each failure in `steps`, of which those in `case_names` are timing steps."""
    failures = [] if case_names else ["No model was timed."]
    for name, step in steps.items():
        outcome = step["outcome"]
        messages = list_failures(step.get("candidates", {})) if name in case_names else []
        if outcome == "failed" or (outcome == "timed out" and (messages or name == "tests")):
            detail = "; raise --minutes" if outcome == "timed out" else f" with exit code {step['exit_code']}"
            messages.insert(0, outcome + detail)
        failures += [f"{name}: {message}" for message in messages]
    return failures


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--minutes", type=float, default=9, help="The time limit for the whole run.")
    parser.add_argument("--models", nargs="+", default=[STARTER_NAME, "dfst-unet", "fltnet"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument(
        "--compile-processes",
        type=int,
        default=get_cpu_count() * 3 // 4,
        help="The number of processes that fill torch.compile's caches. Lower it if memory is short; 0 disables them.",
    )
    arguments = parser.parse_args(argv)
    if not hardware.list_gpus():
        sys.exit("No NVIDIA GPU or driver was found. Check `nvidia-smi`. `make test` runs on a simulated GPU.")
    start_time, total_seconds = time.monotonic(), 60 * arguments.minutes
    steps: dict[str, StepResult] = {}
    report = hardware.describe_machine() | {"steps": steps}

    def write_report() -> None:
        arguments.out.write_text(json.dumps(report, indent=2) + "\n")

    def record_step(name: str, result: StepResult) -> None:
        steps[name] = result
        if "candidates" in result:
            result["speed_up_over_compile"] = compute_speedup(result["candidates"])
        print(name, json.dumps({key: value for key, value in result.items() if key != "output"}, indent=1), flush=True)
        write_report()

    cases = {}
    for model, batch_size in itertools.product(arguments.models, arguments.batches):
        name = f"{model}, batch {batch_size}"
        if model == STARTER_NAME and not importlib.util.find_spec("safetensors"):
            record_step(name, {"outcome": "unavailable", "reason": "pip install safetensors"})
        else:
            cases[name] = [*LATENCY_COMMAND, model, str(batch_size)]
    compile_deadline = start_time + _COMPILE_DEADLINE_FRACTION * total_seconds
    with fill_compile_caches(cases, arguments.compile_processes, compile_deadline) as compile_results:
        command = [*PYTEST_COMMAND, "tests/gpu", "-m", "not simulated"]
        record_step("tests", run_command(command, start_time + _TESTS_DEADLINE_FRACTION * total_seconds))
        if sanitizer := shutil.which("compute-sanitizer"):
            command = [sanitizer, "--error-exitcode", "1", *PYTEST_COMMAND, "-k", "not whole"]
            # Inside PyTorch's memory pool, an out-of-bounds access would go undetected.
            record_step("compute-sanitizer", run_command(command, compile_deadline, PYTORCH_NO_CUDA_MEMORY_CACHING="1"))
    report["compilation"] = compile_results
    for index, (name, command) in enumerate(cases.items()):
        timeout = (start_time + total_seconds - time.monotonic()) / (len(cases) - index)
        record_step(name, run_command(command, time.monotonic() + timeout))
    report["failures"] = failures = list_step_failures(steps, list(cases))
    write_report()
    print(f"Wrote {arguments.out}. A step that timed out gets further on a second run, from the compilers' caches.")
    sys.exit("\n".join(f"FAILED {failure}" for failure in failures) or 0)


if __name__ == "__main__":
    main()
