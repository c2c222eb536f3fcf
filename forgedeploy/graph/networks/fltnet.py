"""Lowering of `models.fltnet`. Each function mirrors the evaluation-mode `forward` of one module."""

import math

from forgedeploy.graph.networks.layers import Lowering
from forgedeploy.graph.node import Node
from forgedeploy.models.fltnet import DecoderBlock, FltNet, Transformer


def lower_fltnet(lowering: Lowering, x: Node, network: FltNet) -> Node:
    """Append `network` to the normalized image `x`, and return the logits."""
    skip1 = lowering.lower_conv(x, network.conv1).append_op("relu", "relu1").append_op("max_pool", "pool1")
    skip2 = lowering.lower_conv(skip1, network.conv2).append_op("relu", "relu2")
    skip3 = lowering.lower_conv(skip2, network.conv3).append_op("relu", "relu3")
    x, size = skip3.append_op("max_pool", "pool3"), network.config.size
    if network.transformer:
        x = _lower_transformer(lowering, x, network.transformer)
    for block, skip, stride in zip(network.decoder, (skip3, skip2, skip1), (16, 8, 4), strict=True):
        assert isinstance(block, DecoderBlock)
        x = _lower_decoder_block(lowering, x, skip, block, math.ceil(size / stride))
    x = lowering.lower_conv(x, network.head).append_op("resize", "half", resolution=size // 2)
    return x.append_op("resize", "logits", resolution=size)


def _lower_transformer(lowering: Lowering, x: Node, transformer: Transformer) -> Node:
    name = lowering.get_name(transformer, Transformer)
    x = lowering.lower_linear(x.append_op("flatten_to_tokens", f"{name}.tokens"), transformer.embed)
    x = x.append_op("shift", f"{name}.position", offset=transformer.position.data.flatten(0, 1))
    x = lowering.lower_blocks(x, transformer.blocks)
    return x.append_op("unflatten_to_map", f"{name}.maps", resolution=len(transformer.position))


def _lower_decoder_block(lowering: Lowering, x: Node, skip: Node, block: DecoderBlock, resolution: int) -> Node:
    """Append `block` to `x` and to the skip connection `skip`, whose feature map has `resolution`."""
    name = lowering.get_name(block, DecoderBlock)
    x = x.append_op("resize", f"{name}.resize", resolution=resolution)
    x = lowering.lower_conv(x.append_op("concat", f"{name}.concat", skip, axis=1), block.conv)
    return lowering.lower_batch_norm(x, block.norm).append_op("relu", f"{name}.relu")
