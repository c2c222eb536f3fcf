"""Tests of each GPU backend and of the end-to-end workflow. `make gpu-check` runs them unchanged on a real GPU."""

import json
from contextlib import closing

import numpy as np
import pytest

from forgedeploy.graph.rewrites import optimize_graph
from tests.networks import create_graph_example

parametrize_library = pytest.mark.parametrize("library", ["rtx", "classic"])


def assert_batch_outputs(backend, inputs, expected, batch_sizes=(3, 1, 32, 75)):
    """Assert that `backend` returns `expected` at each of `batch_sizes` and never overwrites a previous output."""
    with closing(backend):
        first_output = backend.infer(inputs[:1])
        for batch_size in batch_sizes:
            indices = np.random.default_rng(batch_size).integers(len(inputs), size=batch_size)
            np.testing.assert_allclose(backend.infer(inputs[indices]), expected[indices], atol=0.02)
        np.testing.assert_allclose(first_output, expected[:1], atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "architecture"),
    [("dfst-unet-small", {"size": 56, "heads": (1, 2)}), ("fltnet-small", {"size": 64})],
)
def test_fused_backend_matches_reference(gpu, name, architecture):
    gpu("pytorch-fused")
    from forgedeploy.runtime.backends.pytorch_fused import FusedTorchBackend

    graph, inputs, expected = create_graph_example(name, **architecture)
    assert_batch_outputs(FusedTorchBackend(optimize_graph(graph), ()), inputs.numpy(), expected.numpy(), (3, 1, 33))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("backend", "library"), [("tensorrt", "rtx"), ("tensorrt", "classic"), ("onnxruntime-cuda", "auto")]
)
def test_bundle_with_no_plan_matches_golden_outputs(gpu, request, backend, library, precision):
    gpu(backend, library)
    from forgedeploy.runtime.backend_selection import open_backend
    from forgedeploy.runtime.backends.base import LoadOptions

    tiny_exporter = request.getfixturevalue("tiny_exporter")
    assert_batch_outputs(
        open_backend(LoadOptions(tiny_exporter.create_bundle(precision)), backend), *tiny_exporter.golden
    )


def test_plan_with_plugins_matches_golden_outputs(gpu, request):
    gpu("tensorrt", "classic")
    from forgedeploy.export.tensorrt_engines import add_plan
    from forgedeploy.runtime.backend_selection import open_backend
    from forgedeploy.runtime.backends.base import LoadOptions
    from forgedeploy.runtime.trt_builder import get_plugin_unavailable_reason

    if reason := get_plugin_unavailable_reason():
        pytest.skip(reason)
    tiny_exporter = request.getfixturevalue("tiny_exporter")
    add_plan(bundle := tiny_exporter.create_bundle("fp16", profiles=[(1, 1, 1), (2, 4, 4)]), plugins=True)
    backend = open_backend(LoadOptions(bundle), "tensorrt")
    assert "plugins=True" in backend.environment
    assert_batch_outputs(backend, *tiny_exporter.golden, batch_sizes=(3, 1, 9))


@pytest.mark.slow
@parametrize_library
def test_build_locate_verify_and_bench_run_on_tensorrt(gpu, request, library, tmp_path):
    pytest.importorskip("cv2")
    pytest.importorskip("tensorboard")
    checkpoint, dataset, image_directory = map(request.getfixturevalue, ("checkpoint", "dataset", "image_directory"))
    gpu("tensorrt", library)
    import forgedeploy
    from tests.helpers import read_result_rows, run_cli

    bundle = tmp_path / "bundle"
    build_result = run_cli("build", checkpoint, "--data", dataset, "--out", bundle, "--batch", "1,2,4", "--json")
    checks = {(check["artefact"], check["backend"]): check for check in json.loads(build_result.stdout)["checks"]}
    assert build_result.exit_code == 0 and checks["model.plan", "tensorrt"]["status"] == "verified"
    assert checks["model.plan", "tensorrt"]["difference"]["photos"] == 24
    if plugin_check := checks.get(("model.plugins.plan", "tensorrt")):
        is_faster = (plugin_check["latency_ms"] or np.inf) < checks["model.plan", "tensorrt"]["latency_ms"]
        assert (bundle / "model.plugins.plan").exists() == is_faster == (plugin_check["status"] == "verified")
    assert run_cli("locate", bundle, image_directory, "--out", tmp_path / "out", "--backend", "tensorrt").exit_code == 0
    with forgedeploy.load(checkpoint, "pytorch") as reference:
        for row in read_result_rows(tmp_path / "out"):
            assert row["score"] == pytest.approx(reference.locate(row["path"]).score, abs=0.01)
    assert run_cli("verify", bundle).exit_code == 0
    benchmark = json.loads(run_cli("bench", bundle, "--seconds", 0.1, "--batch-sizes", "1,2", "--json").stdout)
    assert (benchmark["backend"], benchmark["machine"]) == ("tensorrt", benchmark["hardware"]["gpus"][0]["name"])
