"""The HFEM high-pass filter, computed with cuFFT.

`torch.fft` is the binding: on a GPU it runs real-to-complex cuFFT plans on the current stream and caches them by
shape. The transform is FP32, because FP16 plans need power-of-two sizes and the DC term would overflow.
"""

from functools import cache

import torch
from torch import Tensor

from forgedeploy.models.filters import Hfem


@cache
def _get_filter(size: int, cutoff: float, ideal: bool, device: torch.device) -> Hfem:
    return Hfem(size, cutoff, ideal).to(device)


def high_pass(x: Tensor, cutoff: float, ideal: bool, out: Tensor | None = None, **_: object) -> Tensor:
    """Return `graph.ops.high_pass` of `x` [batch, 3, size, size], in `out` if it is provided."""
    filtered: Tensor = _get_filter(x.shape[-1], cutoff, ideal, x.device)(x.float())
    return filtered.to(x.dtype) if out is None else out.copy_(filtered)
