"""A small graph IR of coarse operations that represents a trained network.

The exact rewrites are applied here once. ONNX export, calibration and the PyTorch GPU backend all consume the result.
This package requires only torch.
"""
