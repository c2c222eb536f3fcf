"""Model inference. This package imports torch only when a checkpoint or a TensorRT plugin needs it."""
