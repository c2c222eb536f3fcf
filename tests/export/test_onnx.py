"""Test the exported ONNX models, their TensorRT plans and the Triton repository."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

import forgedeploy
from forgedeploy.errors import UsageError
from forgedeploy.export.exporter import Exporter
from forgedeploy.export.onnx_model import to_onnx
from forgedeploy.export.quantize import quantize_layers
from forgedeploy.export.sensitivity import compute_int8_coverage, count_macs
from forgedeploy.export.tensorrt_engines import add_plan
from forgedeploy.graph.approximations import Approximation, apply_approximations, list_approximations
from forgedeploy.graph.node import sort_topologically
from forgedeploy.graph.rewrites import optimize_graph
from forgedeploy.models.checkpoint import Checkpoint
from forgedeploy.runtime import trt_builder
from forgedeploy.runtime.backend_selection import open_backend
from forgedeploy.runtime.backends.base import LoadOptions
from forgedeploy.runtime.profiles import DEFAULT_PROFILES
from forgedeploy.runtime.trt_library import select_builder_library
from forgedeploy.training.recipe import list_builtin_recipes, load_recipe
from forgedeploy.utils.telemetry import import_onnxruntime
from tests.networks import create_exporter

needs_rtx = pytest.mark.skipif(
    getattr(select_builder_library(0), "name", "") != "tensorrt_rtx", reason="needs TensorRT-RTX"
)
VARIANTS = {
    f"{model} {sorted(architecture.items())}": (model, architecture)
    for model in ("dfst-unet-small", "fltnet-small")
    for architecture in (
        load_recipe(model, name).architecture for name in list_builtin_recipes(model) if not name.startswith("starter")
    )
} | {
    "starter architecture": ("dfst-unet-small", load_recipe("dfst-unet", "starter").architecture | {"heads": (1, 2, 4)})
}


def run_onnx(path, input_batch):
    session = import_onnxruntime().InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {"images": input_batch})[0]


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_recipe_exports_and_builds(variant):
    model, architecture = VARIANTS[variant]
    exporter = create_exporter(model, **architecture)
    input_batch, expected = exporter.golden
    bundle = exporter.create_bundle("fp32")
    for name in ("model.onnx", "model.cpu.onnx"):
        onnx.checker.check_model(bundle.read(name), full_check=True)
    np.testing.assert_allclose(run_onnx(bundle.read("model.onnx"), input_batch), expected, atol=1e-4)
    for backend in ("openvino", "onnxruntime"):
        np.testing.assert_allclose(open_backend(LoadOptions(bundle), backend).infer(input_batch), expected, atol=1e-4)
    bundle = exporter.create_bundle("fp16", profiles=[(1, 2, 4)])
    np.testing.assert_allclose(run_onnx(bundle.read("model.onnx"), input_batch), expected, atol=0.02)
    if not isinstance(select_builder_library(0), str):
        assert len(add_plan(bundle).content) > 100_000


def test_export_writes_one_file_with_custom_nodes(tmp_path):
    exporter = create_exporter("dfst-unet-small")
    exporter.checkpoint.save(path := tmp_path / "c.safetensors")
    forgedeploy.export_onnx(path, tmp_path / "out" / "m.onnx")
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["m.onnx"]
    model = onnx.load(tmp_path / "out" / "m.onnx")
    assert {(node.domain, node.op_type) for node in model.graph.node if node.domain} == {
        (function.domain, function.name) for function in model.functions
    }
    assert {function.name for function in model.functions} == {"HighPass", "WindowAttention"}
    np.testing.assert_allclose(
        run_onnx(tmp_path / "out" / "m.onnx", exporter.golden.inputs[:1]), exporter.golden.expected[:1], atol=1e-4
    )
    with pytest.raises(UsageError):
        forgedeploy.export_onnx(path, path)


def rename_nodes(output):
    """Return the graph `output` with each node named after its index in topological order."""
    renamed = {}
    for index, node in enumerate(sort_topologically(output)):
        renamed[node] = replace(node, name=f"n{index}", inputs=tuple(renamed[source] for source in node.inputs))
    return renamed[output]


@pytest.mark.parametrize(
    ("model", "architecture"), [("dfst-unet-small", {"size": 16, "window": 2, "heads": (1, 2)}), ("fltnet-small", {})]
)
def test_export_does_not_depend_on_node_names(model, architecture):
    exporter = create_exporter(model, **architecture)
    size = exporter.card.preprocessing.size
    input_batch = np.random.default_rng(0).integers(256, size=(1, size, size, 3), dtype=np.uint8)

    def summarize_exports(graph):
        fp32_nodes = {node.name for node in sort_topologically(graph)[::3]}
        selected = {name: candidates[0] for name, candidates in list_approximations(graph).items()}
        yield [approximation.describe(name).removeprefix(name) for name, approximation in selected.items()]
        graph = optimize_graph(apply_approximations(graph, selected))
        for target, layers in (
            ("gpu", {}),
            ("gpu", quantized := quantize_layers(graph, input_batch)),
            ("cpu", quantized),
        ):
            exported = to_onnx(graph, exporter.card, target, fp32_nodes, layers).graph
            yield [value.name for value in (*exported.input, *exported.output)]
            yield [node.op_type for node in exported.node]
            yield [tensor.raw_data for tensor in exported.initializer]
            assert compute_int8_coverage(count_macs(graph), [node.name for node in exported.node]) == 1

    assert list(summarize_exports(rename_nodes(exporter.graph))) == list(summarize_exports(exporter.graph))


@pytest.fixture(scope="module")
def full_size():
    torch.manual_seed(0)
    return Exporter(Checkpoint.create_untrained("dfst-unet"))


def test_mac_count_matches_paper(full_size):
    attention_macs = sum(2 * (56 >> stage) ** 4 * (96 << stage) for stage in range(4))
    window_macs = sum(blocks * 2 * (56 >> stage) ** 2 * 49 * (96 << stage) for stage, blocks in enumerate((6, 6, 6, 4)))
    folded_key_macs = 4 * 56 * 56 * 96 * 96
    assert sum(count_macs(full_size.graph).values()) + attention_macs + window_macs + folded_key_macs == pytest.approx(
        11.88e9, rel=0.002
    )


@needs_rtx
def test_fp16_plan_meets_fusion_and_memory_targets(full_size):
    model = to_onnx(full_size.graph, full_size.card, "gpu", ())
    plan = trt_builder.build_plan(select_builder_library(0), model.SerializeToString(), DEFAULT_PROFILES)
    plan_metadata = plan.metadata
    window_attention_count = sum(node.op_type == "WindowAttention" for node in model.graph.node)
    assert 150 < plan_metadata["layers"] <= 180 and plan_metadata["activation_bytes"] <= 40e6
    assert plan_metadata["fused_attentions"] == window_attention_count + 2
    assert sum("_gemm_mha" in name and "fuse.0.attention" in origin for name, *_, origin in plan.layers) == 1


@needs_rtx
def test_single_key_first_stage_builds_at_most_175_layers(full_size):
    graph = optimize_graph(apply_approximations(full_size.graph, {"fuse.0.attention": Approximation(56, 1)}))
    model = to_onnx(graph, full_size.card, "gpu", ())
    assert (
        trt_builder.build_plan(select_builder_library(0), model.SerializeToString(), DEFAULT_PROFILES[:1]).metadata[
            "layers"
        ]
        <= 175
    )


@needs_rtx
def test_int8_covers_most_macs_and_attention_stays_fused(full_size):
    layers = quantize_layers(full_size.graph, full_size.golden.inputs[:1])
    model = to_onnx(full_size.graph, full_size.card, "gpu", (), layers)
    engine = trt_builder.build_plan(select_builder_library(0), model.SerializeToString(), DEFAULT_PROFILES[:1])
    assert 0.9 < compute_int8_coverage(count_macs(full_size.graph), engine.int8_layers) < 1
    assert engine.metadata["fused_attentions"] == 14 + 2 and engine.metadata["layers"] <= 215


@pytest.mark.slow
def test_batched_encoders_match_separate_encoders_in_int8(monkeypatch):
    exporter = create_exporter("dfst-unet-small", heads=(1, 2))
    layers = quantize_layers(exporter.graph, exporter.golden.inputs)
    del layers["rgb.stages.0.0.mlp.fc1"]  # The detail encoder's matching layer must then be unquantized too.
    batched_output = run_onnx(
        to_onnx(exporter.graph, exporter.card, "gpu", None, layers).SerializeToString(), exporter.golden.inputs
    )
    del layers["detail.stages.0.0.mlp.fc1"]
    monkeypatch.setattr("forgedeploy.export.onnx_model.batch_encoders", lambda graph: (graph, 0))
    separate_output = run_onnx(
        to_onnx(exporter.graph, exporter.card, "gpu", None, layers).SerializeToString(), exporter.golden.inputs
    )
    batched_error, separate_error = (
        np.abs(output - exporter.golden.expected).mean() for output in (batched_output, separate_output)
    )
    assert 0 < batched_error < 1.1 * separate_error and np.abs(batched_output - separate_output).mean() < separate_error


def test_triton_repository_config_matches_graph(bundle, tmp_path):
    from google.protobuf import text_format
    from tritonclient.grpc import model_config_pb2 as schema

    forgedeploy.export_triton_repository(bundle, tmp_path / "repository")
    model_directory = tmp_path / "repository" / "fltnet-small"
    config = text_format.Parse((model_directory / "config.pbtxt").read_text(), schema.ModelConfig())
    graph = onnx.load(model_directory / "1" / "model.onnx").graph
    assert (config.name, config.max_batch_size, config.HasField("dynamic_batching")) == (model_directory.name, 32, True)
    for declared, actual, data_type in (
        (config.input, graph.input, schema.TYPE_UINT8),
        ([port for port in config.output if port.name != "score"], graph.output, schema.TYPE_FP32),
    ):
        dims = [dim.dim_value for dim in actual[0].type.tensor_type.shape.dim[1:]]
        assert (declared[0].name, list(declared[0].dims), declared[0].data_type) == (actual[0].name, dims, data_type)
    (cuda,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (cuda.name, dict(cuda.parameters)) == ("cuda", {"use_tf32": "0"})
    with pytest.raises(UsageError, match="not empty"):
        forgedeploy.export_triton_repository(bundle, tmp_path / "repository")
