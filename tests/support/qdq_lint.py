"""TensorRT's rules for Q/DQ, written apart from the code that places them. TensorRT-RTX enforces only some."""

from collections import defaultdict

import numpy as np
from onnx import TensorProto, numpy_helper

from detrt.graph.model import attributes, tensor_types

Q, DQ = "QuantizeLinear", "DequantizeLinear"


def faults(model):
    graph, types = model.graph, tensor_types(model.graph)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    made_by = {name: node for node in graph.node for name in node.output}
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)

    def op_of(name):
        return made_by[name].op_type if name in made_by else None

    def is_int8(name):
        return op_of(name) in ("Conv", "Gemm") and op_of(made_by[name].input[1]) == DQ

    found = set()

    def rule(name, holds):
        if not holds:
            found.add(name)

    for node in graph.node:
        after = {reader.op_type for reader in readers[node.output[0]]}
        if node.op_type in (Q, DQ):
            scale, zero = (constants[name] for name in node.input[1:])
            rule("zero point 0", zero.dtype == np.int8 and not zero.any())
            rule("positive scales", np.isfinite(scale).all() and (scale > 0).all())
            floating = node.input[0] if node.op_type == Q else node.output[0]
            rule("scale type equals tensor type", types[floating][0] == types[node.input[1]][0])
            if node.input[0] in constants:
                rule("per-channel weights", scale.shape == constants[node.input[0]].shape[:1])
                rule("per-channel weights", attributes(node).get("axis") == 0)
                rule("symmetric weights", constants[node.input[0]].min() >= -127)
            else:
                rule("per-tensor activations", scale.shape == ())
        if node.op_type == Q:
            rule(
                "Q feeds only its DQ",
                all(r.op_type == DQ and r.input[1:] == node.input[1:] for r in readers[node.output[0]]),
            )
        if node.op_type == DQ:
            rule("DQ feeds only weighted layers and additions", after and after <= {"Conv", "Gemm", "Add"})
        if node.op_type in ("Conv", "Gemm"):
            rule("input and weights together", (op_of(node.input[0]) == DQ) == (op_of(node.input[1]) == DQ))
            rule("float bias", all(name in constants for name in node.input[2:]))
            rule(
                "float bias", all(types[name][0] in (TensorProto.FLOAT, TensorProto.FLOAT16) for name in node.input[2:])
            )
            if node.op_type == "Gemm" and is_int8(node.output[0]):
                rule("per-channel weights", attributes(node).get("transB") == 1)
        if node.op_type == "Add":
            fused = [name for name in node.input if is_int8(name) and op_of(name) == "Conv"]
            others = [name for name in node.input if name not in fused[:1]]
            if fused and len(readers[fused[0]]) == 1 and all(name in made_by for name in others):
                rule("quantised residual", all(op_of(name) == DQ for name in others))
            rule("an addition is fused into a convolution", fused or DQ not in map(op_of, node.input))
    return found
