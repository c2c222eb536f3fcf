"""Convert a graph to a self-contained ONNX model."""

import json
from collections.abc import Collection, Mapping
from functools import partial

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper

from forgedeploy.export import onnx_ops
from forgedeploy.export.client_spec import describe_client_steps
from forgedeploy.export.onnx_functions import DOMAIN, OPSET, create_onnx_functions
from forgedeploy.export.onnx_score import write_score
from forgedeploy.export.onnx_writer import OnnxWriter, Target
from forgedeploy.export.quantize import QuantizedLayer, split_quantized_layers
from forgedeploy.graph.execute import infer_shapes
from forgedeploy.graph.node import Node, apply_rule, sort_topologically
from forgedeploy.graph.precision import select_fp16_nodes
from forgedeploy.graph.rewrites import optimize_for_tensorrt
from forgedeploy.graph.rewrites.batch_encoders import batch_encoders
from forgedeploy.graph.rewrites.propagate_window_layout import propagate_window_layout
from forgedeploy.graph.rewrites.swap_conv_resize import swap_conv_resize
from forgedeploy.metadata import ModelMetadata

_IR_VERSION = 9
_INPUT_NAME, _PROBABILITY_NAME = "images", "probability"


def to_onnx(
    output: Node,
    metadata: ModelMetadata,
    target: Target,
    fp32_nodes: Collection[str] | None = None,
    quantized: Mapping[str, QuantizedLayer] | None = None,
) -> onnx.ModelProto:
    """Return the ONNX model of the graph that ends in `output`.

    It maps `images`, uint8 [batch, size, size, 3], to `probability`, float32 [batch, size, size], and `score`. With
    `target` "gpu", it runs on any runtime and has a dynamic batch. With "cpu", it takes one image and has FP32
    arithmetic and standard operators only. It is FP16 except for `fp32_nodes`, or entirely FP32 if `fp32_nodes` is
    None. The layers in `quantized` are INT8.
    """
    if target == "cpu":
        output, _ = propagate_window_layout(output)
        if any(node.op == "resize" for node in sort_topologically(output)):
            output, _ = apply_rule(
                partial(swap_conv_resize, shapes=infer_shapes(output), quantized=quantized or {}), output
            )
            quantized = split_quantized_layers(quantized or {}, output)
    else:
        output, _ = batch_encoders(output)
        quantized = _drop_unpaired_layers(quantized or {}, output)
        output = optimize_for_tensorrt(output, quantized)
    input_node, *nodes = sort_topologically(output)
    writer = OnnxWriter(target, infer_shapes(output), select_fp16_nodes(output, fp32_nodes), quantized or {})
    writer.values[input_node.name, np.uint8] = _INPUT_NAME
    for node in nodes:
        writer.enter(node)
        value = getattr(onnx_ops, node.op)(writer, node, *map(writer.get_value, node.inputs))
        writer.values[node.name, writer.dtype] = value
    writer.nodes[-1].output[0] = _PROBABILITY_NAME

    def make_value_info(name: str, node: Node, element_type: int) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_tensor_value_info(
                name, element_type, ("batch" if target == "gpu" else 1, *writer.shapes[node.name])
            )
        ]

    used_functions = [
        function for function in create_onnx_functions() if any(node.op_type == function.name for node in writer.nodes)
    ]
    model = helper.make_model(
        helper.make_graph(
            writer.nodes,
            metadata.model,
            make_value_info(_INPUT_NAME, input_node, TensorProto.UINT8),
            make_value_info(_PROBABILITY_NAME, output, TensorProto.FLOAT),
        ),
        opset_imports=[helper.make_opsetid("", OPSET), *[helper.make_opsetid(DOMAIN, 1)] * bool(used_functions)],
        functions=used_functions,
        ir_version=_IR_VERSION,
        producer_name="forgedeploy",
    )
    if target == "cpu":
        model = onnx.inliner.inline_local_functions(model)
    model.graph.initializer.extend(writer.initializers)
    model_info = {key: value for key, value in metadata.to_json().items() if key != "verdict"}
    helper.set_model_props(model, {"forgedeploy": json.dumps(model_info | {"client": describe_client_steps(metadata)})})
    return _append_score_output(model, metadata)


def _drop_unpaired_layers(quantized: Mapping[str, QuantizedLayer], output: Node) -> dict[str, QuantizedLayer]:
    """Return `quantized` without each layer that the graph `output` batches with a layer that is not quantized."""
    linear_origins = (set(node.origins) for node in sort_topologically(output) if node.op == "linear")
    unpaired_names = {name for origins in linear_origins if not origins <= quantized.keys() for name in origins}
    return {name: layer for name, layer in quantized.items() if name not in unpaired_names}


def _append_score_output(model: onnx.ModelProto, metadata: ModelMetadata) -> onnx.ModelProto:
    (probability,), writer = model.graph.output, OnnxWriter("gpu", {}, (), {})
    write_score(writer, probability.name, metadata)
    writer.nodes[-1].output[0] = "score"
    model.graph.node.extend(writer.nodes)
    model.graph.initializer.extend(writer.initializers)
    batch_dim = probability.type.tensor_type.shape.dim[0]
    model.graph.output.append(helper.make_tensor_value_info("score", TensorProto.FLOAT, [batch_dim.dim_param or 1]))
    return model


def with_score(serialized_model: bytes, metadata: ModelMetadata) -> bytes:
    """Return `serialized_model` with a `score` output, which the graph of a format 1 bundle lacks."""
    model = onnx.load_from_string(serialized_model)
    return (
        serialized_model
        if len(model.graph.output) > 1
        else bytes(_append_score_output(model, metadata).SerializeToString())
    )


def convert_input_to_nchw(model: onnx.ModelProto) -> None:
    """Change the `images` input of `model`, in place, to float32 RGB [batch, 3, size, size] from 0 to 255."""
    cast, transpose, consumer = model.graph.node[:3]
    assert (cast.op_type, transpose.op_type, consumer.input[0]) == ("Cast", "Transpose", transpose.output[0])
    (images,) = model.graph.input
    consumer.input[0], size = images.name, images.type.tensor_type.shape.dim[1].dim_value
    del model.graph.node[:2]
    images.CopyFrom(helper.make_tensor_value_info(images.name, TensorProto.FLOAT, ("batch", 3, size, size)))
