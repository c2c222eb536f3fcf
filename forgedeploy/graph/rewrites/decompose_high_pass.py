"""Computes HFEM without an FFT.

The Gaussian low-pass is separable, so HFEM(X) = X − A·X·Bᵀ with real circulant A and B. The ideal filter's disc is a
short sum of such terms, which are concatenated into the same two matrix products.
"""

from collections import Counter

import torch

from forgedeploy.graph.node import Node
from forgedeploy.models.filters import compute_high_pass_response


def decompose_high_pass(node: Node, _: Counter[str]) -> Node | None:
    """Return the high_pass `node` with `left` and `right` matrices, or None if it is another op or already has them."""
    if node.op != "high_pass" or "left" in node.params:
        return None
    size = node["size"]
    low_pass = 1 - compute_high_pass_response(size, node["cutoff"], node["ideal"])[: size // 2 + 1]
    row_basis, singular_values, column_basis = torch.linalg.svd(low_pass)
    significant = singular_values > singular_values[0] * 1e-10
    circulant_index = (torch.arange(size)[:, None] - torch.arange(size)) % size
    left = torch.fft.irfft((row_basis * singular_values).T[significant], size)[:, circulant_index]
    right = torch.fft.irfft(column_basis[significant], size)[:, circulant_index]
    # Distant taps are rounding noise. Flush them to zero, because denormals are slow on a CPU.
    left, right = (torch.where(matrix.abs() < 1e-12, 0, matrix).float() for matrix in (left, right))
    return node.replace_inputs_and_params(
        left=left.permute(1, 2, 0).flatten(1), right=right.permute(2, 0, 1).flatten(1)
    )
