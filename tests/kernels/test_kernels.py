"""Tests of the GPU kernels against reference implementations."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from forgedeploy.graph import ops
from forgedeploy.graph.kernel_fusion import create_fused_program, fuse_kernels
from forgedeploy.graph.node import sort_topologically
from forgedeploy.graph.rewrites import optimize_graph
from forgedeploy.kernels import plugin_dispatch
from forgedeploy.kernels.add_norm import add_norm
from forgedeploy.kernels.head import head
from forgedeploy.kernels.high_pass import high_pass
from forgedeploy.kernels.window_attention import window_attention
from tests.networks import compute_reference_head, create_graph_example

TOLERANCE = {torch.float16: 6e-3, torch.float32: 2e-5}
parametrize_dtype = pytest.mark.parametrize("dtype", TOLERANCE)


def assert_kernel_output(kernel, arguments, expected, dtype, device, out_dtype=None):
    """Assert that `kernel` writes `expected` into a NaN-filled buffer and leaves the padding around it as NaN."""
    memory = torch.full((expected.numel() + 512,), math.nan, dtype=out_dtype or dtype, device=device)
    out = memory[256:-256].view(expected.shape)
    kernel(*(argument.to(device) if torch.is_tensor(argument) else argument for argument in arguments), out=out)
    torch.testing.assert_close(out.cpu().double(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype] / 4)
    assert memory[:256].isnan().all() and memory[-256:].isnan().all()


@parametrize_dtype
@pytest.mark.parametrize(
    ("branch_shape", "batch_size", "windows", "heads", "window_tokens", "head_dim"),
    [
        ((), 3, 4, 3, 49, 32),
        ((), 1, 4, 2, 25, 32),
        ((2,), 4, 2, 1, 49, 32),
        ((), 2, 3, 5, 4, 12),
        ((), 1, 1, 2, 100, 32),
    ],
)
def test_window_attention_matches_reference(
    device, dtype, branch_shape, batch_size, windows, heads, window_tokens, head_dim
):
    qkv = (torch.randn(batch_size, windows * window_tokens, 3 * heads * head_dim) * 0.7).to(dtype)
    bias = torch.randn(*branch_shape, windows, heads, window_tokens, window_tokens)
    bias = (bias - 100 * (torch.rand_like(bias) < 0.3) * (1 - torch.eye(window_tokens))).to(dtype)
    order = torch.randperm(windows * window_tokens)
    assert_kernel_output(
        window_attention, (qkv, bias, order), ops.window_attention(qkv.double(), bias.double(), order), dtype, device
    )


@parametrize_dtype
@pytest.mark.parametrize("shape", [(3, 49, 96), (1, 1, 768), (2, 37, 5), (1, 3, 3000)])
def test_add_norm_matches_reference(device, dtype, shape):
    x, y = (torch.randn(shape).to(dtype) + 4 for _ in range(2))
    weight, bias = (torch.randn(shape[-1]).to(dtype) for _ in range(2))
    total = x.double() + y.double()
    expected = torch.stack([total, F.layer_norm(total, weight.shape, weight.double(), bias.double())])
    assert_kernel_output(add_norm, (x, y, weight, bias, 1e-5), expected, dtype, device)


@pytest.mark.parametrize(
    ("batch_size", "resolution", "factor", "width"), [(3, 7, 4, 96), (1, 9, 2, 20), (2, 1, 4, 128)]
)
def test_head_matches_reference(device, batch_size, resolution, factor, width):
    x = torch.randn(batch_size, resolution * resolution, width).half()
    projection_weight, norm_input_weight = (
        (torch.randn(rows, width) * width**-0.5).half() for rows in (factor**2, factor**2 * width)
    )
    bias = torch.tensor([0.3]).half()
    expected = compute_reference_head(
        x.double(), projection_weight.double(), norm_input_weight.double(), bias.double(), 1e-5
    )
    assert_kernel_output(
        head, (x, projection_weight, norm_input_weight, bias, 1e-5), expected, torch.float16, device, torch.float32
    )


@parametrize_dtype
@pytest.mark.parametrize("size", [224, 45])
def test_high_pass_matches_numpy_fft(device, dtype, size):
    x = (torch.randn(2, 3, size, size) + 2).to(dtype)  # The DC term would overflow FP16.
    frequency = np.fft.fftfreq(size, 1 / size)
    response = 1 - np.exp(-(frequency[:, None] ** 2 + frequency**2) / 1800)
    expected = torch.tensor(np.fft.ifft2(np.fft.fft2(x.double().numpy()) * response).real)
    assert_kernel_output(high_pass, (x, 30.0, False), expected, dtype, device)


def test_window_attention_clamps_out_of_range_indices(device):
    """TensorRT's builder fills every input with arbitrary values while it times a plugin."""
    qkv, out = (torch.zeros(9, 18, width, device=device) for width in (96, 32))
    order = torch.randint(-50, 50, (18,), dtype=torch.int32, device=device)
    window_attention(qkv.add_(1)[4:5], torch.zeros(2, 2, 9, 9, device=device), order, out[4:5])
    assert out[4].any() and not out[:4].any() and not out[5:].any()


def test_enqueue_runs_kernels_from_raw_pointers(device):
    def run_operator(name, fields, *tensors):
        tensors = [tensor.to(device).contiguous() for tensor in tensors]
        buffers = [
            plugin_dispatch.Buffer(tensor.data_ptr(), tuple(tensor.shape), tensor.cpu().numpy().dtype)
            for tensor in tensors
        ]
        stream = torch.cuda.Stream() if device == "cuda" else None
        plugin_dispatch.enqueue(name, fields, buffers, stream and stream.cuda_stream)
        if stream:
            stream.synchronize()
        return tensors[-1].cpu()

    qkv, bias, order = torch.randn(4, 18, 96), torch.randn(2, 2, 2, 9, 9), torch.randperm(18).int()
    out = run_operator(
        "WindowAttention",
        {"heads": 2},
        qkv,
        bias.reshape(1, 8, 9, 9),
        order,
        order.argsort().int(),
        torch.zeros(4, 18, 32),
    )
    torch.testing.assert_close(out, ops.window_attention(qkv, bias, order), atol=1e-4, rtol=0)
    x = torch.randn(2, 3, 16, 16)
    out = run_operator("HighPass", {"cutoff": 3.0, "ideal": 1}, x, torch.eye(16), torch.eye(16), torch.zeros_like(x))
    torch.testing.assert_close(out, ops.high_pass(x, 16, 3.0, True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "architecture", "kernels"),
    [
        ("dfst-unet-small", {"size": 56, "heads": (1, 2)}, {"window_attention", "add_norm", "head", "high_pass"}),
        ("fltnet-small", {}, {"window_attention", "add_norm"}),
    ],
)
def test_whole_network_on_fused_kernels_matches_reference(device, name, architecture, kernels):
    graph, inputs, expected = create_graph_example(name, **architecture)
    assert kernels <= {node.op for node in sort_topologically(fuse_kernels(optimize_graph(graph), ()))}
    output = create_fused_program(optimize_graph(graph), device, ())(inputs.to(device))
    torch.testing.assert_close(output.cpu(), expected, atol=5e-3, rtol=0)
