"""Reference implementations of the graph operations, in plain PyTorch.

Tokens have the shape [batch, token_count, channels], and feature maps [batch, channels, resolution, resolution].
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from forgedeploy.models import swin
from forgedeploy.models.filters import Hfem
from forgedeploy.models.fltnet import upsample

MAX_FUSED_HEAD_DIM = 256
"""The largest head dimension for which TensorRT computes attention in a single kernel."""


def normalize_input(input_batch: Tensor, scale: Tensor, shift: Tensor, bgr: bool) -> Tensor:
    """Convert uint8 RGB `input_batch` [batch, size, size, 3] to a feature map, and apply `scale` and `shift`.

    `bgr` reverses the channel order first.
    """
    return (input_batch.flip(-1) if bgr else input_batch).permute(0, 3, 1, 2) * scale + shift


def high_pass(
    x: Tensor, size: int, cutoff: float, ideal: bool, left: Tensor | None = None, right: Tensor | None = None
) -> Tensor:
    """Apply HFEM to `x` by FFT, or with the matrices `left` and `right` from `decompose_high_pass` if they are set."""
    if left is None or right is None:
        return Hfem(size, cutoff, ideal).to(x.device)(x)
    return x - left @ (x @ right).reshape(len(x), 3, -1, size)


def conv(
    x: Tensor, weight: Tensor, bias: Tensor, stride: int, padding: Sequence[int], dilation: Sequence[int], groups: int
) -> Tensor:
    """Apply a zero-padded convolution to `x`. `padding` and `dilation` are (height, width)."""
    return F.conv2d(x, weight, bias, stride, padding, dilation, groups)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a linear layer to `x`. If `weight` and `bias` have a leading branch axis, apply one layer per branch."""
    if weight.ndim == 3 and bias is not None:
        return torch.baddbmm(bias[:, None], x.reshape(len(weight), -1, x.shape[2]), weight.mT).reshape(*x.shape[:2], -1)
    return F.linear(x, weight, bias)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def scale(x: Tensor, factor: Tensor) -> Tensor:
    return x * factor


def shift(x: Tensor, offset: Tensor) -> Tensor:
    return x + offset


def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


def add_broadcast(x: Tensor, token: Tensor) -> Tensor:
    """Add `token` [batch, 1, channels] to every token of `x`."""
    return x + token


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x)


def relu(x: Tensor) -> Tensor:
    return F.relu(x)


def max_pool(x: Tensor) -> Tensor:
    """Apply 2×2 max pooling to `x`, rounding the output size up."""
    return F.max_pool2d(x, 2, ceil_mode=True)


def resize(x: Tensor, resolution: int) -> Tensor:
    """Resize the feature map `x` bilinearly to `resolution` × `resolution`."""
    return upsample(x, resolution)


def get_resize_matrix(input_size: int, output_size: int) -> Tensor:
    """Return the [input_size, output_size] matrix that applies `resize` along one axis."""
    return F.interpolate(torch.eye(input_size)[None], output_size, mode="linear")[0]


def get_tap_resize_matrix(input_size: int, output_size: int) -> Tensor:
    """Return [output_size, input_size, 3]: `resize` along one axis, shifted for each tap of a padded 3-tap kernel."""
    return F.pad(get_resize_matrix(input_size, output_size), (1, 1)).unfold(1, 3, 1).transpose(0, 1)


def resize_and_sum_taps(x: Tensor, resolution: int) -> Tensor:
    """Resize each tap of a 3×3 kernel in `x` to `resolution`, shift it by its kernel offset, and return the sum.

    The channels of `x` are ordered as [column, row, channel].
    """
    taps = get_tap_resize_matrix(x.shape[-1], resolution).to(x)
    return torch.einsum("bjicyx,Xxj,Yyi->bcYX", x.unflatten(1, (3, 3, -1)), taps, taps)


def concat(x: Tensor, y: Tensor, axis: int) -> Tensor:
    return torch.cat([x, y], axis)


def flatten_to_tokens(x: Tensor) -> Tensor:
    """Convert the feature map `x` to tokens."""
    return x.flatten(2).transpose(1, 2).contiguous()


def extract_patches(x: Tensor, patch_size: int) -> Tensor:
    """Convert the feature map `x` to one token per non-overlapping `patch_size` × `patch_size` patch."""
    return F.unfold(x, patch_size, stride=patch_size).transpose(1, 2)


def unflatten_to_map(x: Tensor, resolution: int) -> Tensor:
    """Convert the tokens `x` to a `resolution` × `resolution` feature map."""
    return x.transpose(1, 2).unflatten(2, (resolution, resolution))


def gather(x: Tensor, indices: Tensor) -> Tensor:
    """Return the tokens of `x` at `indices`."""
    return x.index_select(1, indices)


def reshape_tokens(x: Tensor, width: int) -> Tensor:
    """Merge adjacent tokens of `x`, or split each token, so that every token has `width` channels."""
    return x.reshape(len(x), -1, width)


def apply_branch_affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Scale and shift each of the two encoder branches batched in `x` by its row of `weight` and `bias`."""
    return torch.addcmul(bias[:, None], x.reshape(2, -1, x.shape[2]), weight[:, None]).reshape(x.shape)


def select_branch(x: Tensor, index: int) -> Tensor:
    """Return half `index` of the batch `x`, which holds two encoder branches."""
    return x.chunk(2)[index]


def window_attention(qkv: Tensor, bias: Tensor, order: Tensor | None) -> Tensor:
    """Apply attention within consecutive windows of the tokens, permuted by `order` unless it is None.

    `qkv` is [batch, token_count, 3·head_count·head_dim] with the scale folded into q. `bias` is [window_count,
    head_count, window_tokens, window_tokens], with a leading axis if the batch holds several encoder branches. The
    result is in the input's token order.
    """
    window_count, head_count, window_tokens, _ = bias.shape[-4:]
    bias = bias.reshape(-1, 1, window_count, head_count, window_tokens, window_tokens)
    x = qkv if order is None else qkv.index_select(1, order)
    q, k, v = x.reshape(len(bias), len(x) // len(bias), window_count, window_tokens, 3, head_count, -1).permute(
        4, 0, 1, 2, 5, 3, 6
    )
    x = ((q @ k.transpose(-1, -2) + bias).softmax(-1) @ v).transpose(3, 4).reshape(*qkv.shape[:2], -1)
    return x if order is None else x.index_select(1, order.argsort())


def pool_tokens(x: Tensor, resolution: int, grid_size: int) -> Tensor:
    """Average-pool the `resolution`² tokens of `x` to `grid_size`² tokens."""
    return swin.pool_tokens(x, resolution, grid_size)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Apply global single-head attention. The scale must already be folded into `q`."""
    return F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None], scale=1.0)[:, 0]


def divide_by_rms(projection: Tensor, norm_input: Tensor, bias: Tensor, eps: float, group_count: int = 0) -> Tensor:
    """Divide each channel of `projection` by the root mean square of its channel group in `norm_input`, and add `bias`.

    `group_count` is 0 for one group per channel of `projection`, or 1 for a single shared group.
    """
    mean_square = norm_input.unflatten(2, (group_count or projection.shape[2], -1)).square().mean(-1)
    return projection / (mean_square + eps).sqrt() + bias


def pixel_shuffle(x: Tensor, resolution: int, factor: int) -> Tensor:
    """Pixel-shuffle `x` [batch, side², factor²] into a single-channel feature map."""
    return swin.depth_to_space(x.unflatten(1, (resolution, resolution)), factor).permute(0, 3, 1, 2)


def compute_probability(logits: Tensor) -> Tensor:
    """Convert `logits` [batch, 1, size, size] to probabilities [batch, size, size]."""
    return logits[:, 0].sigmoid()
