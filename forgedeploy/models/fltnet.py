"""FLTNet (Sharma, Singh and Garg, 2025): a convolutional U-Net with Swin attention in its bottleneck.

docs/models.md lists the choices made where the paper is unspecific.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forgedeploy.errors import UsageError
from forgedeploy.models.network import Network
from forgedeploy.models.swin import SwinBlock, infer_window_configs, init_weights
from forgedeploy.utils.validation import validate_range


@dataclass(frozen=True)
class FltConfig:
    """The architecture of an FLTNet. The field names are stored in checkpoints."""

    size: int = 300
    widths: tuple[int, ...] = (64, 128, 256)
    heads: int = 8
    window: int = 5
    attention: Literal["shifted", "window", "global", "none"] = "shifted"

    def __post_init__(self) -> None:
        if len(self.widths) != 3 or min(self.size, self.heads, self.window, *self.widths) <= 0:
            raise UsageError(
                "size, heads, window and widths must be positive, and widths must have 3 entries, got "
                f"size={self.size}, heads={self.heads}, window={self.window}, widths={self.widths}."
            )
        validate_range("The maximum of size and widths", max(self.size, *self.widths), 1, 4096)
        if self.size % 4 or self.bottleneck_resolution % self.window or self.widths[-1] % self.heads:
            raise UsageError(
                "size must be a multiple of 4, size / 32 (rounded up) a multiple of window, "
                "and the last width a multiple of heads, got "
                f"size={self.size}, window={self.window}, widths={self.widths}, heads={self.heads}."
            )

    @property
    def bottleneck_resolution(self) -> int:
        """The height and width of the transformer's input feature map."""
        return math.ceil(self.size / 32)


def upsample(x: Tensor, resolution: int) -> Tensor:
    """Resize the feature map `x` bilinearly to `resolution` × `resolution`."""
    return F.interpolate(x, (resolution, resolution), mode="bilinear")


class Transformer(nn.Module):
    """The bottleneck: a linear embedding, a position embedding and two Swin blocks (equations 2, 4 and 5)."""

    def __init__(self, config: FltConfig) -> None:
        super().__init__()
        width, resolution = config.widths[-1], config.bottleneck_resolution
        window = resolution if config.attention == "global" else config.window
        self.embed = nn.Linear(width, width)
        self.position = nn.Parameter(torch.randn(resolution, resolution, width) * 0.02)
        self.blocks = nn.Sequential(
            SwinBlock(width, config.heads, resolution, window, shifted=False),
            SwinBlock(width, config.heads, resolution, window, shifted=config.attention == "shifted"),
        )
        self.apply(init_weights)

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(self.embed(x.permute(0, 2, 3, 1)) + self.position).permute(0, 3, 1, 2)


class DecoderBlock(nn.Module):
    """Upsamples a feature map, concatenates the skip connection, and applies convolution, BatchNorm and ReLU."""

    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(input_width + width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return F.relu(self.norm(self.conv(torch.cat([upsample(x, skip.shape[-1]), skip], 1))))


class FltNet(Network):
    """The FLTNet network, with an optional transformer bottleneck."""

    config: FltConfig
    presets: ClassVar = {
        "fltnet": FltConfig(),
        "fltnet-small": FltConfig(size=128, widths=(16, 32, 64), heads=2, window=2),
    }

    def __init__(self, config: FltConfig) -> None:
        super().__init__(config)
        width1, width2, width3 = config.widths
        self.conv1 = nn.Conv2d(3, width1, 3, stride=2, padding=1)
        self.conv2 = nn.Conv2d(width1, width2, 3, stride=2, padding=1)
        self.conv3 = nn.Conv2d(width2, width3, 3, stride=2, padding=1)
        self.transformer = Transformer(config) if config.attention != "none" else None
        self.decoder = nn.ModuleList(
            [DecoderBlock(width3, width3), DecoderBlock(width3, width2), DecoderBlock(width2, width1)]
        )
        self.head = nn.Conv2d(width1, 1, 1)

    @classmethod
    def infer_config(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        config: dict[str, Any] = {"widths": tuple(shapes[f"conv{stage}.weight"][0] for stage in (1, 2, 3))}
        if "transformer.position" not in shapes:
            return config | {"attention": "none", "heads": 1, "window": 1}
        resolution, (window, head_count) = (
            shapes["transformer.position"][0],
            infer_window_configs(shapes)["transformer.blocks.0"],
        )
        size = next(
            (preset.size for preset in cls.presets.values() if preset.bottleneck_resolution == resolution),
            32 * resolution,
        )
        return config | {"size": size, "window": window, "heads": head_count}

    def forward(self, x: Tensor) -> Tensor:
        skip1 = F.max_pool2d(F.relu(self.conv1(x)), 2, ceil_mode=True)
        skip2 = F.relu(self.conv2(skip1))
        skip3 = F.relu(self.conv3(skip2))
        x = F.max_pool2d(skip3, 2, ceil_mode=True)
        if self.transformer:
            x = self.transformer(x)
        for block, skip in zip(self.decoder, (skip3, skip2, skip1), strict=True):
            x = block(x, skip)
        # The paper upsamples before the 1×1 convolution. The two commute, and this order avoids
        # a full-resolution map of 64 channels.
        return upsample(upsample(self.head(x), self.config.size // 2), self.config.size)
