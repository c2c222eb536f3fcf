"""Tests of the plugins against real TensorRT types and the exported nodes.

Plugins are registered in a subprocess, because TensorRT-RTX aborts when it parses a node whose plugin is registered.
"""

import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest

from forgedeploy.errors import BackendError
from forgedeploy.kernels import plugin_dispatch, plugins

trt = pytest.importorskip("tensorrt_rtx")
onnx = pytest.importorskip("onnx")


def make_tensor_desc(dtype, dims=(1,), tensor_format=trt.TensorFormat.LINEAR):
    dynamic_desc = trt.DynamicPluginTensorDesc()
    dynamic_desc.desc.type, dynamic_desc.desc.format, dynamic_desc.desc.dims = dtype, tensor_format, trt.Dims(dims)
    return dynamic_desc


class StubExprBuilder:
    """An IExprBuilder stub that computes on integers, because only a running builder has a real one."""

    constant = staticmethod(int)

    @staticmethod
    def operation(operator, left, right):
        assert operator == trt.DimensionOperation.FLOOR_DIV
        return left // right


def check_node(node, creator, tensor_specs):
    """Check the plugin that `creator` makes for `node`. `tensor_specs` maps tensor names to (dtype, shape)."""
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    # Like TensorRT's parser, pass the attributes that the creator lists, as float32 or int32.
    arrays = {
        field.name: np.array([value := attributes[field.name]], np.float32 if isinstance(value, float) else np.int32)
        for field in creator.field_names
    }
    fields = [trt.PluginField(field.name, arrays[field.name], field.type) for field in creator.field_names]
    built_plugin = creator.create_plugin(node.name, trt.PluginFieldCollection(fields), trt.TensorRTPhase.BUILD)
    loaded_plugin = creator.create_plugin(node.name, built_plugin.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME)
    plugin = loaded_plugin.attach_to_context(None)
    assert plugin.plugin_namespace == creator.plugin_namespace == node.domain == attributes["plugin_namespace"].decode()
    assert (plugin.plugin_name, plugin.plugin_version, plugin.num_outputs) == (node.op_type, "1", len(node.output))

    dtypes, shapes = zip(*(tensor_specs[name] for name in (*node.input, *node.output)), strict=True)
    dynamic_descs = [make_tensor_desc(dtype, shape) for dtype, shape in zip(dtypes, shapes, strict=True)]
    input_count = len(node.input)
    assert plugin.get_output_data_types(dtypes[:input_count]) == [dtypes[-1]]
    with patch.object(trt, "DimsExprs", tuple):
        assert plugin.get_output_shapes(shapes[:input_count], [], StubExprBuilder) == [shapes[-1]]
    for position in range(len(dynamic_descs)):
        assert plugin.supports_format_combination(position, dynamic_descs, input_count)
        for unsupported in (
            make_tensor_desc(trt.int8),
            make_tensor_desc(dtypes[position], tensor_format=trt.TensorFormat.CHW32),
        ):
            assert not plugin.supports_format_combination(
                position, [*dynamic_descs[:position], unsupported], input_count
            )

    descs, addresses = (
        [dynamic_desc.desc for dynamic_desc in dynamic_descs],
        list(range(256, 256 * (input_count + 2), 256)),
    )
    with patch.object(plugin_dispatch, "enqueue") as enqueue:
        plugin.enqueue(
            descs[:input_count], descs[input_count:], addresses[:input_count], addresses[input_count:], 0, 77
        )
    buffers = [
        (address, shape, np.dtype(trt.nptype(dtype)))
        for address, shape, dtype in zip(addresses, shapes, dtypes, strict=True)
    ]
    enqueue.assert_called_once_with(node.op_type, {name: attributes[name] for name in arrays}, buffers, 77)


def check_exported_nodes():
    """Check the plugin of every custom node in an exported model, and print the node count and op types."""
    from forgedeploy.export.exporter import Exporter
    from forgedeploy.export.onnx_model import to_onnx
    from forgedeploy.models.checkpoint import Checkpoint

    creators = {creator.name: creator for creator in plugins.make_plugin_creators(trt)}
    assert all(trt.get_plugin_registry().register_creator(creator, plugins.NAMESPACE) for creator in creators.values())
    exporter = Exporter(Checkpoint.create_untrained("dfst-unet-small"))
    model = to_onnx(exporter.graph, exporter.card, "gpu", ())
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 3
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    trt_dtypes = {
        onnx.TensorProto.FLOAT: trt.float32,
        onnx.TensorProto.FLOAT16: trt.float16,
        onnx.TensorProto.INT32: trt.int32,
    }
    tensor_specs = {
        initializer.name: (trt_dtypes.get(initializer.data_type), tuple(initializer.dims))
        for initializer in graph.initializer
    }
    for value in graph.value_info:
        tensor = value.type.tensor_type
        tensor_specs[value.name] = trt_dtypes.get(tensor.elem_type), tuple(dim.dim_value for dim in tensor.shape.dim)
    custom_nodes = [node for node in graph.node if node.domain]
    for node in custom_nodes:
        check_node(node, creators[node.op_type], tensor_specs)
    print(len(custom_nodes), *sorted({node.op_type for node in custom_nodes}))


@pytest.mark.slow
def test_plugins_match_exported_nodes():
    process = subprocess.run([sys.executable, "-m", "tests.kernels.test_plugins"], capture_output=True, text=True)
    assert process.stdout.strip() == "11 HighPass WindowAttention", process.stderr[-3000:]


@pytest.mark.slow
def test_real_parser_finds_plugins_by_name_version_and_namespace():
    code = """
import tensorrt_rtx as trt
from forgedeploy.export.onnx_model import to_onnx
from forgedeploy.kernels import plugins
from tests.networks import create_exporter
creators, logger = plugins.make_plugin_creators(trt), trt.Logger(trt.Logger.VERBOSE)
for creator in creators:
    trt.get_plugin_registry().register_creator(creator, plugins.NAMESPACE)
builder = trt.Builder(logger)
network = builder.create_network(0)
exporter = create_exporter("dfst-unet-small")
trt.OnnxParser(network, logger).parse(to_onnx(exporter.graph, exporter.card, "gpu").SerializeToString())
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "Successfully created plugin: HighPass" in process.stdout + process.stderr


def test_register_plugins_rejects_tensorrt_rtx():
    with pytest.raises(BackendError, match="TensorRT-RTX has no plugins"):
        plugins.register_plugins(trt)
    assert trt.get_plugin_registry().get_creator("WindowAttention", "1", plugins.NAMESPACE) is None


if __name__ == "__main__":
    check_exported_nodes()
