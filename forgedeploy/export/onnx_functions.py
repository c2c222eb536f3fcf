"""Define the two custom operators as ONNX functions of standard operators.

Classic TensorRT dispatches such a node to the plugin of the same name. Every other runtime inlines the function body.
"""

import onnx
import onnx.parser

DOMAIN = "forgedeploy"
OPSET = 20

_HEADER = f'<domain: "{DOMAIN}", opset_import: ["" : {OPSET}]>'

_HIGH_PASS = """
HighPass <plugin_namespace, cutoff, ideal, stacked> (x, left, right) => (y) {
    across = MatMul(x, right)
    stacked_shape = Constant<value: tensor = @stacked>()
    terms = Reshape(across, stacked_shape)
    low = MatMul(left, terms)
    y = Sub(x, low)
}
"""

# Encoder branches and windows are folded into the head axis, the layout that TensorRT fuses into one kernel.
_WINDOW_ATTENTION = """
WindowAttention <plugin_namespace, heads, split, folded, unfolded, merged> (qkv, bias, order, inverse) => (y) {
    split_shape = Constant<value: tensor = @split>()
    folded_shape = Constant<value: tensor = @folded>()
    unfolded_shape = Constant<value: tensor = @unfolded>()
    merged_shape = Constant<value: tensor = @merged>()
    windows = Gather<axis = 1>(qkv, order)
    parts = Reshape(windows, split_shape)
    q_rows, k_rows, v_rows = Split<axis = 4, num_outputs = 3>(parts)
    q_heads = Transpose<perm = [1, 0, 2, 4, 3, 5]>(q_rows)
    k_heads = Transpose<perm = [1, 0, 2, 4, 3, 5]>(k_rows)
    v_heads = Transpose<perm = [1, 0, 2, 4, 3, 5]>(v_rows)
    q = Reshape(q_heads, folded_shape)
    k = Reshape(k_heads, folded_shape)
    v = Reshape(v_heads, folded_shape)
    keys = Transpose<perm = [0, 1, 3, 2]>(k)
    scores = MatMul(q, keys)
    biased = Add(scores, bias)
    weights = Softmax<axis = -1>(biased)
    mixed = MatMul(weights, v)
    by_head = Reshape(mixed, unfolded_shape)
    rows = Transpose<perm = [1, 0, 2, 4, 3, 5]>(by_head)
    tokens = Reshape(rows, merged_shape)
    y = Gather<axis = 1>(tokens, inverse)
}
"""


def create_onnx_functions() -> list[onnx.FunctionProto]:
    """Return the `HighPass` and `WindowAttention` functions."""
    return [onnx.parser.parse_function(_HEADER + definition) for definition in (_HIGH_PASS, _WINDOW_ATTENTION)]
