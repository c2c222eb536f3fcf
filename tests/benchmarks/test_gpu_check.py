"""Tests of `make gpu-check` that need no GPU."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from benchmarks import gpu_check, gpu_latency
from benchmarks.gpu_latency import Candidate
from benchmarks.gpu_results import compute_speedup
from forgedeploy import hardware
from forgedeploy.models.checkpoint import Checkpoint
from tests.helpers import ROOT, run_python
from tests.networks import create_perturbed_network

pytestmark = pytest.mark.slow

PASSED = {"baseline": False, "status": "passed", "ms": 2}
UNAVAILABLE = {"baseline": False, "status": "unavailable", "reason": "not installed"}


def make_command(code):
    return [sys.executable, "-ISuc", code]


def make_result(status, baseline=False):
    return {"baseline": baseline, "status": status}


def create_checkpoint(model):
    checkpoint = Checkpoint.create_untrained(model)
    checkpoint.network = create_perturbed_network(model)
    return checkpoint


@pytest.fixture
def run_gpu_check(monkeypatch, tmp_path):
    """Return a function that runs `gpu_check` with stub steps, and returns its exit status and report."""
    monkeypatch.setattr(hardware, "list_gpus", lambda: (hardware.Gpu("Stub", 90, 13000),))
    monkeypatch.setattr(gpu_check.shutil, "which", lambda _: None)

    def run(candidates, *arguments, epilogue="", tests=""):
        code = f"print({'RESULT ' + json.dumps(candidates)!r})\n{epilogue}"
        monkeypatch.setattr(gpu_check, "PYTEST_COMMAND", make_command(tests))
        monkeypatch.setattr(gpu_check, "LATENCY_COMMAND", make_command(code))
        defaults = "--out", tmp_path / "check.json", "--models", "fltnet", "--batches", 1, "--compile-processes", 0
        with pytest.raises(SystemExit) as exit_info:
            gpu_check.main([str(argument) for argument in (*defaults, *arguments)])
        return exit_info.value.code, json.loads((tmp_path / "check.json").read_text())

    return run


@pytest.mark.parametrize(
    ("candidates", "expected_failure"),
    [
        ({"fused": PASSED, "tensorrt": UNAVAILABLE}, None),
        ({"fused": PASSED, "tensorrt": make_result("crashed")}, "tensorrt: crashed"),
        ({"fused": PASSED, "tensorrt": make_result("incorrect")}, "tensorrt: incorrect"),
        ({"fused": PASSED, "tensorrt": make_result("not finished")}, "tensorrt: not finished"),
        ({"fused": UNAVAILABLE, "eager": PASSED | {"baseline": True}}, "no backend ran\n  fused: not installed"),
        ({"fused": PASSED, "eager": make_result("crashed", baseline=True)}, "eager: crashed"),
        ({"fused": PASSED, "eager": make_result("incorrect", baseline=True)}, None),
        ({"fused": PASSED, "compile": make_result("not finished", baseline=True)}, None),
    ],
)
def test_exit_status_reflects_candidate_results(run_gpu_check, candidates, expected_failure):
    exit_status, report = run_gpu_check(candidates)
    assert exit_status == (f"FAILED fltnet, batch 1: {expected_failure}" if expected_failure else 0)
    assert report["steps"]["fltnet, batch 1"]["candidates"] == candidates


def test_failed_process_fails_check(run_gpu_check):
    exit_status, _ = run_gpu_check({"fused": PASSED}, epilogue="raise SystemExit(3)", tests="raise SystemExit(1)")
    assert exit_status.splitlines() == [
        "FAILED tests: failed with exit code 1",
        "FAILED fltnet, batch 1: failed with exit code 3",
    ]


@pytest.mark.parametrize(
    ("step", "is_failure"),
    [
        ({}, True),
        ({"candidates": {"fused": make_result("not finished")}}, True),
        ({"candidates": {"fused": PASSED, "compile": make_result("not finished", baseline=True)}}, False),
    ],
)
def test_timeout_fails_check_unless_all_backends_finished(step, is_failure):
    failures = gpu_check.list_step_failures({"case": step | {"outcome": "timed out"}}, ["case"])
    assert failures[:1] == ["case: timed out; raise --minutes"] * is_failure


def test_starter_without_safetensors_is_skipped_and_another_model_is_required(run_gpu_check, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    exit_status, report = run_gpu_check({"fused": PASSED}, "--models", "starter", "fltnet")
    assert (exit_status, report["steps"]["starter, batch 1"]["outcome"]) == (0, "unavailable")
    assert run_gpu_check({"fused": PASSED}, "--models", "starter")[0] == "FAILED No model was timed."


def test_compilation_is_concurrent_and_precedes_timing(run_gpu_check, tmp_path):
    (marker_directory := tmp_path / "markers").mkdir()
    barrier = f"""
import os, sys, time
os.chdir({str(marker_directory)!r})
if "--compile-only" in sys.argv:
    os.mkdir(" ".join(sys.argv[1:]))
    while len(os.listdir()) < 4:
        time.sleep(0.01)
assert len(os.listdir()) == 4
"""
    exit_status, report = run_gpu_check(
        {"fused": PASSED}, "--batches", 1, 2, "--compile-processes", 4, "--minutes", 1, epilogue=barrier
    )
    assert exit_status == 0
    assert [result["outcome"] for result in report["compilation"].values()] == ["passed"] * 4
    assert (marker_directory / "fltnet 2 --compile-only max-autotune").exists()


def test_compilation_stops_at_deadline():
    cases = {"case": make_command("import time; time.sleep(60)")}
    with gpu_check.fill_compile_caches(cases, 1, time.monotonic() + 0.2) as results:
        pass
    assert [result["outcome"] for result in results.values()] == ["timed out"] * 2


def test_compile_only_compiles_and_runs_requested_mode(monkeypatch):
    from tests.gpu.simulated import simulate_machine

    calls = []

    def compile_function(function, mode, **_):
        return lambda images: (calls.append((mode, images.shape)), function(images))[1]

    with simulate_machine(), monkeypatch.context() as patch:
        patch.setattr(torch, "compile", compile_function)
        gpu_latency.main(["fltnet-small", "2", "--compile-only", "max-autotune"])
    assert [(mode, shape[0]) for mode, shape in calls] == [("max-autotune", 2)]


def test_bare_checkout_imports_tests_and_lists_candidates():
    run_python("""
import sys
sys.modules.update(dict.fromkeys("onnx cv2 PIL click rich safetensors platformdirs filelock cuda".split()))
import benchmarks.gpu_check, forgedeploy.runtime.backends.pytorch_fused, tests.conftest
import tests.kernels.test_kernels, tests.gpu.conftest, tests.gpu.test_backends
from benchmarks import gpu_latency
checkpoint = gpu_latency.load_checkpoint("fltnet-small")
candidates = gpu_latency.list_candidates(checkpoint, gpu_latency.create_golden_samples(checkpoint), 1)
assert {candidate.name: candidate for candidate in candidates}["tensorrt"].unavailable_reason.startswith("exporting")
del sys.modules["safetensors"]
assert gpu_latency.load_checkpoint("starter").card.model == "dfst-unet"
""")


def test_time_candidates_classifies_each_candidate():
    checkpoint = create_checkpoint("dfst-unet-small")
    golden = gpu_latency.create_golden_samples(checkpoint)

    def infer_correctly(inputs):
        return golden.expected[(inputs[:, None] == golden.inputs).all((2, 3, 4)).argmax(1)]

    def infer_with_stale_last_row(inputs):
        return infer_correctly(inputs[[0, 1, 2, 2]])

    candidates = [
        Candidate("absent", pytest.fail, unavailable_reason="not installed"),
        Candidate("raises", lambda: 1 / 0),
        Candidate("NaN", lambda: lambda inputs: np.full(inputs.shape[:3], np.nan)),
        Candidate("constant", lambda: lambda inputs: np.full(inputs.shape[:3], golden.expected.mean())),
        Candidate("stale row", lambda: infer_with_stale_last_row),
        Candidate("correct", lambda: infer_correctly),
    ]
    *_, results = gpu_latency.time_candidates(candidates, golden, 4)
    assert [result["status"] for result in results.values()] == ["unavailable", "crashed", *["incorrect"] * 3, "passed"]
    assert [name for name, result in results.items() if "ms" in result] == ["correct"]
    fp16_outputs = gpu_latency.create_torch_baseline(checkpoint, 1, "cpu", None)(golden.inputs[:1])
    np.testing.assert_allclose(fp16_outputs, golden.expected[:1], atol=0.02)


def test_speedup_is_relative_to_fastest_compiled_baseline():
    baseline_ms = {"torch.compile, default": 6, "torch.compile, max-autotune": 9, "PyTorch eager": 1}
    baselines = {name: PASSED | {"baseline": True, "ms": ms} for name, ms in baseline_ms.items()}
    assert compute_speedup(baselines | {"fused": PASSED, "tensorrt": make_result("incorrect")}) == 3
    assert compute_speedup(baselines) is None


def test_timed_out_step_retains_last_complete_results():
    command = make_command("import time; print('RESULT {}'); print('RESULT {', end=''); time.sleep(60)")
    result = gpu_check.run_command(command, time.monotonic() + 2)
    assert (result["outcome"], result["candidates"]) == ("timed out", {})


def test_kill_process_group_uses_taskkill_on_windows(monkeypatch):
    commands = []
    with subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]) as process:
        monkeypatch.setattr(gpu_check.sys, "platform", "win32")
        monkeypatch.delattr(os, "killpg")
        monkeypatch.setattr(subprocess, "run", lambda command, **_: (commands.append(command), process.kill()))
        gpu_check.kill_process_group(process)
    assert commands == [["taskkill", "/F", "/T", "/PID", str(process.pid)]]


def test_plugin_engine_benchmark_does_not_fall_back():
    from tests.gpu.simulated import simulate_machine

    with simulate_machine(libraries=["tensorrt"]) as machine:
        machine.faults["no engine"] = lambda: machine.counts["build"] == 1  # A rebuild without plugins would load.
        with pytest.raises(Exception, match="could not load the plan"):
            gpu_latency.create_engine(create_checkpoint("fltnet-small"), 1, "tensorrt", plugins=True)


def test_make_gpu_check_passes_on_simulated_gpu(tmp_path):
    environment = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/gpu/simulated/site")]),
        "SIMULATED_GPU": "RTX 4090",
        "SIMULATED_LIBRARIES": "tensorrt tensorrt_rtx",
        "PYTEST_ADDOPTS": "-k 'no_plan or with_plugins'",
        "PATH": "/usr/bin:/bin",  # No compute-sanitizer, which needs a real GPU.
        "TRITON_INTERPRET": "1",
    }
    options = f"ARGS=--out {tmp_path / 'check.json'} --models fltnet-small --batches 2 --compile-processes 0"
    command = ["make", "gpu-check", f"BIN={os.path.dirname(sys.executable)}", options]
    process = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    report = json.loads((tmp_path / "check.json").read_text())
    assert process.returncode == 0 and "7 passed" in report["steps"]["tests"]["output"], report
    assert report["gpus"][0]["name"] == "Simulated RTX 4090"
    candidates = report["steps"]["fltnet-small, batch 2"]["candidates"]
    assert [candidate["status"] for candidate in candidates.values()] == ["passed"] * 7, candidates
