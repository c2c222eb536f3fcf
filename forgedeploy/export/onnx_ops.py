"""Write each operation of `graph.ops` as ONNX nodes.

Each public function takes the writer, the node and the names of its input values, and returns the name of its output
value. Where the targets differ, each variant was benchmarked on its target's runtime.
"""

import numpy as np
import onnx
from onnx import numpy_helper
from torch import Tensor

from forgedeploy.export.onnx_functions import DOMAIN
from forgedeploy.export.onnx_writer import OnnxWriter
from forgedeploy.export.quantize import QuantizedLayer, stack_quantized_layers
from forgedeploy.graph import ops
from forgedeploy.graph.node import Node
from forgedeploy.graph.ops import MAX_FUSED_HEAD_DIM

_CUSTOM_OP_ATTRIBUTES = {"domain": DOMAIN, "plugin_namespace": DOMAIN}
_QUERY_GROUP_COUNT = 4


def _make_shape_tensor(*sizes: int) -> onnx.TensorProto:
    return numpy_helper.from_array(np.array(sizes, np.int64))


def normalize_input(writer: OnnxWriter, node: Node, x: str) -> str:
    x = writer.add_node("Transpose", x, perm=(0, 3, 1, 2))
    if node["bgr"]:
        x = writer.add_node("Gather", x, writer.add_constant((2, 1, 0), np.int32), axis=1)
    return writer.add_node(
        "Add",
        writer.add_node("Mul", x, writer.add_constant(node["scale"][None])),
        writer.add_constant(node["shift"][None]),
    )


def high_pass(writer: OnnxWriter, node: Node, x: str) -> str:
    size, stacked_rows = node["left"].shape
    left, right = writer.add_constant(node["left"]), writer.add_constant(node["right"])
    attributes = {"cutoff": float(node["cutoff"]), "ideal": int(node["ideal"])}
    return writer.add_node(
        "HighPass",
        x,
        left,
        right,
        **_CUSTOM_OP_ATTRIBUTES,
        stacked=_make_shape_tensor(-1, 3, stacked_rows, size),
        **attributes,
    )


def _quantize_input(writer: OnnxWriter, layer: QuantizedLayer, x: str) -> str:
    if layer.smoothquant_scales is not None:
        x = writer.add_node("Mul", x, writer.add_constant(1 / layer.smoothquant_scales))
    input_scale, zero_point = layer.get_input_quantization(symmetric=writer.target == "gpu")
    quantization = (
        writer.add_constant(input_scale),
        writer.add_constant(zero_point, np.int8 if writer.target == "gpu" else np.uint8),
    )
    return writer.add_node("DequantizeLinear", writer.add_node("QuantizeLinear", x, *quantization), *quantization)


def _dequantize_weight(writer: OnnxWriter, layer: QuantizedLayer, quantized_weight: Tensor, axis: int) -> str:
    zero_points = writer.add_constant(np.zeros(layer.scales.shape), np.int8)
    return writer.add_node(
        "DequantizeLinear",
        writer.add_constant(quantized_weight, np.int8),
        writer.add_constant(layer.scales),
        zero_points,
        axis=axis,
    )


def conv(writer: OnnxWriter, node: Node, x: str) -> str:
    if layer := writer.quantized.get(node.name):
        x, weight = _quantize_input(writer, layer, x), _dequantize_weight(writer, layer, layer.quantized_weight, 0)
    else:
        weight = writer.add_weight(node["weight"])
    return writer.add_node(
        "Conv",
        x,
        weight,
        writer.add_constant(node["bias"]),
        strides=[node["stride"]] * 2,
        pads=node["padding"] * 2,
        dilations=node["dilation"],
        group=node["groups"],
    )


def linear(writer: OnnxWriter, node: Node, x: str) -> str:
    width = writer.shapes[node.inputs[0].name][-1]
    if node["weight"].ndim == 3:
        x = writer.add_node("Reshape", x, writer.add_int64_constant(2, -1, width))
        if layer_pair := [writer.quantized[name] for name in node.origins if name in writer.quantized]:
            stacked_layer, output_scales = stack_quantized_layers(*layer_pair)
            x = writer.add_node(
                "MatMul",
                _quantize_input(writer, stacked_layer, x),
                _dequantize_weight(writer, stacked_layer, stacked_layer.quantized_weight.mT, 2),
            )
            x = writer.add_node("Mul", x, writer.add_constant(output_scales))
        else:
            x = writer.add_node("MatMul", x, writer.add_weight(node["weight"].mT))
        return writer.reshape(
            writer.add_node("Add", x, writer.add_constant(node["bias"][:, None])), *writer.shapes[node.name]
        )
    if not (layer := writer.quantized.get(node.name)):
        x = writer.add_node("MatMul", x, writer.add_weight(node["weight"].T))
    else:
        x = writer.add_node(
            "MatMul", _quantize_input(writer, layer, x), _dequantize_weight(writer, layer, layer.quantized_weight.T, 1)
        )
    return x if node["bias"] is None else writer.add_node("Add", x, writer.add_constant(node["bias"]))


def layer_norm(writer: OnnxWriter, node: Node, x: str) -> str:
    return writer.add_node(
        "LayerNormalization",
        x,
        writer.add_constant(node["weight"]),
        writer.add_constant(node["bias"]),
        epsilon=node["eps"],
    )


def add(writer: OnnxWriter, _: Node, x: str, y: str) -> str:
    return writer.add_node("Add", x, y)


add_broadcast = add


def scale(writer: OnnxWriter, node: Node, x: str) -> str:
    return writer.add_node("Mul", x, writer.add_constant(node["factor"]))


def shift(writer: OnnxWriter, node: Node, x: str) -> str:
    return writer.add_node("Add", x, writer.add_constant(node["offset"]))


def gelu(writer: OnnxWriter, _: Node, x: str) -> str:
    return writer.add_node("Gelu", x)


def relu(writer: OnnxWriter, _: Node, x: str) -> str:
    return writer.add_node("Relu", x)


def max_pool(writer: OnnxWriter, _: Node, x: str) -> str:
    return writer.add_node("MaxPool", x, kernel_shape=(2, 2), strides=(2, 2), ceil_mode=1)


def resize(writer: OnnxWriter, node: Node, x: str) -> str:
    channels, size, _ = writer.shapes[node.inputs[0].name]
    if writer.target == "cpu" and channels == 1:  # OpenVINO's Resize vectorizes over channels, so one is slow.
        resize_matrix = ops.get_resize_matrix(size, node["resolution"])
        return writer.add_node(
            "MatMul",
            writer.add_constant(resize_matrix.T),
            writer.add_node("MatMul", x, writer.add_constant(resize_matrix)),
        )
    # `sizes` would fix the batch size, so use `scales`: the smallest float32 that does not round the output size down.
    exact_scale = node["resolution"] / size
    factor = np.float32(exact_scale)
    factor = factor if float(factor) >= exact_scale else np.nextafter(factor, np.float32(np.inf))
    return writer.add_node("Resize", x, "", writer.add_constant((1, 1, factor, factor), np.float32), mode="linear")


def resize_and_sum_taps(writer: OnnxWriter, node: Node, x: str) -> str:
    """Compute in channels-last layout, as OpenVINO does internally, so that the first and last transposes are free."""
    (channels, output_size, _), size = writer.shapes[node.name], writer.shapes[node.inputs[0].name][1]
    tap_matrix = writer.add_constant(ops.get_tap_resize_matrix(size, output_size).flatten(1))
    x = writer.add_node(
        "MatMul", tap_matrix, writer.reshape(writer.add_node("Transpose", x, perm=(0, 2, 3, 1)), 3 * size, 3 * channels)
    )
    x = writer.add_node("Transpose", writer.reshape(x, output_size, 3, channels), perm=(0, 2, 1, 3))
    x = writer.add_node("MatMul", tap_matrix, writer.reshape(x, 3 * size, output_size * channels))
    return writer.add_node("Transpose", writer.reshape(x, output_size, output_size, channels), perm=(0, 3, 1, 2))


def concat(writer: OnnxWriter, node: Node, x: str, y: str) -> str:
    return writer.add_node("Concat", x, y, axis=node["axis"])


def flatten_to_tokens(writer: OnnxWriter, node: Node, x: str) -> str:
    return writer.reshape(writer.add_node("Transpose", x, perm=(0, 2, 3, 1)), *writer.shapes[node.name])


def extract_patches(writer: OnnxWriter, node: Node, x: str) -> str:
    (channels, size, _), patch_size = writer.shapes[node.inputs[0].name], node["patch_size"]
    blocks = writer.reshape(x, channels, size // patch_size, patch_size, size // patch_size, patch_size)
    return writer.reshape(writer.add_node("Transpose", blocks, perm=(0, 2, 4, 1, 3, 5)), *writer.shapes[node.name])


def unflatten_to_map(writer: OnnxWriter, node: Node, x: str) -> str:
    width, size, _ = writer.shapes[node.name]
    return writer.add_node("Transpose", writer.reshape(x, size, size, width), perm=(0, 3, 1, 2))


def gather(writer: OnnxWriter, node: Node, x: str) -> str:
    return writer.add_node("Gather", x, writer.add_constant(node["indices"], np.int32), axis=1)


def reshape_tokens(writer: OnnxWriter, node: Node, x: str) -> str:
    return writer.reshape(x, *writer.shapes[node.name])


def apply_branch_affine(writer: OnnxWriter, node: Node, x: str) -> str:
    x = writer.add_node(
        "Mul",
        writer.add_node("Reshape", x, writer.add_int64_constant(2, -1, writer.shapes[node.name][-1])),
        writer.add_constant(node["weight"][:, None]),
    )
    return writer.reshape(
        writer.add_node("Add", x, writer.add_constant(node["bias"][:, None])), *writer.shapes[node.name]
    )


def select_branch(writer: OnnxWriter, node: Node, x: str) -> str:
    shape = writer.shapes[node.name]
    return writer.add_node(
        "Gather",
        writer.add_node("Reshape", x, writer.add_int64_constant(2, -1, *shape)),
        writer.add_constant(node["index"], np.int64),
    )


def window_attention(writer: OnnxWriter, node: Node, qkv: str) -> str:
    token_count, width = writer.shapes[node.name]
    window_count, head_count, window_tokens, _ = node["bias"].shape[-4:]
    branch_count, head_dim = node["bias"].shape[:-4].numel(), width // head_count
    if writer.target == "gpu":
        return writer.add_node(
            "WindowAttention",
            qkv,
            writer.add_constant(node["bias"].reshape(1, -1, window_tokens, window_tokens)),
            *(writer.add_constant(order, np.int32) for order in (node["order"], node["order"].argsort())),
            **_CUSTOM_OP_ATTRIBUTES,
            heads=head_count,
            split=_make_shape_tensor(branch_count, -1, window_count, window_tokens, 3 * head_count, head_dim),
            folded=_make_shape_tensor(-1, branch_count * window_count * head_count, window_tokens, head_dim),
            unfolded=_make_shape_tensor(-1, branch_count, window_count, head_count, window_tokens, head_dim),
            merged=_make_shape_tensor(-1, token_count, width),
        )
    # One transpose makes q, k and v head-major. Each is then a contiguous slice, which needs no copy.
    qkv = writer.reshape(
        writer.add_node("Transpose", writer.reshape(qkv, window_tokens, 3, head_count, head_dim), perm=(2, 0, 3, 1, 4)),
        head_count,
        window_tokens,
        head_dim,
    )
    q, k, v = (
        writer.add_node(
            "Slice",
            qkv,
            writer.add_int64_constant(i * window_count),
            writer.add_int64_constant((i + 1) * window_count),
            writer.add_int64_constant(0),
        )
        for i in range(3)
    )
    scores = writer.add_node("MatMul", q, writer.add_node("Transpose", k, perm=(0, 1, 3, 2)))
    bias = node["bias"][:1] if (node["bias"] == node["bias"][:1]).all() else node["bias"]
    weights = writer.add_node("Softmax", writer.add_node("Add", scores, writer.add_constant(bias)), axis=-1)
    attended = writer.add_node("MatMul", weights, v)
    return writer.reshape(writer.add_node("Transpose", attended, perm=(0, 2, 1, 3)), token_count, width)


def pool_tokens(writer: OnnxWriter, node: Node, x: str) -> str:
    grid_size, pool_size, width = (
        node["grid_size"],
        node["resolution"] // node["grid_size"],
        writer.shapes[node.name][-1],
    )
    if grid_size == 1:
        return writer.add_node("ReduceMean", x, writer.add_int64_constant(1))
    blocks = writer.reshape(x, pool_size, grid_size, pool_size, width)
    return writer.reshape(
        writer.add_node("ReduceMean", blocks, writer.add_int64_constant(1, 3), keepdims=0), grid_size**2, width
    )


def attention(writer: OnnxWriter, node: Node, q: str, k: str, v: str) -> str:
    """Write groups of queries as heads for a GPU, because TensorRT fuses only multi-head attention."""
    (token_count, width), key_count = writer.shapes[node.name], writer.shapes[node.inputs[1].name][0]
    if writer.target == "gpu" and (token_count % _QUERY_GROUP_COUNT or width > MAX_FUSED_HEAD_DIM):
        return _write_unfused_attention(writer, q, k, v, key_count)
    group_count = _QUERY_GROUP_COUNT if writer.target == "gpu" else 1
    if group_count > 1:  # Gather replaces Expand, for which TensorRT would launch separate kernels.
        repeat_indices = writer.add_constant(np.tile(np.arange(key_count), group_count), np.int32)
        repeated = {x: writer.add_node("Gather", x, repeat_indices, axis=1) for x in dict.fromkeys((k, v))}
        k, v = repeated[k], repeated[v]
    q, k, v = (
        writer.reshape(q, group_count, token_count // group_count, width),
        *(writer.reshape(x, group_count, key_count, width) for x in (k, v)),
    )
    weights = writer.add_node(
        "Softmax", writer.add_node("MatMul", q, writer.add_node("Transpose", k, perm=(0, 1, 3, 2))), axis=-1
    )
    return writer.reshape(writer.add_node("MatMul", weights, v), token_count, width)


def _write_unfused_attention(writer: OnnxWriter, q: str, k: str, v: str, key_count: int) -> str:
    """Pad an odd `key_count` once. TensorRT would otherwise pad around each MatMul, with one kernel each time."""
    if padding := -key_count % 8 * (key_count % 2):
        k, v = (writer.add_node("Pad", x, writer.add_int64_constant(0, 0, 0, 0, padding, 0)) for x in (k, v))
    scores = writer.add_node("MatMul", q, writer.add_node("Transpose", k, perm=(0, 2, 1)))
    if padding:
        scores = writer.add_node(
            "Add", scores, writer.add_constant(np.where(np.arange(key_count + padding) < key_count, 0, -np.inf))
        )
    return writer.add_node("MatMul", writer.add_node("Softmax", scores, axis=-1), v)


def divide_by_rms(writer: OnnxWriter, node: Node, projection: str, norm_input: str) -> str:
    token_count, group_count = writer.shapes[node.name][0], node.params.get("group_count", writer.shapes[node.name][1])
    width = writer.shapes[node.inputs[1].name][-1] // group_count
    norm_input = writer.reshape(norm_input, token_count, group_count, width)
    if writer.dtype is np.float16:  # The sum of squares could overflow FP16.
        projection, norm_input, writer.dtype = (
            writer.cast(projection, np.float32),
            writer.cast(norm_input, np.float32),
            np.float32,
        )
    l2_norm = writer.add_node("ReduceL2", norm_input, writer.add_int64_constant(3), keepdims=0)
    mean_square = writer.add_node("Mul", writer.add_node("Mul", l2_norm, l2_norm), writer.add_constant(1 / width))
    rms = writer.add_node("Sqrt", writer.add_node("Add", mean_square, writer.add_constant(node["eps"])))
    return writer.add_node("Add", writer.add_node("Div", projection, rms), writer.add_constant(node["bias"]))


def pixel_shuffle(writer: OnnxWriter, node: Node, x: str) -> str:
    size, factor = node["resolution"], node["factor"]
    x = writer.add_node("Transpose", writer.reshape(x, size, size, factor, factor), perm=(0, 1, 3, 2, 4))
    return writer.reshape(x, *writer.shapes[node.name])


def compute_probability(writer: OnnxWriter, node: Node, logits: str) -> str:
    return writer.add_node("Sigmoid", writer.reshape(logits, *writer.shapes[node.name]))
