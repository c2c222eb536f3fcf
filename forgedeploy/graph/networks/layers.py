"""Lowering of the layer types that the networks share.

Roll and window partition become one permutation, position bias and shift mask become one constant, and each attention
scale is folded into the query weights. A layer setting that the graph cannot represent raises `UsageError`.
"""

import torch
from torch import Tensor, nn

from forgedeploy.errors import UsageError
from forgedeploy.graph.node import Node
from forgedeploy.models import swin


def _make_index_grid(resolution: int) -> Tensor:
    """Return token indices [1, resolution, resolution, 1]. Rearranging them yields the equivalent permutation."""
    return torch.arange(resolution * resolution).reshape(1, resolution, resolution, 1)


def _get_affine_parameters(layer: nn.LayerNorm | nn.BatchNorm2d, width: int) -> tuple[Tensor, Tensor]:
    """Return the weight and bias [width] of `layer`, with ones and zeros for those that it lacks."""
    return (
        torch.ones(width) if layer.weight is None else layer.weight.data,
        torch.zeros(width) if layer.bias is None else layer.bias.data,
    )


class Lowering:
    """Lowers the layers of `network`.

    Each `lower_*` method appends the operations of a layer to the node `x` and returns the last new node.
    """

    def __init__(self, network: nn.Module) -> None:
        self._module_names = {module: name for name, module in network.named_modules()}
        for module in self._module_names:
            if module._forward_hooks or module._forward_pre_hooks:
                raise self._make_unsupported_error(module, "it has a forward hook. Remove the hook")

    def _make_unsupported_error(self, module: nn.Module, reason: str) -> UsageError:
        return UsageError(f"Cannot export {self._module_names[module] or 'the network'}: {reason}.")

    def get_name(self, module: nn.Module, layer_type: type[nn.Module]) -> str:
        """Return the name of `module` in the network. Raise `UsageError` unless it has `layer_type`'s `forward`."""
        if type(module).forward is not layer_type.forward:
            raise self._make_unsupported_error(
                module, f"{type(module).__name__} has its own forward. Use {layer_type.__name__}, or write its lowering"
            )
        return self._module_names[module]

    def lower_linear(self, x: Node, layer: nn.Linear, output_scale: Tensor | None = None) -> Node:
        """Append `layer` to `x`, with `output_scale`, [out_features] or [1], folded into its weight and bias."""
        name = self.get_name(layer, nn.Linear)
        weight, bias = layer.weight.data, None if layer.bias is None else layer.bias.data
        if output_scale is not None:
            weight, bias = weight * output_scale[:, None], None if bias is None else bias * output_scale
        return x.append_op("linear", name, weight=weight, bias=bias)

    def lower_layer_norm(self, x: Node, layer: nn.LayerNorm) -> Node:
        """Append `layer`, which must normalize only the last axis, to `x`."""
        name = self.get_name(layer, nn.LayerNorm)
        if len(layer.normalized_shape) != 1:
            raise self._make_unsupported_error(
                layer, f"normalized_shape is {layer.normalized_shape}. Normalize only the last axis"
            )
        weight, bias = _get_affine_parameters(layer, layer.normalized_shape[0])
        return x.append_op("layer_norm", name, weight=weight, bias=bias, eps=layer.eps)

    def lower_batch_norm(self, x: Node, layer: nn.BatchNorm2d) -> Node:
        """Append `layer` to `x` as a scale and a shift computed from its running statistics."""
        name = self.get_name(layer, nn.BatchNorm2d)
        if layer.running_mean is None or layer.running_var is None:
            raise self._make_unsupported_error(layer, "track_running_stats is False. Set it to True")
        weight, bias = _get_affine_parameters(layer, layer.num_features)
        factor = weight / (layer.running_var + layer.eps).sqrt()
        x = x.append_op("scale", f"{name}.scale", factor=factor[:, None, None])
        return x.append_op("shift", f"{name}.shift", offset=(bias - layer.running_mean * factor)[:, None, None])

    def lower_conv(self, x: Node, layer: nn.Conv2d) -> Node:
        """Append `layer` to `x`. It must pad symmetrically with zeros, and keep a square feature map square."""
        name = self.get_name(layer, nn.Conv2d)
        if layer.padding_mode != "zeros":
            raise self._make_unsupported_error(layer, f"padding_mode is {layer.padding_mode!r}. Use 'zeros'")
        extents = [dilation * (size - 1) for dilation, size in zip(layer.dilation, layer.kernel_size, strict=True)]
        if layer.padding == "same" and any(extent % 2 for extent in extents):
            raise self._make_unsupported_error(
                layer, f"padding='same' is asymmetric for kernel_size={layer.kernel_size}. Use an odd kernel_size"
            )
        if isinstance(padding := layer.padding, str):
            padding = tuple(extent // 2 if layer.padding == "same" else 0 for extent in extents)
        if layer.stride[0] != layer.stride[1] or extents[0] - 2 * padding[0] != extents[1] - 2 * padding[1]:
            raise self._make_unsupported_error(
                layer, f"the output of {layer} is not square. Use one stride, and a padding that matches the kernel"
            )
        return x.append_op(
            "conv",
            name,
            weight=layer.weight.data,
            bias=torch.zeros(layer.out_channels) if layer.bias is None else layer.bias.data,
            stride=layer.stride[0],
            padding=padding,
            dilation=layer.dilation,
            groups=layer.groups,
        )

    def lower_blocks(self, x: Node, blocks: nn.Module) -> Node:
        """Append each `SwinBlock` in `blocks` to `x`, skipping pruned branches."""
        for block in blocks.children():
            name = self.get_name(block, swin.SwinBlock)
            assert isinstance(block, swin.SwinBlock)
            if block.attn and block.norm1:
                y = self._lower_window_attention(self.lower_layer_norm(x, block.norm1), block.attn)
                x = x.append_op("add", f"{name}.add1", y)
            if block.mlp and block.norm2:
                self.get_name(block.mlp, swin.Mlp)
                y = self.lower_linear(self.lower_layer_norm(x, block.norm2), block.mlp.fc1)
                y = self.lower_linear(y.append_op("gelu", f"{name}.gelu"), block.mlp.fc2)
                x = x.append_op("add", f"{name}.add2", y)
        return x

    def _lower_window_attention(self, x: Node, attention: swin.WindowAttention) -> Node:
        name, width = self.get_name(attention, swin.WindowAttention), attention.proj.in_features
        output_scale = torch.ones(3 * width)
        output_scale[:width] = (width // attention.heads) ** -0.5
        indices = _make_index_grid(attention.resolution).roll((-attention.shift, -attention.shift), (1, 2))
        windows = swin.window_partition(indices, attention.window)[0]
        bias = attention.get_attention_bias().expand(len(windows), -1, -1, -1).contiguous()
        x = self.lower_linear(x, attention.qkv, output_scale)
        x = x.append_op("window_attention", name, bias=bias, order=windows.flatten())
        return self.lower_linear(x, attention.proj)

    def lower_expansion(self, x: Node, layer: swin.PatchExpanding) -> Node:
        """Append `layer` to `x` without the pixel shuffle, so that the sub-pixels of each token are consecutive."""
        name, width = self.get_name(layer, swin.PatchExpanding), layer.expand.out_features // layer.factor**2
        x = self.lower_linear(x, layer.expand).append_op("reshape_tokens", f"{name}.regroup", width=width)
        return self.lower_layer_norm(x, layer.norm)

    def lower_patch_expanding(self, x: Node, layer: swin.PatchExpanding, resolution: int) -> Node:
        """Append `layer` to `x`, multiplying the feature map's `resolution` by `layer.factor`."""
        sub_pixels = _make_index_grid(layer.factor * resolution).reshape(1, resolution, resolution, -1)
        indices = swin.depth_to_space(sub_pixels, layer.factor).flatten()
        name = self.get_name(layer, swin.PatchExpanding)
        return self.lower_expansion(x, layer).append_op("gather", f"{name}.gather", indices=indices)

    def lower_patch_merging(self, x: Node, layer: swin.PatchMerging, resolution: int) -> Node:
        """Append `layer` to `x`, halving the feature map's `resolution`."""
        name = self.get_name(layer, swin.PatchMerging)
        x = x.append_op("gather", f"{name}.gather", indices=swin.space_to_depth(_make_index_grid(resolution)).flatten())
        x = x.append_op("reshape_tokens", f"{name}.regroup", width=layer.reduction.in_features)
        return self.lower_linear(self.lower_layer_norm(x, layer.norm), layer.reduction)
