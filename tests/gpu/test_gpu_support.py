"""Tests that each GPU gets a library that supports it, and that no plan is built twice."""

import json
import shlex
import sys
import tomllib

import pytest
import torch
from packaging.requirements import Requirement

import forgedeploy
from forgedeploy.errors import BackendError
from forgedeploy.export.tensorrt_engines import add_plan
from forgedeploy.runtime import gpu_support, trt_library
from forgedeploy.runtime.backend_selection import open_backend
from forgedeploy.runtime.backends.base import LoadOptions
from forgedeploy.training.distributed import init_distributed
from tests.helpers import ROOT, run_cli

pytestmark = pytest.mark.simulated
BOTH_LIBRARIES = "tensorrt", "tensorrt_rtx"


def get_selected_runtime(bundle, requested_backend=None, **load_options):
    """Open `bundle` and return the name of the selected TensorRT library, or of the backend if it is another one."""
    (backend := open_backend(LoadOptions(bundle, **load_options), requested_backend)).close()
    return backend.environment.split()[0] if backend.name == "tensorrt" else backend.name


@pytest.mark.parametrize("gpu_name", ["A100", "A10", "L4", "RTX 4090", "RTX 5090"])
def test_rtx_plan_runs_on_every_supported_gpu(simulate, tiny_exporter, gpu_name, warnings):
    simulate("T4")
    add_plan(bundle := tiny_exporter.create_bundle("fp16"))
    machine = simulate(gpu_name)
    assert get_selected_runtime(bundle) == "tensorrt_rtx" and not machine.counts["build"] and not warnings()


@pytest.mark.parametrize(
    ("gpu_name", "remedy"),
    [
        ("T4", "[tensorrt]"),
        ("H100", "[tensorrt]"),
        ("B200", "[tensorrt]"),
        ("Orin", "JetPack"),
        ("GTX 1080", "Turing"),
    ],
)
def test_gpu_unsupported_by_rtx_falls_back_without_loading_plan(simulate, tiny_exporter, gpu_name, remedy, warnings):
    machine = simulate(gpu_name)
    add_plan(bundle := tiny_exporter.create_bundle("fp16"))
    assert get_selected_runtime(bundle) == "onnxruntime-cuda" and (machine.counts["build"], machine.counts["load"]) == (
        1,
        0,
    )
    (warning,) = warnings()
    assert remedy in warning and gpu_name in warning
    with pytest.raises(BackendError, match="tensorrt cannot run"):
        get_selected_runtime(bundle, "tensorrt")


@pytest.mark.parametrize("gpu_name", ["T4", "Orin", "H100", "B200", "RTX 4090"])
def test_classic_tensorrt_builds_once_per_gpu(simulate, tiny_exporter, gpu_name):
    simulate()
    add_plan(bundle := tiny_exporter.create_bundle("fp16"))
    machine = simulate(gpu_name, libraries=BOTH_LIBRARIES)
    assert [get_selected_runtime(bundle) for _ in range(3)] == ["tensorrt"] * 3 and machine.counts["build"] == 1


@pytest.mark.parametrize("fault", ["no plan", "no engine", "writes nothing"])
def test_failed_rebuild_is_not_repeated(simulate, tiny_exporter, fault, warnings):
    machine, bundle = simulate(), tiny_exporter.create_bundle("fp16")
    machine.faults[fault] = True
    assert [get_selected_runtime(bundle) for _ in range(3)] == ["onnxruntime-cuda"] * 3 and machine.counts["build"] == 1
    assert "`forgedeploy verify` tries again" in warnings()[-1]
    machine.faults.clear()
    assert (
        get_selected_runtime(bundle, for_verification=True) == get_selected_runtime(bundle) == "tensorrt_rtx"
        and machine.counts["build"] == 2
    )


def test_out_of_memory_is_not_cached_as_plan_failure(simulate, tiny_exporter):
    machine, bundle = simulate(), tiny_exporter.create_bundle("fp16")
    machine.capacity_bytes, original_capacity = 1000, machine.capacity_bytes
    assert get_selected_runtime(bundle) == "onnxruntime-cuda"
    machine.capacity_bytes = original_capacity
    assert get_selected_runtime(bundle) == "tensorrt_rtx" and machine.counts["build"] == 1


def test_failing_compatible_plan_is_not_rebuilt(simulate, tiny_exporter):
    machine = simulate()
    add_plan(bundle := tiny_exporter.create_bundle("fp16"))
    machine.faults["no engine"] = True
    assert get_selected_runtime(bundle) == "onnxruntime-cuda" and machine.counts["build"] == 1


@pytest.mark.parametrize(("gpu_name", "expected_build_count"), [("H100", 0), ("T4", 1)])
def test_plan_without_gpu_metadata_is_tried(simulate, tiny_exporter, gpu_name, expected_build_count):
    simulate("H100", libraries=BOTH_LIBRARIES)
    add_plan(bundle := tiny_exporter.create_bundle("fp16"))
    del bundle.report["engines"]["model.plan"]["card"]
    machine = simulate(gpu_name, libraries=BOTH_LIBRARIES)
    assert get_selected_runtime(bundle) == "tensorrt" and machine.counts["build"] == expected_build_count


def test_rebuild_omits_previously_registered_plugins(simulate, tiny_exporter):
    machine = simulate(libraries=BOTH_LIBRARIES)
    add_plan(tiny_exporter.create_bundle("fp16"), plugins=True)
    assert (
        get_selected_runtime(tiny_exporter.create_bundle("fp16")) == "tensorrt" and not machine.counts["plugin enqueue"]
    )


def test_plugin_plan_is_skipped_when_torch_has_no_cuda(simulate, tiny_exporter):
    machine, bundle = simulate(libraries=BOTH_LIBRARIES), tiny_exporter.create_bundle("fp16")
    add_plan(bundle, plugins=True), add_plan(bundle)
    machine.faults["torch has no CUDA"] = True
    assert get_selected_runtime(bundle) == "tensorrt" and not machine.counts["plugin enqueue"]


def test_compiled_kernels_are_cached(simulate, tiny_exporter):
    machine, bundle = simulate(), tiny_exporter.create_bundle("fp16")
    assert get_selected_runtime(bundle) == get_selected_runtime(bundle) and machine.counts["compile"] == 1
    machine.faults["kernels rejected"] = True
    assert get_selected_runtime(bundle) == "tensorrt_rtx" and machine.counts["compile"] == 2


def test_timing_cache_is_keyed_by_gpu(simulate, tiny_exporter):
    machine = simulate("T4", "H100", libraries=BOTH_LIBRARIES)
    for device_index in (0, 1, 1):
        add_plan(tiny_exporter.create_bundle("fp16"), False, device_index)
    assert machine.counts["timings reused"] == 1
    machine = simulate("H100", libraries=BOTH_LIBRARIES)
    add_plan(tiny_exporter.create_bundle("fp16"))
    assert machine.counts["timings reused"] == 1


@pytest.mark.parametrize(
    ("driver_version", "remedy"), [(12080, "install 580, or pip install tensorrt-cu12"), (11080, "install 580.")]
)
def test_outdated_driver_is_reported_at_load(simulate, tiny_exporter, driver_version, remedy, warnings):
    machine = simulate(driver_version=driver_version)
    assert (
        get_selected_runtime(tiny_exporter.create_bundle("fp16")) != "tensorrt_rtx"
        and remedy in warnings()[0]
        and not machine.counts["build"]
    )


def test_cuda_12_packages_run_on_cuda_12_driver(simulate, tiny_exporter, monkeypatch):
    simulate("H100", libraries=["tensorrt"], driver_version=12040)
    monkeypatch.setattr(
        "forgedeploy.hardware.get_package_version", {"cuda-bindings": "12.9.4", "tensorrt_cu12": "10.16"}.get
    )
    assert get_selected_runtime(tiny_exporter.create_bundle("fp16")) == "tensorrt"


@pytest.mark.parametrize("state", ["broken", "old"])
def test_unusable_tensorrt_is_not_selected(simulate, tiny_exporter, monkeypatch, tmp_path, state):
    simulate(libraries=BOTH_LIBRARIES)
    if state == "old":
        sys.modules["tensorrt"].__version__ = "8.6.1"
    else:
        (tmp_path / "tensorrt.py").write_text("raise OSError('libnvinfer.so.10: cannot open shared object file')")
        monkeypatch.syspath_prepend(tmp_path)
        del sys.modules["tensorrt"]
    assert get_selected_runtime(tiny_exporter.create_bundle("fp16")) == "tensorrt_rtx"
    monkeypatch.setenv("FORGEDEPLOY_TENSORRT", "classic")
    assert {"old": "older than 10.3", "broken": "libnvinfer"}[state] in trt_library.select_runtime_library(0)


def test_error_logged_by_tensorrt_worker_thread_is_raised(simulate):
    from concurrent.futures import ThreadPoolExecutor

    simulate()
    library = trt_library.select_runtime_library(0)
    with pytest.raises(BackendError, match="JIT failed"), library.capture_log("run"), ThreadPoolExecutor(1) as executor:
        executor.submit(library.logger.log, library.trt.ILogger.ERROR, "JIT failed")


def test_checkpoint_loads_on_tensorrt_by_default(simulate, tiny_checkpoint):
    machine = simulate()
    for _ in range(2):
        with forgedeploy.load(tiny_checkpoint) as localizer:
            assert (localizer.backend.name, localizer.backend.precision) == ("tensorrt", "fp32")
    assert machine.counts["build"] == 1


def test_onnx_runtime_prints_nothing_and_limits_batch_sizes(simulate, tiny_exporter, capsys):
    machine = simulate()
    backend = open_backend(LoadOptions(tiny_exporter.create_bundle("fp32")), "onnxruntime-cuda")
    for batch_size in range(1, 20):
        backend.infer(tiny_exporter.golden.inputs[[0] * batch_size])
    ((cuda_options, batch_sizes),) = machine.sessions
    assert (cuda_options["cudnn_conv_algo_search"], cuda_options["use_tf32"], batch_sizes) == (
        "HEURISTIC",
        0,
        {1, 2, 4, 8, 16},
    )
    machine.faults["no CUDA provider"] = True
    with pytest.raises(BackendError, match="could not start CUDA"):
        open_backend(LoadOptions(tiny_exporter.create_bundle("fp32")), "onnxruntime-cuda")
    assert capsys.readouterr().out == ""


def test_torchrun_local_rank_selects_gpu(simulate, monkeypatch):
    simulate("A10", "A10")
    monkeypatch.setenv("LOCAL_RANK", "1")
    with init_distributed("cuda") as context:
        assert context.device == torch.device("cuda:1") and torch.cuda.current_device() == 1


def test_doctor_and_manual_show_gpu_support_table(simulate):
    simulate("T4", "RTX 4090")
    report, output = json.loads(run_cli("doctor", "--json").stdout), run_cli("doctor").stdout
    assert "[tensorrt]" in report["gpus"][0]["tensorrt"] and "tensorrt_rtx" in report["gpus"][1]["tensorrt"]
    manual = (ROOT / "docs" / "gpu.md").read_text().replace("`", "")
    for family in gpu_support.FAMILIES:
        assert (
            family.gpu_names in output
            and f"| {' | '.join(gpu_support.describe_gpu_family(family).values())} |" in manual
        )


@pytest.mark.parametrize(("sm", "architecture"), [(75, "x86_64"), (90, "x86_64"), (120, "x86_64"), (121, "aarch64")])
def test_install_command_provides_library(sm, architecture):
    family, project = gpu_support.get_gpu_family(sm), tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    checkout, *requirements = shlex.split(family.install_command.removeprefix("pip install"))
    for extra in Requirement(checkout.replace(".", "forgedeploy")).extras:
        requirements += project["optional-dependencies"][extra]
    installed_modules = {
        requirement.name.replace("-", "_")
        for requirement in map(Requirement, requirements + project["dependencies"])
        if not requirement.marker
        or requirement.marker.evaluate({"sys_platform": "linux", "platform_machine": architecture})
    }
    assert family.library in installed_modules
    assert ("onnxruntime_gpu" in installed_modules) == (family.fallback == "onnxruntime-cuda")


@pytest.mark.parametrize("version_pinned_by_torch", ["12.9.4", "13.0.3"])
def test_requirements_allow_cuda_12_and_13(version_pinned_by_torch):
    requirements = list(
        map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    )
    assert all(
        version_pinned_by_torch in requirement.specifier
        for requirement in requirements
        if requirement.name == "cuda-bindings"
    )
    windows = {"sys_platform": "win32", "platform_machine": "AMD64"}
    assert [
        requirement.extras
        for requirement in requirements
        if "onnxruntime" in requirement.name and requirement.marker.evaluate(windows)
    ] == [{"cuda", "cudnn"}]
