"""FP16 on the CPU. ONNX Runtime computes it in FP32, so each result is rounded by a pair of casts."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from detrt.graph import half
from detrt.graph.writer import NodeWriter


def half_tensors(model: onnx.ModelProto) -> list[str]:
    return [value.name for value in model.graph.value_info if value.type.tensor_type.elem_type == TensorProto.FLOAT16]


def simulate_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """Every weight and tensor that an engine holds in FP16 is rounded to it, and overflows as it would."""
    half.mark_trunk(model)
    half.convert_trunk(model)
    rounded = set(half_tensors(model))
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    writer = NodeWriter(model.graph)
    for node in model.graph.node:
        writer.keep(node)
        if node.op_type == "Cast" and node.attribute[0].i == TensorProto.FLOAT16:
            node.attribute[0].i = TensorProto.FLOAT
        name = node.output[0]
        if name in rounded:
            node.name = node.output[0] = f"{name}_exact"
            as_half = writer.add("Cast", node.output[0], output=f"{name}_rounded", to=TensorProto.FLOAT16)
            writer.add("Cast", as_half, output=name, to=TensorProto.FLOAT)
    writer.finish()
    del model.graph.value_info[:]
    return model
