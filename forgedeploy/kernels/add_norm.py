"""Triton kernel that fuses a residual addition with the following LayerNorm and reads each input once."""

import triton
import triton.language as tl
from torch import Tensor

from forgedeploy.kernels.launch import Launch, get_block_size

_ELEMENTS_PER_PROGRAM = 2048


@triton.jit
def _kernel(
    x: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    sum_out: tl.tensor,
    norm_out: tl.tensor,
    row_count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_COLUMNS)
    column_mask = columns < WIDTH
    mask = (rows < row_count)[:, None] & column_mask[None, :]
    offsets = rows[:, None] * WIDTH + columns[None, :]
    value = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32) + tl.load(y + offsets, mask=mask, other=0.0)
    tl.store(sum_out + offsets, value.to(sum_out.dtype.element_ty), mask=mask)
    centered = tl.where(mask, value - tl.sum(value, 1)[:, None] / WIDTH, 0.0)
    value = centered * tl.rsqrt(tl.sum(centered * centered, 1) / WIDTH + eps)[:, None]
    value = (
        value * tl.load(weight + columns, mask=column_mask)[None, :]
        + tl.load(bias + columns, mask=column_mask)[None, :]
    )
    tl.store(norm_out + offsets, value.to(norm_out.dtype.element_ty), mask=mask)


def prepare_launch(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> Launch:
    """Return the launch that writes `x + y` to `out[0]` and its LayerNorm to `out[1]`."""
    width, row_count = len(weight), x.numel() // len(weight)
    block_rows = max(1, _ELEMENTS_PER_PROGRAM // get_block_size(width))
    arguments = x.contiguous(), y.contiguous(), weight, bias, out[0], out[1], row_count, eps
    return Launch(
        _kernel,
        (triton.cdiv(row_count, block_rows),),
        arguments,
        {"WIDTH": width, "BLOCK_ROWS": block_rows, "BLOCK_COLUMNS": get_block_size(width)},
    )


def add_norm(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor | None = None) -> Tensor:
    """Return `x + y` and its LayerNorm, stacked as [2, *x.shape], in `out` if it is provided.

    `weight` and `bias` are the LayerNorm's affine parameters, each of shape [width].
    """
    if out is None:
        out = x.new_empty((2, *x.shape))
    prepare_launch(x, y, weight, bias, eps, out).run()
    return out
