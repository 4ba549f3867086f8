"""Turns a calibrated graph back into a float one, to compare its engine with."""

import numpy as np
import onnx

from detrt.graph.index import GraphIndex
from detrt.graph.model import QDQ, RELU_MARK, drop_unused_weights, remove_where
from detrt.graph.writer import NodeWriter


def remove_qdq(model: onnx.ModelProto) -> None:
    """Removes every Q and DQ node. Activations are then no longer rounded, and weights keep their rounded values."""
    graph = model.graph
    if not any(node.op_type in QDQ for node in graph.node):
        return
    index = GraphIndex(graph)
    writer = NodeWriter(graph)
    unrounded: dict[str, str] = {}  # for the output of each removed node, the tensor to read instead
    for node in graph.node:
        node.input[:] = [unrounded.get(name, name) for name in node.input]
        if node.op_type not in QDQ:
            writer.keep(node)
        elif node.input[0] in index.constants:
            steps = index.value(node.input[0])
            scale = index.value(node.input[1])  # [out]
            writer.constant(node.output[0], (steps.T * scale).T)
        elif node.output[0].endswith(RELU_MARK):
            floor = np.float32(-128) * index.value(node.input[1])  # numpy 1 would widen a plain int
            writer.add("Clip", node.input[0], writer.constant(f"{node.output[0]}/floor", floor), output=node.output[0])
        else:
            unrounded[node.output[0]] = node.input[0]
    writer.finish()

    remove_where(graph.value_info, lambda value: value.name in unrounded)
    for value in graph.value_info:
        if value.name.endswith(RELU_MARK):
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    drop_unused_weights(graph)
