"""The two detection operators in ONNX that any TensorRT builds: fixed shapes, and no wait for the host.

Each is a graph in ONNX's text syntax, made for the shapes of one node.
"""
