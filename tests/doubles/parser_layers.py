"""The layers that TensorRT 10.3's ONNX parser makes of a graph, as far as their names, kinds and tensors go.

A layer takes its node's name, and a node's last layer takes the name of its output. The layers that bring weights,
and the one that adds a Gemm's bias, get no name (onnx-tensorrt's onnxOpImporters.cpp).
"""

from types import SimpleNamespace

import onnx

from detrt.core.operators import DOMAIN
from detrt.graph.model import tensor_types

_KINDS = {
    "CONVOLUTION": "Conv",
    "MATRIX_MULTIPLY": "MatMul Gemm",
    "ELEMENTWISE": "Add Sub Mul Div Min Max Greater Less Equal And Or GreaterOrEqual LessOrEqual",
    "SHUFFLE": "Reshape Transpose Unsqueeze Squeeze Flatten",
    "GATHER": "Gather GatherElements",
    "REDUCE": "ReduceSum ReduceMax ReduceMin",
    "CAST": "Cast",
    "CONSTANT": "Constant",
    "LOOP_OUTPUT": "Loop",
}


def parse_layers(trt, model):
    model = onnx.shape_inference.infer_shapes(model)
    layers, types, outputs = [], {}, {output.name for output in model.graph.output}

    def tensor(name, like=None):
        kind = types.get(like or name, (0,))[0]
        dtype = trt.float32 if kind == onnx.TensorProto.FLOAT else trt.int32
        return SimpleNamespace(name=name, dtype=dtype, is_network_output=name in outputs)

    def add(kind, inputs, made=None, name=None, like=None):
        unnamed = f"(Unnamed Layer* {len(layers)}) [{kind}]"
        made = [tensor(each) for each in made] if made else [tensor(f"{unnamed}_output", like)]
        layer = SimpleNamespace(name=name or unnamed, type=getattr(trt.LayerType, kind), precision=None)
        layer.num_inputs, layer.get_input = len(inputs), inputs.__getitem__
        layer.num_outputs, layer.get_output = len(made), made.__getitem__
        layer.set_output_type = lambda slot, dtype: None
        layers.append(layer)
        return made[0]

    def parse(graph, weights):
        types.update(tensor_types(graph))
        for node in graph.node:
            for body in (attribute.g for attribute in node.attribute if attribute.type == attribute.GRAPH):
                parse(body, weights)
            kind = next((kind for kind, ops in _KINDS.items() if node.op_type in ops.split()), "UNARY")
            kind = "PLUGIN_V3" if node.domain == DOMAIN else kind
            names = node.input[:1] if node.op_type == "Conv" else list(filter(None, node.input))
            inputs = [add("CONSTANT", [], like=name) if name in weights else tensor(name) for name in names]
            name = node.name or f"node_of_{node.output[0]}"
            if node.op_type == "Gemm" and len(inputs) == 3:
                product = add(kind, inputs[:2], name=name, like=node.output[0])
                add("ELEMENTWISE", [product, add("SHUFFLE", inputs[2:], like=node.input[2])], node.output)
            else:
                add(kind, inputs, node.output, name)

    parse(model.graph, {weight.name for weight in model.graph.initializer})
    return layers
