"""DFST-UNet: Dual-Domain Fusion Swin Transformer U-Net for Image Forgery Localization.

Two Swin encoders process the image and its high frequencies, attention fuses them at each stage, and a Swin-Unet
decoder predicts the mask. Equation numbers refer to the paper.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forgedeploy.errors import UsageError
from forgedeploy.models.filters import Bayar, Hfem, Srm
from forgedeploy.models.network import Network
from forgedeploy.models.swin import (
    PatchExpanding,
    PatchMerging,
    SwinBlock,
    infer_window_configs,
    init_weights,
    pool_tokens,
)
from forgedeploy.utils.validation import validate_range

PATCH_SIZE = 4


@dataclass(frozen=True)
class DfstConfig:
    """The architecture of a DFST-UNet. The field names are stored in checkpoints."""

    size: int = 224
    width: int = 96
    heads: tuple[int, ...] = (3, 6, 12, 24)
    window: int = 7
    cutoff: float = 30.0
    drop_path: float = 0.2
    streams: Literal["both", "rgb", "detail"] = "both"
    filter: Literal["gaussian", "ideal", "srm", "bayar"] = "gaussian"
    fusion: Literal["attention", "add"] = "attention"
    training_keys: int = 0
    """The number of randomly sampled tokens that HAFM attends to during training. 0 selects all tokens."""
    keys: tuple[int, ...] = ()
    """The grid size to which HAFM's keys are average-pooled, per stage. 0 or a missing entry disables pooling."""
    rgb_depths: tuple[int, ...] = ()
    detail_depths: tuple[int, ...] = ()
    decoder_depths: tuple[int, ...] = ()
    """The block count per stage, starting at the highest resolution. A missing entry means 2, as in the paper."""
    narrowed: dict[str, int] = field(default_factory=dict)
    """The branches that `compress` pruned: the hidden width of a `….mlp`, or 0 for a removed `….mlp` or `….attn`."""

    def __post_init__(self) -> None:
        if len(self.heads) < 2 or min(self.size, self.width, self.window, self.cutoff, *self.heads) <= 0:
            raise UsageError(
                "size, width, window, cutoff and heads must be positive, and heads must have at least 2 stages, got "
                f"size={self.size}, width={self.width}, window={self.window}, cutoff={self.cutoff}, heads={self.heads}."
            )
        for name in ("size", "width", "window", "cutoff"):
            validate_range(name, getattr(self, name), 0, 4096)
        validate_range("drop_path", self.drop_path, 0, 0.99)
        validate_range("training_keys", self.training_keys, 0, 2**20)
        if self.size % (size_multiple := PATCH_SIZE * self.window << len(self.heads) - 1):
            raise UsageError(
                f"size must be a multiple of {size_multiple}, so that windows tile every stage, got {self.size}."
            )
        if any((self.width << stage) % head_count for stage, head_count in enumerate(self.heads)):
            raise UsageError(
                f"Each stage's width must be a multiple of its head count, got width={self.width}, heads={self.heads}."
            )
        for name in ("rgb_depths", "detail_depths", "decoder_depths", "keys"):
            if len(values := getattr(self, name)) > len(self.heads) - (name == "decoder_depths"):
                raise UsageError(f"{name} must have at most one entry per stage, got {values}.")
            for value in values:
                validate_range(name, value, 0, 1024)
        if any(grid_size and self.get_resolution(stage) % grid_size for stage, grid_size in enumerate(self.keys)):
            raise UsageError(f"Each entry of keys must be 0 or divide its stage's resolution, got {self.keys}.")

    def get_resolution(self, stage: int) -> int:
        """Return the height and width, in tokens, of the feature map of `stage`."""
        return self.size // PATCH_SIZE >> stage

    def create_blocks(self, stage: int, depths: tuple[int, ...]) -> nn.Sequential:
        """Return the `depths[stage]` Swin blocks of `stage` (equation 7). The drop-path rate increases with `stage`."""
        drop_path_step = self.drop_path / (2 * len(self.heads) - 1)
        block_arguments = self.width << stage, self.heads[stage], self.get_resolution(stage), self.window
        block_indices = range(depths[stage] if stage < len(depths) else 2)
        return nn.Sequential(
            *(
                SwinBlock(*block_arguments, bool(index % 2), drop_path_step * (2 * stage + index % 2))
                for index in block_indices
            )
        )


class PatchEmbedding(nn.Module):
    """Projects each image patch to a normalized token of `width` channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, width, PATCH_SIZE, PATCH_SIZE)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.proj(x).permute(0, 2, 3, 1))


class Encoder(nn.Module):
    """A Swin encoder that returns the feature map of every stage."""

    def __init__(self, config: DfstConfig, depths: tuple[int, ...]) -> None:
        super().__init__()
        stages = range(len(config.heads))
        self.down = nn.ModuleList(
            [PatchEmbedding(config.width), *(PatchMerging(config.width << stage) for stage in stages[:-1])]
        )
        self.stages = nn.ModuleList(config.create_blocks(stage, depths) for stage in stages)

    def forward(self, x: Tensor) -> list[Tensor]:
        return [x := blocks(down(x)) for down, blocks in zip(self.down, self.stages, strict=True)]


class Hafm(nn.Module):
    """Fuses the concatenated streams with global single-head attention (equation 6)."""

    def __init__(self, config: DfstConfig, stage: int) -> None:
        super().__init__()
        width, self.resolution, self.training_keys = (
            config.width << stage,
            config.get_resolution(stage),
            config.training_keys,
        )
        self.keys = (config.keys[stage] if stage < len(config.keys) else 0) or self.resolution
        self.mix = nn.Linear(2 * width, width)
        self.q, self.k, self.v = (nn.Linear(width, width) for _ in range(3))
        self.alpha = nn.Parameter(torch.full((1,), 0.1))
        self.norm = nn.LayerNorm(width)

    def forward(self, rgb: Tensor, detail: Tensor) -> Tensor:
        x = F.gelu(self.mix(torch.cat([rgb, detail], -1)))
        tokens = keys = x.flatten(1, 2)[:, None]
        if self.keys < self.resolution:
            keys = pool_tokens(tokens[:, 0], self.resolution, self.keys)[:, None]
        elif self.training and self.training_keys:
            keys = tokens[:, :, torch.randperm(tokens.shape[2], device=x.device)[: self.training_keys]]
        attended = F.scaled_dot_product_attention(self.q(tokens), self.k(keys), self.v(keys))
        return self.norm(self.alpha * attended.reshape(x.shape) + x)


class Add(nn.Module):
    """Fuses the two streams by element-wise addition."""

    def forward(self, rgb: Tensor, detail: Tensor) -> Tensor:
        return rgb + detail


class DecoderStage(nn.Module):
    """Upsamples a feature map, merges it with the skip connection, and applies Swin blocks."""

    def __init__(self, config: DfstConfig, stage: int) -> None:
        super().__init__()
        width = config.width << stage
        self.up = PatchExpanding(2 * width, width, 2)
        self.join = nn.Linear(2 * width, width)
        self.blocks = config.create_blocks(stage, config.decoder_depths)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.blocks(self.join(torch.cat([self.up(x), skip], -1)))


class DfstUnet(Network):
    """The DFST-UNet network, with one or both encoder streams."""

    config: DfstConfig
    presets: ClassVar = {
        "dfst-unet": DfstConfig(),
        "dfst-unet-small": DfstConfig(size=112, width=32, heads=(1, 2, 4), cutoff=15.0, drop_path=0.0),
    }

    def __init__(self, config: DfstConfig) -> None:
        super().__init__(config)
        stages = range(len(config.heads))
        self.rgb = Encoder(config, config.rgb_depths) if config.streams != "detail" else None
        self.detail = Encoder(config, config.detail_depths) if config.streams != "rgb" else None
        self.filter: Hfem | Srm | Bayar = Hfem(config.size, config.cutoff, config.filter == "ideal")
        if self.detail and config.filter in ("srm", "bayar"):
            self.filter = Srm() if config.filter == "srm" else Bayar()
        self.fuse = nn.ModuleList(
            Hafm(config, stage) if config.fusion == "attention" else Add()
            for stage in (stages if config.streams == "both" else ())
        )
        self.decoder = nn.ModuleList(DecoderStage(config, stage) for stage in stages[:-1])
        self.norm = nn.LayerNorm(config.width)
        self.up = PatchExpanding(config.width, config.width, PATCH_SIZE)
        self.head = nn.Linear(config.width, 1)
        for name, hidden_width in config.narrowed.items():
            block_name, _, branch = name.rpartition(".")
            if not isinstance(module := dict(self.named_modules()).get(block_name), SwinBlock) or branch not in (
                "attn",
                "mlp",
            ):
                raise UsageError(f"Each key of narrowed must name a Swin block's attn or mlp, got {name!r}.")
            module.resize_branch(branch, validate_range(name, hidden_width, 0, 0 if branch == "attn" else 1 << 16))
        self.apply(init_weights)

    @classmethod
    def infer_config(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        streams = [name for name in ("rgb", "detail") if f"{name}.down.0.proj.weight" in shapes]
        stages = range(sum(name.startswith(f"{streams[0]}.down.") and name.endswith("norm.weight") for name in shapes))
        window_configs = infer_window_configs(shapes)
        prefix_templates = {"rgb": "rgb.stages.{}.", "detail": "detail.stages.{}.", "decoder": "decoder.{}.blocks."}

        def list_window_configs(*components: str, stage: int) -> list[tuple[int, int]]:
            prefixes = tuple(prefix_templates[component].format(stage) for component in components)
            return [window_config for name, window_config in window_configs.items() if name.startswith(prefixes)]

        config: dict[str, Any] = {
            "width": shapes[f"{streams[0]}.down.0.proj.weight"][0],
            "heads": tuple(
                max((head_count for _, head_count in list_window_configs(*prefix_templates, stage=stage)), default=1)
                for stage in stages
            ),
            "window": max(window for window, _ in window_configs.values()),
            "streams": "both" if len(streams) == 2 else streams[0],
        }
        for component in (*streams, "decoder"):
            depths = tuple(
                len(list_window_configs(component, stage=stage))
                for stage in stages[: len(stages) - (component == "decoder")]
            )
            config |= {f"{component}_depths": depths} if set(depths) != {2} else {}
        if len(streams) == 2 and not any(name.startswith("fuse.") for name in shapes):
            config["fusion"] = "add"
        return config | ({"filter": "bayar"} if any(name.startswith("filter.") for name in shapes) else {})

    def forward(self, x: Tensor) -> Tensor:
        rgb = self.rgb(x) if self.rgb else []
        detail = self.detail(self.filter(x)) if self.detail else []
        skips = [fusion(rgb[stage], detail[stage]) for stage, fusion in enumerate(self.fuse)] or rgb or detail
        x = skips[-1]
        for stage in reversed(range(len(self.decoder))):
            x = self.decoder[stage](x, skips[stage])
        return self.head(self.up(self.norm(x))).permute(0, 3, 1, 2)

    def load_pretrained(self, source: str) -> None:
        """Load timm's Swin weights from `source` into both encoders and the decoder's blocks."""
        from forgedeploy.models.pretrained import SwinWeights

        weights = SwinWeights(source)
        for encoder in filter(None, (self.rgb, self.detail)):
            for stage, (down, blocks) in enumerate(zip(encoder.down, encoder.stages, strict=True)):
                weights.load_downsampling(down, stage)
                weights.load_blocks(blocks, stage)
        for stage, decoder in enumerate(self.decoder):
            weights.load_blocks(decoder.get_submodule("blocks"), stage)
