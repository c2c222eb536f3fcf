"""Rewrite quantized matrix multiplications as 1×1 convolutions.

On an x86 CPU without VNNI, OpenVINO's INT8 MatMul is slower than its FP32 MatMul, while its INT8 convolution is twice
as fast. The transposes are free, because OpenVINO stores feature maps channels-last.
"""

import math
from typing import Any

import numpy as np


def _find_source_constant(output: Any) -> Any:
    node = output.get_node()
    while node.get_input_size():
        node = node.input_value(0).get_node()
    return node if node.get_type_name() == "Constant" else None


def convert_matmuls_to_convolutions(ov: Any, model: Any) -> None:
    """Replace each MatMul with INT8 weights in `model` by a 1×1 convolution, in place. `ov` is the openvino module."""
    ops = ov.opset13
    for matmul in model.get_ordered_ops():
        if matmul.get_type_name() != "MatMul":
            continue
        x, weight = matmul.input_values()
        quantized_weight = _find_source_constant(weight)
        if quantized_weight is None or quantized_weight.get_element_type() != ov.Type.i8:
            continue
        scales = _find_source_constant(weight.get_node().input_value(1)).data.reshape(-1, 1, 1, 1)
        kernel = ops.multiply(
            ops.convert(ops.constant(np.ascontiguousarray(quantized_weight.data.T)[..., None, None]), "f32"), scales
        )
        _, token_count, channel_count = x.shape
        features = ops.transpose(ops.reshape(x, [1, math.isqrt(token_count), -1, channel_count], False), [0, 3, 1, 2])
        features = ops.convolution(
            features, kernel, [1, 1], [0, 0], [0, 0], [1, 1], name=f"{matmul.friendly_name}/Conv"
        )
        last_node = matmul
        # Also move the bias and GELU that follow, so that they fuse into the convolution.
        while len(consumers := list(last_node.output(0).get_target_inputs())) == 1:
            consumer = consumers[0].get_node()
            if consumer.get_type_name() == "Gelu":
                features = ops.gelu(features, "erf")
            elif (
                consumer.get_type_name() == "Add"
                and (bias := consumer.input_value(1).get_node()).get_type_name() == "Constant"
                and bias.data.ndim == 1
            ):
                features = ops.add(features, bias.data.reshape(1, -1, 1, 1))
            else:
                break
            last_node = consumer
        last_node.output(0).replace(
            ops.reshape(ops.transpose(features, [0, 2, 3, 1]), [1, token_count, -1], False).output(0)
        )
    model.validate_nodes_and_infer_types()
