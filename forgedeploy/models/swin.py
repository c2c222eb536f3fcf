"""The Swin Transformer layers that both networks use (Liu et al., 2021, arXiv:2103.14030).

Feature maps are channels-last: [batch, height, width, channels].
"""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MASKED_SCORE = -100.0
"""The value added to the attention score of two tokens that are adjacent only because of the cyclic shift."""


def window_partition(x: Tensor, window_size: int) -> Tensor:
    """Split `x` [batch, resolution, resolution, channels] into [batch, window_count, window_size², channels]."""
    _, resolution, _, channels = x.shape
    windows_per_row = resolution // window_size
    x = x.reshape(-1, windows_per_row, window_size, windows_per_row, window_size, channels).transpose(2, 3)
    return x.reshape(-1, windows_per_row * windows_per_row, window_size * window_size, channels)


def unpartition_windows(x: Tensor, window_size: int, resolution: int) -> Tensor:
    """Merge `x` [batch, window_count, window_size², channels] into [batch, resolution, resolution, channels]."""
    windows_per_row, channels = resolution // window_size, x.shape[-1]
    x = x.reshape(-1, windows_per_row, windows_per_row, window_size, window_size, channels).transpose(2, 3)
    return x.reshape(-1, resolution, resolution, channels)


def get_relative_position_index(window_size: int) -> Tensor:
    """Return the row of the position bias table for each pair of tokens, as [window_size², window_size²]."""
    coordinates = torch.cartesian_prod(torch.arange(window_size), torch.arange(window_size))
    offset = coordinates[:, None] - coordinates[None] + window_size - 1
    return offset[..., 0] * (2 * window_size - 1) + offset[..., 1]


def create_shift_mask(resolution: int, window_size: int, shift: int) -> Tensor:
    """Return the attention mask [window_count, 1, window_size², window_size²] for a cyclic `shift`.

    It is `MASKED_SCORE` between tokens that wrapped around and tokens that did not, and 0 elsewhere.
    """
    wrapped = (torch.arange(resolution) >= resolution - shift).long()
    region = window_partition((2 * wrapped[:, None] + wrapped[None])[None, :, :, None], window_size)[0]
    return (region != region.transpose(1, 2))[:, None] * MASKED_SCORE


def infer_window_configs(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, int]]:
    """Return (window_size, head_count) by block name, inferred from a state dict's tensor `shapes`."""
    suffix = ".attn.relative_position_bias_table"
    table_shapes = {name.removesuffix(suffix): shape for name, shape in shapes.items() if name.endswith(suffix)}
    return {
        block: ((math.isqrt(row_count) + 1) // 2, head_count) for block, (row_count, head_count) in table_shapes.items()
    }


class WindowAttention(nn.Module):
    """Window multi-head self-attention: W-MSA, or SW-MSA if `shift` is not zero."""

    index: Tensor
    mask: Tensor

    def __init__(self, width: int, head_count: int, resolution: int, window_size: int, shift: int) -> None:
        super().__init__()
        self.heads, self.resolution, self.window, self.shift = head_count, resolution, window_size, shift
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.relative_position_bias_table = nn.Parameter(torch.zeros((2 * window_size - 1) ** 2, head_count))
        with torch.device("cpu"):  # Materialize the buffers even when the module is built on the meta device.
            self.register_buffer("index", get_relative_position_index(window_size), persistent=False)
            self.register_buffer("mask", create_shift_mask(resolution, window_size, shift), persistent=False)

    def get_attention_bias(self) -> Tensor:
        """Return position bias plus shift mask, as [window_count or 1, head_count, window_size², window_size²]."""
        bias = self.relative_position_bias_table[self.index].permute(2, 0, 1)[None]
        return bias + self.mask if self.shift else bias

    def forward(self, x: Tensor) -> Tensor:
        if self.shift:
            x = x.roll((-self.shift, -self.shift), (1, 2))
        qkv = self.qkv(window_partition(x, self.window)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(3, 0, 1, 4, 2, 5).contiguous()
        scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)
        x = (scores + self.get_attention_bias().to(scores.dtype)).softmax(-1) @ v
        x = unpartition_windows(self.proj(x.transpose(2, 3).flatten(3)), self.window, self.resolution)
        return x.roll((self.shift, self.shift), (1, 2)) if self.shift else x


class Mlp(nn.Module):
    """Two linear layers with a GELU between them."""

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden_width)
        self.fc2 = nn.Linear(hidden_width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class SwinBlock(nn.Module):
    """A pre-norm transformer block with an attention branch and an MLP branch, either of which can be pruned."""

    def __init__(
        self, width: int, head_count: int, resolution: int, window_size: int, shifted: bool, drop_path: float = 0.0
    ) -> None:
        super().__init__()
        self.width, self.resolution, self.drop_path = width, resolution, drop_path
        self.norm1: nn.LayerNorm | None = nn.LayerNorm(width)
        self.attn: WindowAttention | None = WindowAttention(
            width, head_count, resolution, window_size, window_size // 2 if shifted and resolution > window_size else 0
        )
        self.norm2: nn.LayerNorm | None = nn.LayerNorm(width)
        self.mlp: Mlp | None = Mlp(width, 4 * width)

    def _apply_drop_path(self, branch_output: Tensor) -> Tensor:
        if not (self.training and self.drop_path):
            return branch_output
        return branch_output * F.dropout(branch_output.new_ones(len(branch_output), 1, 1, 1), self.drop_path)

    def forward(self, x: Tensor) -> Tensor:
        for norm, branch in ((self.norm1, self.attn), (self.norm2, self.mlp)):
            x = x + self._apply_drop_path(branch(norm(x))) if norm and branch else x
        return x

    def resize_branch(self, branch: str, hidden_width: int) -> None:
        """Remove `branch` if it is "attn". Reinitialize "mlp" with `hidden_width` units, or remove it if that is 0."""
        if branch == "attn":
            self.norm1 = self.attn = None
        elif hidden_width and self.mlp:
            self.mlp = Mlp(self.mlp.fc1.in_features, hidden_width)
        else:
            self.norm2 = self.mlp = None


def space_to_depth(x: Tensor) -> Tensor:
    """Rearrange `x` [batch, n, n, c] to [batch, n/2, n/2, 4c], in the column-major order that Swin's weights expect."""
    return x.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(0, 1, 3, 4, 2, 5).flatten(3)


def depth_to_space(x: Tensor, factor: int) -> Tensor:
    """Rearrange `x` [batch, n, n, factor²·c] to [batch, factor·n, factor·n, c]."""
    return x.unflatten(3, (factor, factor, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


def pool_tokens(x: Tensor, resolution: int, grid_size: int) -> Tensor:
    """Average-pool `x` [batch, resolution², channels] to [batch, grid_size², channels]."""
    return (
        x.reshape(len(x), grid_size, resolution // grid_size, grid_size, resolution // grid_size, -1)
        .mean((2, 4))
        .flatten(1, 2)
    )


class PatchMerging(nn.Module):
    """Swin's downsampling layer, which halves the resolution and doubles the width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.reduction(self.norm(space_to_depth(x)))


class PatchExpanding(nn.Module):
    """Swin-Unet's upsampling layer (Cao et al., 2021, arXiv:2105.05537)."""

    def __init__(self, width: int, out_width: int, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.expand = nn.Linear(width, factor * factor * out_width, bias=False)
        self.norm = nn.LayerNorm(out_width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(depth_to_space(self.expand(x), self.factor))


@torch.no_grad()
def init_weights(module: nn.Module) -> None:
    """Initialize the weights of `module`. This relies on `Module.apply` visiting children first."""
    if isinstance(module, nn.Linear):
        module.weight.normal_(std=0.02)
        if module.bias is not None:
            module.bias.zero_()
    elif isinstance(module, WindowAttention):
        module.relative_position_bias_table.normal_(std=0.02)
    elif isinstance(module, PatchExpanding):
        # Initialize as nearest-neighbor upsampling to avoid checkerboard artifacts.
        sub_pixels = module.expand.weight.unflatten(0, (module.factor**2, -1))
        sub_pixels[1:] = sub_pixels[0]
