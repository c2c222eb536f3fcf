"""Quantize linear and convolution layers to INT8, with per-channel weights and smoothed per-tensor inputs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from forgedeploy.graph.execute import Program
from forgedeploy.graph.node import Node, sort_topologically
from forgedeploy.graph.rewrites.swap_conv_resize import split_kernel

_SMOOTHQUANT_ALPHA = 0.7
_MIN_CHANNELS = 16
"""A layer with fewer input or output channels stays in floating point: it reads pixels or writes logits."""


@dataclass(frozen=True)
class QuantizedLayer:
    """A quantized layer holds INT8 weights and the calibrated range of its input."""

    quantized_weight: Tensor
    """The values are int8, in the shape of the layer's weight."""
    scales: Tensor
    """Each output channel has one dequantization scale."""
    smoothquant_scales: Tensor | None
    """Each input channel is divided by its scale, and its weights were multiplied by that scale."""
    input_min: float
    input_max: float
    """`input_min` and `input_max` bound the smoothed input."""

    def get_input_quantization(self, symmetric: bool) -> tuple[float, int]:
        """Return the input's scale and zero point: int8 if `symmetric` (TensorRT), or else asymmetric uint8 (CPU)."""
        if symmetric:
            return max(-self.input_min, self.input_max) / 127, 0
        scale = (self.input_max - self.input_min) / 255
        return scale, round(-self.input_min / scale)


def stack_quantized_layers(first: QuantizedLayer, second: QuantizedLayer) -> tuple[QuantizedLayer, Tensor]:
    """Return linear layers `first` and `second` as one batched layer, and [2, 1, channels] scales for its output.

    The batched layer has one input scale and one weight scale, so per-layer differences are folded into the SmoothQuant
    scales and the output scales. The quantized weight values are unchanged.
    """
    assert first.smoothquant_scales is not None
    assert second.smoothquant_scales is not None
    activation_absmax = torch.tensor([max(-layer.input_min, layer.input_max) for layer in (first, second)])[
        :, None, None
    ]
    smoothquant_scales = (
        torch.stack([first.smoothquant_scales, second.smoothquant_scales])[:, None]
        * activation_absmax
        / activation_absmax.min()
    )
    scales = torch.stack([first.scales, second.scales])[:, None] * activation_absmax / activation_absmax.min()
    shared_scale, input_bound = scales.max().half().float(), float(activation_absmax.min())
    return QuantizedLayer(
        torch.stack([first.quantized_weight, second.quantized_weight]),
        shared_scale,
        smoothquant_scales,
        -input_bound,
        input_bound,
    ), scales / shared_scale


def split_quantized_layers(quantized: Mapping[str, QuantizedLayer], output: Node) -> dict[str, QuantizedLayer]:
    """Return `quantized` adapted to the graph `output` after `swap_conv_resize`, with unchanged weight values."""
    layers = dict(quantized)
    for node in sort_topologically(output):
        if (chain := node.match_chain("resize_and_sum_taps", "conv")) and (name := node.origins[0]) in quantized:
            tap_conv, layer = chain[1], quantized[name]
            tap_weight, skip_weight = split_kernel(layer.quantized_weight, tap_conv["weight"].shape[1])
            layers[tap_conv.name] = replace(layer, quantized_weight=tap_weight, scales=layer.scales.repeat(9))
            layers[name] = replace(layer, quantized_weight=skip_weight)
    return layers


def list_quantizable_layers(output: Node) -> list[Node]:
    """Return the linear and convolution nodes of the graph `output` that have enough channels for INT8."""

    def has_enough_channels(node: Node) -> bool:
        output_channels, input_channels = node["weight"].shape[:2]
        return input_channels >= _MIN_CHANNELS and output_channels > _MIN_CHANNELS

    return [node for node in sort_topologically(output) if node.op in ("linear", "conv") and has_enough_channels(node)]


@torch.no_grad()
def quantize_layers(output: Node, input_images: Iterable[np.ndarray]) -> dict[str, QuantizedLayer]:
    """Calibrate the graph `output` on `input_images`, and return its quantized layers by name.

    Only a minimum and a maximum are stored per channel and image, so activations do not accumulate in memory.
    """
    layers = list_quantizable_layers(output)
    channel_ranges: dict[Node, list[Tensor]] = defaultdict(list)

    def observe(node: Node, inputs: list[Tensor], _: Tensor) -> None:
        if node in layers or node.op == "resize":
            x = inputs[0][0] if node.op == "linear" else inputs[0][0].flatten(1).T
            channel_ranges[node].append(torch.stack([x.amin(0), x.amax(0)]))
        if node in layers and (chain := node.match_chain("conv", "concat", "resize")):
            # On a CPU, the layer may read the feature map before it is resized.
            pre_resize_range = channel_ranges[chain[2]][-1]
            channel_ranges[node][-1][:, : pre_resize_range.shape[1]] = pre_resize_range

    program = Program(output)
    for input_image in input_images:
        program(torch.tensor(input_image[None]), observe)
    return {node.name: _quantize_layer(node, torch.stack(channel_ranges[node])) for node in layers}


def _quantize_layer(node: Node, channel_ranges: Tensor) -> QuantizedLayer:
    """Quantize `node`. `channel_ranges` is [images, 2, channels]: each input channel's minimum and maximum."""
    weight, smoothquant_scales = node["weight"], None
    if node.op == "linear":
        activation_absmax = channel_ranges.abs().amax((0, 1))
        weight_absmax = weight.abs().amax(0)
        activation_absmax, weight_absmax = (
            absmax.clamp(min=float(absmax.max()) / 100 + 1e-12) for absmax in (activation_absmax, weight_absmax)
        )
        smoothquant_scales = activation_absmax**_SMOOTHQUANT_ALPHA / weight_absmax ** (1 - _SMOOTHQUANT_ALPHA)
        smoothquant_scales = smoothquant_scales / smoothquant_scales.median()
        weight, channel_ranges = weight * smoothquant_scales, channel_ranges / smoothquant_scales
    input_min, input_max = channel_ranges[:, 0].amin(1).quantile(0.1), channel_ranges[:, 1].amax(1).quantile(0.9)
    quantized_weight, scales = quantize_weight(weight)
    return QuantizedLayer(
        quantized_weight, scales, smoothquant_scales, min(float(input_min), 0.0), max(float(input_max), 1e-2)
    )


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 values and per-output-channel scales for `weight` that cannot saturate on x86 without VNNI.

    Such a CPU sums the products of two adjacent input channels in 16 bits. The usual fix halves every weight, but it
    suffices that each adjacent pair sums to at most 128 in magnitude.
    """
    channels_last = F.pad(weight.movedim(1, -1), (0, weight.shape[1] % 2))
    pair_sums = channels_last[..., 0::2] + channels_last[..., 1::2]
    weight_absmax = torch.maximum(channels_last.abs().flatten(1).amax(1), pair_sums.abs().flatten(1).amax(1))
    scales = (weight_absmax / 127).clamp(min=2**-20).half().float()  # Both targets then store the same scale.
    quantized_weight = (weight / scales.reshape(-1, *[1] * (weight.ndim - 1))).round().clamp(-127, 127)
    return quantized_weight.to(torch.int8), scales
