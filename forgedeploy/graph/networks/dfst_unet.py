"""Lowering of `models.dfst_unet`. Each function mirrors the evaluation-mode `forward` of one module."""

import torch
from torch import nn

from forgedeploy.graph.networks.layers import Lowering
from forgedeploy.graph.node import Node
from forgedeploy.models.dfst_unet import PATCH_SIZE, Add, DecoderStage, DfstUnet, Encoder, Hafm, PatchEmbedding
from forgedeploy.models.filters import Hfem, Residual
from forgedeploy.models.swin import PatchMerging


def lower_dfst_unet(lowering: Lowering, x: Node, network: DfstUnet) -> Node:
    """Append `network` to the normalized image `x`, and return the logits."""
    resolution, filtered = network.config.get_resolution(0), _lower_filter(lowering, x, network)
    rgb = _lower_encoder(lowering, x, network.rgb, resolution) if network.rgb else []
    detail = _lower_encoder(lowering, filtered, network.detail, resolution) if network.detail else []
    fused = [_lower_fusion(lowering, rgb[stage], detail[stage], fusion) for stage, fusion in enumerate(network.fuse)]
    skips = fused or rgb or detail
    x = skips[-1]
    for stage, decoder in reversed(list(enumerate(network.decoder))):
        assert isinstance(decoder, DecoderStage)
        x = _lower_decoder_stage(lowering, x, skips[stage], decoder, network.config.get_resolution(stage + 1))
    x = lowering.lower_expansion(lowering.lower_layer_norm(x, network.norm), network.up)
    x = lowering.lower_linear(x, network.head).append_op("reshape_tokens", "head.regroup", width=PATCH_SIZE**2)
    return x.append_op("pixel_shuffle", "logits", resolution=resolution, factor=PATCH_SIZE)


def _lower_filter(lowering: Lowering, x: Node, network: DfstUnet) -> Node:
    if isinstance(layer := network.filter, Hfem):
        name = lowering.get_name(layer, Hfem)
        return x.append_op("high_pass", name, cutoff=layer.cutoff, ideal=layer.ideal, size=network.config.size)
    name = lowering.get_name(layer, Residual)
    return x.append_op(
        "conv",
        name,
        weight=layer.get_kernel(),
        bias=torch.zeros(3),
        stride=1,
        padding=(2, 2),
        dilation=(1, 1),
        groups=1,
    )


def _lower_encoder(lowering: Lowering, x: Node, encoder: Encoder, resolution: int) -> list[Node]:
    """Append `encoder`, whose first stage has `resolution`, to `x`, and return the output of every stage."""
    features = []
    for down, blocks in zip(encoder.down, encoder.stages, strict=True):
        if isinstance(down, PatchMerging):
            x, resolution = lowering.lower_patch_merging(x, down, resolution), resolution // 2
        else:
            name = lowering.get_name(down, PatchEmbedding)
            assert isinstance(down, PatchEmbedding)
            x = lowering.lower_conv(x, down.proj).append_op("flatten_to_tokens", f"{name}.tokens")
            x = lowering.lower_layer_norm(x, down.norm)
        features.append(x := lowering.lower_blocks(x, blocks))
    return features


def _lower_fusion(lowering: Lowering, rgb: Node, detail: Node, fusion: nn.Module) -> Node:
    if not isinstance(fusion, Hafm):
        return rgb.append_op("add", lowering.get_name(fusion, Add), detail)
    name = lowering.get_name(fusion, Hafm)
    x = lowering.lower_linear(rgb.append_op("concat", f"{name}.concat", detail, axis=2), fusion.mix)
    x = keys = x.append_op("gelu", f"{name}.gelu")
    if fusion.keys < fusion.resolution:
        keys = x.append_op("pool_tokens", f"{name}.keys", resolution=fusion.resolution, grid_size=fusion.keys)
    q = lowering.lower_linear(x, fusion.q, torch.tensor([fusion.q.out_features**-0.5]))
    k, v = (lowering.lower_linear(keys, projection) for projection in (fusion.k, fusion.v))
    y = q.append_op("attention", f"{name}.attention", k, v)
    y = y.append_op("scale", f"{name}.alpha", factor=fusion.alpha.data)
    return lowering.lower_layer_norm(x.append_op("add", f"{name}.add", y), fusion.norm)


def _lower_decoder_stage(lowering: Lowering, x: Node, skip: Node, decoder: DecoderStage, resolution: int) -> Node:
    """Append `decoder` to `x`, whose feature map has `resolution`, and to the skip connection `skip`."""
    name = lowering.get_name(decoder, DecoderStage)
    x = lowering.lower_patch_expanding(x, decoder.up, resolution).append_op("concat", f"{name}.concat", skip, axis=2)
    return lowering.lower_blocks(lowering.lower_linear(x, decoder.join), decoder.blocks)
