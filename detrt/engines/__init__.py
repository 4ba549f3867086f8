"""From an exported model to a TensorRT plan."""
