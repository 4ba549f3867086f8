"""The ONNX Runtime back end, and the rewrites that make it faster."""
