"""Triton kernel for DFST-UNet's output head that never materializes the full-resolution feature tensor."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from forgedeploy.kernels.launch import Launch, get_block_size

MAX_WIDTH = 128
"""The maximum channel count for which the weights of one sub-pixel fit in shared memory."""

_BLOCK_ROWS = 64


@triton.jit
def _kernel(
    x: tl.tensor,
    projection_weight: tl.tensor,
    norm_input_weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    token_count: tl.tensor,
    eps: tl.tensor,
    RESOLUTION: tl.constexpr,
    FACTOR: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Compute one sub-pixel of one block of tokens per program."""
    tokens, sub_pixel = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.program_id(1)
    columns = tl.arange(0, BLOCK_COLUMNS)
    column_mask = columns < WIDTH
    features = tl.load(
        x + tokens[:, None] * WIDTH + columns[None, :],
        mask=(tokens < token_count)[:, None] & column_mask[None, :],
        other=0.0,
    )
    offsets = (sub_pixel * WIDTH + columns[None, :]) * WIDTH + columns[:, None]
    norm_input = tl.dot(
        features,
        tl.load(norm_input_weight + offsets, mask=column_mask[:, None] & column_mask[None, :], other=0.0),
        input_precision="ieee",
    )
    projection = tl.load(projection_weight + sub_pixel * WIDTH + columns, mask=column_mask, other=0.0).to(tl.float32)
    logit = tl.sum(features * projection[None, :], 1) * tl.rsqrt(tl.sum(norm_input * norm_input, 1) / WIDTH + eps)
    row, column = tokens // RESOLUTION * FACTOR + sub_pixel // FACTOR, tokens % RESOLUTION * FACTOR + sub_pixel % FACTOR
    tl.store(out + row * (RESOLUTION * FACTOR) + column, tl.sigmoid(logit + tl.load(bias)), mask=tokens < token_count)


def prepare_launch(
    x: Tensor, projection_weight: Tensor, norm_input_weight: Tensor, bias: Tensor, eps: float, out: Tensor
) -> Launch:
    """Return the launch that writes the probabilities of the tokens `x` to `out`. See `head` for the shapes."""
    batch_size, tokens_per_image, width = x.shape
    constants = {
        "RESOLUTION": math.isqrt(tokens_per_image),
        "FACTOR": math.isqrt(len(projection_weight)),
        "WIDTH": width,
    }
    arguments = (
        x.contiguous(),
        projection_weight.contiguous(),
        norm_input_weight.contiguous(),
        bias,
        out,
        batch_size * tokens_per_image,
        eps,
    )
    grid = triton.cdiv(batch_size * tokens_per_image, _BLOCK_ROWS), len(projection_weight)
    return Launch(
        _kernel, grid, arguments, constants | {"BLOCK_ROWS": _BLOCK_ROWS, "BLOCK_COLUMNS": get_block_size(width)}
    )


def head(
    x: Tensor, projection_weight: Tensor, norm_input_weight: Tensor, bias: Tensor, eps: float, out: Tensor | None = None
) -> Tensor:
    """Map the tokens `x` [batch, resolution², width] to float32 probabilities, in `out` if it is provided.

    The result is [batch, resolution·factor, resolution·factor]. `projection_weight` [factor², width] and
    `norm_input_weight` [factor²·width, width] come from the `fold_head_norm` rewrite.
    """
    if out is None:
        size = math.isqrt(x.shape[1] * len(projection_weight))
        out = x.new_empty((len(x), size, size), dtype=torch.float32)
    prepare_launch(x, projection_weight, norm_input_weight, bias, eps, out).run()
    return out
