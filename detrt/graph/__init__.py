"""ONNX graphs: reading and sealing files, rewriting them, FP16, and the forms of the two detection operators."""
