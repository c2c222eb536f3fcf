"""GPU kernels shared by the TensorRT plugins and the fused PyTorch backend.

Every kernel runs on PyTorch's current stream and can write into a caller-provided `out` buffer.
"""
