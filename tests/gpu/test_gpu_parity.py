"""Tests of how `build` and `verify` handle GPU failures."""

import json

import pytest

import forgedeploy
from tests.helpers import run_cli

pytestmark = [pytest.mark.simulated, pytest.mark.slow]
BOTH_LIBRARIES = "tensorrt", "tensorrt_rtx"


@pytest.fixture
def run_build(tiny_checkpoint, tmp_path, monkeypatch):
    """Return a function that runs `forgedeploy build` and returns its result and the status of each parity check."""
    monkeypatch.setattr("forgedeploy.hardware.has_cpu_bf16", lambda: False)

    def run_command(*options):
        fast_options = "--gate-photos", 4, "--batch", "1,2,2", "--precision", "fp32"
        result = run_cli("build", tiny_checkpoint, "--out", tmp_path / "bundle", "--json", *fast_options, *options)
        checks = json.loads(result.stdout)["checks"] if result.stdout else []
        return result, {(check["artefact"], check["backend"]): check["status"] for check in checks}

    return run_command


@pytest.mark.parametrize("fault", ["no plan", "no engine", "no context", "logs an error and returns True"])
def test_build_retains_cpu_bundle_when_plan_cannot_run(simulate, run_build, tmp_path, fault):
    simulate().faults[fault] = True
    result, statuses = run_build()
    assert result.exit_code == 1 and statuses["model.plan", "tensorrt"] == "failed"
    assert "runs on CPUs" in result.stderr and "higher precision" not in result.stderr
    forgedeploy.load(tmp_path / "bundle", "openvino").close()


def test_build_writes_no_bundle_when_plan_output_is_invalid(simulate, run_build, tmp_path):
    simulate().faults["wrong rows"] = lambda size, **_: size == 2 and (lambda outputs: outputs[::-1])
    result, _ = run_build()
    assert result.exit_code == 1 and "batch of 2" in result.stderr and not (tmp_path / "bundle").exists()


def test_build_passes_when_only_fallback_lacks_cudnn(simulate, run_build):
    simulate().faults["no cuDNN"] = True
    result, statuses = run_build()
    assert result.exit_code == 0 and statuses["model.plan", "tensorrt"] == "verified"
    assert statuses["model.onnx", "onnxruntime-cuda"] == "not verified"


def test_verify_fails_only_on_gpu_that_plan_targets(simulate, run_build, tmp_path):
    machine = simulate()
    run_build()
    machine.faults["no engine"] = True
    assert run_cli("verify", tmp_path / "bundle").exit_code == 1
    simulate("T4")
    result = run_cli("verify", tmp_path / "bundle")
    assert result.exit_code == 0 and "does not support the Simulated T4" in result.stdout
    simulate("T4", libraries=BOTH_LIBRARIES)
    report = forgedeploy.verify(tmp_path / "bundle")
    assert report.passed and ("model.onnx", "tensorrt", "verified") in [
        (check.artefact, check.backend, check.status) for check in report.checks
    ]


@pytest.mark.parametrize("fault", ["no registration", "no plan", "no engine"])
def test_plugin_failure_is_fatal_with_on_and_skipped_with_auto(simulate, run_build, tmp_path, fault):
    machine = simulate(libraries=BOTH_LIBRARIES)
    machine.faults[fault] = (lambda plugins: plugins) if fault == "no plan" else True
    assert run_build("--plugins", "on")[0].exit_code == 1 and not (tmp_path / "bundle").exists()
    _, statuses = run_build("--plugins", "auto")
    assert statuses["model.plugins.plan", "tensorrt"] == "not used"
    assert (tmp_path / "bundle" / "model.plan").exists() and not (tmp_path / "bundle" / "model.plugins.plan").exists()


def test_verify_fails_on_plugin_plan_that_bundle_holds(simulate, run_build, tmp_path):
    """`build` can drop a plugin plan. `verify` cannot, so it must not report one that `load` tries first as unused."""
    machine = simulate(libraries=BOTH_LIBRARIES)
    assert run_build("--plugins", "on")[0].exit_code == 0
    machine.faults["no engine"] = True
    report = forgedeploy.verify(tmp_path / "bundle")
    assert "model.plugins.plan" in [failure.artefact for failure in report.failures]


@pytest.mark.parametrize("plugins_faster", [True, False])
def test_plugins_auto_selects_faster_plan(simulate, run_build, tmp_path, monkeypatch, plugins_faster):
    def measure_fake_latency(workloads, **_):
        return {backend: 2.0 - (("plugins=True" in backend.environment) == plugins_faster) for backend in workloads}

    machine = simulate(libraries=BOTH_LIBRARIES)
    monkeypatch.setattr("forgedeploy.parity.verifier.measure_median_ms", measure_fake_latency)
    assert run_build()[0].exit_code == 0 and machine.counts["plugin enqueue"]
    with forgedeploy.load(tmp_path / "bundle") as localizer:
        assert f"plugins={plugins_faster}" in localizer.backend.environment
    forgedeploy.export_triton_repository(tmp_path / "bundle", tmp_path / "models")
    model_directory = tmp_path / "models" / "dfst-unet-small"
    assert (model_directory / "configs" / "tensorrt.pbtxt").exists() and (model_directory / "1" / "model.plan").exists()


def test_int8_report_states_how_coverage_was_measured(simulate, request, tmp_path):
    checkpoint, dataset = map(request.getfixturevalue, ("checkpoint", "dataset"))
    simulate()
    report = forgedeploy.build(checkpoint, "int8", dataset, tmp_path / "bundle", profiles=[(1, 2, 2)])
    assert any("before it compiles" in note for note in report.notes) and report.details["int8_speed_up_over_fp16"] > 0
