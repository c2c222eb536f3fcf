"""Export a checkpoint to ONNX graphs, TensorRT engines and a verified bundle."""
