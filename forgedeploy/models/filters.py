"""Input filters for DFST-UNet's high-frequency stream: HFEM, and the filters of the paper's ablation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def compute_high_pass_response(size: int, cutoff: float, ideal: bool = False) -> Tensor:
    """Return equation 3 on the half spectrum of a real FFT, as float64 [size, size // 2 + 1].

    `cutoff` is in frequency bins. `ideal` selects a hard cutoff instead of a Gaussian.
    """
    bins = torch.arange(size, dtype=torch.float64, device="cpu")
    distance = torch.minimum(bins, size - bins)
    squared_distance = distance[:, None] ** 2 + distance[None, : size // 2 + 1] ** 2
    return (squared_distance > cutoff**2).double() if ideal else 1 - torch.exp(-squared_distance / (2 * cutoff**2))


class Hfem(nn.Module):
    """Applies FFT, high-pass and inverse FFT to each channel of [batch, 3, size, size] (equations 2 to 5)."""

    response: Tensor

    def __init__(self, size: int, cutoff: float, ideal: bool = False) -> None:
        super().__init__()
        self.cutoff, self.ideal = cutoff, ideal
        self.register_buffer("response", compute_high_pass_response(size, cutoff, ideal).float(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.fft.irfft2(torch.fft.rfft2(x) * self.response, s=x.shape[-2:])


class Residual(nn.Module):
    """A 5×5 convolution that suppresses an image's content and outputs its noise residual."""

    def get_kernel(self) -> Tensor:
        """Return the convolution weight [3, 3, 5, 5]."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.get_kernel(), padding=2)


class Srm(Residual):
    """The three fixed rich-model filters of Zhou et al., 2018, each averaged over the color channels."""

    weight: Tensor

    def __init__(self) -> None:
        super().__init__()
        with torch.device("cpu"):
            second_order = torch.tensor([0.0, 1, -2, 1, 0])
            square_kernel = torch.tensor(
                [[-1.0, 2, -2, 2, -1], [2, -6, 8, -6, 2], [-2, 8, -12, 8, -2], [2, -6, 8, -6, 2], [-1, 2, -2, 2, -1]]
            )
            filter_bank = [
                -second_order.outer(second_order) / 4,
                square_kernel / 12,
                torch.eye(5)[2].outer(second_order) / 2,
            ]
        self.register_buffer("weight", torch.stack(filter_bank)[:, None].repeat(1, 3, 1, 1) / 3, persistent=False)

    def get_kernel(self) -> Tensor:
        return self.weight


class Bayar(Residual):
    """The learned prediction-error filter of Bayar and Stamm, 2018: the center is -1 and its neighbors sum to 1."""

    def __init__(self) -> None:
        super().__init__()
        self.neighbours = nn.Parameter(torch.rand(3, 3, 24))

    def get_kernel(self) -> Tensor:
        neighbor_weights = self.neighbours / self.neighbours.sum(-1, keepdim=True)
        center_weight = -torch.ones_like(neighbor_weights[..., :1])
        return torch.cat([neighbor_weights[..., :12], center_weight, neighbor_weights[..., 12:]], -1).unflatten(
            -1, (5, 5)
        )
