"""The TensorRT back end: one stream, pinned memory and CUDA graphs."""
