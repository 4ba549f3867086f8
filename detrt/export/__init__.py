"""From PyTorch to ONNX: checkpoints and fixed-shape models."""
