"""Moves the channel mixing of a 3×3 convolution before the upsampling, where it runs on a quarter of the pixels."""

from collections import Counter
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from forgedeploy.graph.node import Node


def split_kernel(weight: Tensor, resized_channel_count: int) -> tuple[Tensor, Tensor]:
    """Split the 3×3 `weight` after its first `resized_channel_count` input channels, and return both parts.

    The first part is returned as a 1×1 kernel whose outputs are ordered as [column, row, channel].
    """
    resized_weight, skip_weight = weight.tensor_split([resized_channel_count], 1)
    return resized_weight.permute(3, 2, 0, 1).reshape(-1, resized_channel_count, 1, 1), skip_weight


def swap_conv_resize(
    node: Node, _: Counter[str], shapes: Mapping[str, tuple[int, ...]], quantized: Collection[str]
) -> Node | None:
    """Return the swapped form of the resize → concat → conv chain that ends at `node`, or None if it saves too little.

    This rule is for CPUs. `shapes` comes from `infer_shapes`. The taps are upsampled by dense FP32 products, which are
    slow relative to INT8, so a layer in `quantized` requires a larger saving.
    """
    if not (chain := node.match_chain("conv", "concat", "resize")) or node["weight"].shape[2:] != (3, 3):
        return None
    if (node["stride"], node["padding"], node["dilation"], node["groups"]) != (1, (1, 1), (1, 1), 1):
        return None
    (low_resolution_input,), skip, output_size = chain[2].inputs, chain[1].inputs[1], chain[2]["resolution"]
    channel_count, input_size, _width = shapes[low_resolution_input.name]
    saved_macs, added_macs = (
        9 * channel_count * (output_size**2 - input_size**2),
        3 * input_size * output_size * (3 * input_size + output_size),
    )
    if saved_macs <= added_macs * (4 if node.name in quantized else 2):
        return None
    tap_weight, skip_weight = split_kernel(node["weight"], channel_count)
    taps = low_resolution_input.append_derived_op(
        "conv",
        [node],
        weight=tap_weight,
        bias=torch.zeros(len(tap_weight)),
        stride=1,
        padding=(0, 0),
        dilation=(1, 1),
        groups=1,
    )
    upsampled = taps.append_derived_op("resize_and_sum_taps", [node], resolution=output_size)
    return node.replace_inputs_and_params(skip, weight=skip_weight).append_derived_op("add", [node], upsampled)
