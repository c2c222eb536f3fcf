"""The HTTP server, and the Python steps for Triton Inference Server."""
