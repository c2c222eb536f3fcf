"""Check that an exported model's outputs match PyTorch's."""
