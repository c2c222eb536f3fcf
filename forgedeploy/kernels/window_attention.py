"""Triton kernel that fuses the shift, window partition, position bias, mask, softmax and reverse partition."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forgedeploy.kernels.launch import Launch, get_block_size


@triton.jit
def _kernel(
    qkv: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    images_per_branch: tl.tensor,
    WINDOWS: tl.constexpr,
    HEADS: tl.constexpr,
    WINDOW_TOKENS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Compute one head of one window per program. The attention scores are never written to global memory."""
    program = tl.program_id(0)
    head, window, image = program % HEADS, program // HEADS % WINDOWS, program // (HEADS * WINDOWS)
    rows, columns = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_COLUMNS)
    row_mask = rows < WINDOW_TOKENS
    mask = row_mask[:, None] & (columns < HEAD_DIM)[None, :]
    # TensorRT's builder times a plugin on arbitrary input values, so the indices in `order` are clamped.
    token_index = tl.load(order + window * WINDOW_TOKENS + rows, mask=row_mask, other=0)
    token = tl.minimum(tl.maximum(token_index, 0), WINDOWS * WINDOW_TOKENS - 1) + image.to(tl.int64) * (
        WINDOWS * WINDOW_TOKENS
    )
    channel = head * HEAD_DIM + columns[None, :]
    query_pointers = qkv + token[:, None] * (3 * HEADS * HEAD_DIM) + channel
    q = tl.load(query_pointers, mask=mask, other=0.0)
    k = tl.load(query_pointers + HEADS * HEAD_DIM, mask=mask, other=0.0)
    v = tl.load(query_pointers + 2 * HEADS * HEAD_DIM, mask=mask, other=0.0)

    bias_table = bias + ((image // images_per_branch * WINDOWS + window) * HEADS + head) * (
        WINDOW_TOKENS * WINDOW_TOKENS
    )
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    scores += tl.load(
        bias_table + rows[:, None] * WINDOW_TOKENS + rows[None, :],
        mask=row_mask[:, None] & row_mask[None, :],
        other=0.0,
    )
    scores = tl.where(row_mask[None, :], scores, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    attended = tl.dot(weights.to(v.dtype), v, input_precision="ieee") / tl.sum(weights, 1)[:, None]
    tl.store(out + token[:, None] * (HEADS * HEAD_DIM) + channel, attended.to(v.dtype), mask=mask)


def prepare_launch(qkv: Tensor, bias: Tensor, order: Tensor, out: Tensor) -> Launch:
    """Return the launch that writes the window attention of `qkv` to `out`. See `window_attention` for the shapes."""
    windows, heads, window_tokens, _ = bias.shape[-4:]
    head_dim, branch_count = out.shape[2] // heads, bias.shape[:-4].numel()
    constants = {"WINDOWS": windows, "HEADS": heads, "WINDOW_TOKENS": window_tokens, "HEAD_DIM": head_dim}
    arguments = qkv.contiguous(), bias.contiguous(), order, out, len(qkv) // branch_count
    return Launch(
        _kernel,
        (len(qkv) * windows * heads,),
        arguments,
        constants | {"BLOCK_ROWS": get_block_size(window_tokens), "BLOCK_COLUMNS": get_block_size(head_dim)},
    )


def window_attention(qkv: Tensor, bias: Tensor, order: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `graph.ops.window_attention` as [batch, tokens, heads·head_dim], in `out` if it is provided.

    `qkv` is [batch, tokens, 3·heads·head_dim], and `order` [tokens] lists the token indices window by window. `bias`
    is [windows, heads, window_tokens, window_tokens], with a leading axis if the batch holds several encoder
    branches.
    """
    if out is None:
        out = torch.empty((*qkv.shape[:2], qkv.shape[2] // 3), dtype=qkv.dtype, device=qkv.device)
    prepare_launch(qkv, bias, order, out).run()
    return out
