"""Turns a calibrated graph back into a float one, to compare its engine with."""

import numpy as np
import onnx
from onnx import numpy_helper

from detrt.graph.model import QDQ, RELU_MARK, drop_unused_weights, replace_all


def remove_qdq(model: onnx.ModelProto) -> None:
    """Activations are no longer rounded. Weights keep their rounded values."""
    graph = model.graph
    if not any(node.op_type in QDQ for node in graph.node):
        return
    weights = {tensor.name: tensor for tensor in graph.initializer}
    source: dict[str, str] = {}
    for node in graph.node:
        node.input[:] = [source.get(name, name) for name in node.input]
        if node.op_type in QDQ and node.input[0] in weights:
            steps, scale = (numpy_helper.to_array(weights[name]) for name in node.input[:2])
            graph.initializer.append(numpy_helper.from_array((steps.T * scale).T, node.output[0]))
        elif node.op_type in QDQ and node.output[0].endswith(RELU_MARK):
            floor = np.float32(-128) * numpy_helper.to_array(weights[node.input[1]])  # numpy 1 would widen an int
            graph.initializer.append(numpy_helper.from_array(floor, f"{node.output[0]}/floor"))
            node.op_type, node.input[1:] = "Clip", [f"{node.output[0]}/floor"]
        elif node.op_type in QDQ:
            source[node.output[0]] = node.input[0]
    replace_all(graph.node, [node for node in graph.node if node.op_type not in QDQ])
    replace_all(graph.value_info, [value for value in graph.value_info if value.name not in source])
    for value in graph.value_info:
        if value.name.endswith(RELU_MARK):
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    drop_unused_weights(graph)
