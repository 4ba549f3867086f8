"""FP16 for the dense trunk of a model, and FP32 for everything else.

The trunk is the weighted layers and whatever lies between two of them. That leaves normalisation and
position encodings (before any weights) and box arithmetic (after the last, or feeding only RoIAlign's
boxes) in FP32, with no list of names to keep up to date.
"""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from detrt.core.errors import EngineError
from detrt.core.operators import MultiLevelRoIAlign
from detrt.graph.model import QDQ, drop_unused_weights, replace_all, tensor_types, upstream

TRUNK_MARK = "detrt_fp16/"

_WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_STATISTICS = {"LayerNormalization", "InstanceNormalization", "GroupNormalization"}


def _data_slots(node: onnx.NodeProto) -> range:
    """The inputs that share the node's precision."""
    if node.op_type == MultiLevelRoIAlign.__name__:
        return range(1, len(node.input))
    return range(1 if node.op_type in ("Resize", "GatherElements") else len(node.input))


def before_weights(model: onnx.ModelProto) -> set[str]:
    """The tensors whose values go on into a weighted layer."""
    tensors: set[str] = set()
    for node in reversed(model.graph.node):
        if node.op_type in _WEIGHTED or tensors.intersection(node.output):
            tensors.update(node.input[slot] for slot in _data_slots(node))
    return tensors


def has_transformer(model: onnx.ModelProto) -> bool:
    return any(node.op_type == "LayerNormalization" for node in model.graph.node)


def _before_transformer(graph: onnx.GraphProto) -> set[str]:
    """The tensors of the convolutional backbone."""
    transformed: set[str] = set()
    for node in graph.node:
        if node.op_type == "LayerNormalization" or transformed.intersection(node.input):
            transformed.update(node.output)
    return upstream(graph, {node.output[0] for node in graph.node if node.op_type == "Conv"} - transformed)


def mark_trunk(model: onnx.ModelProto, fp32_transformer: bool = False) -> None:
    """Puts TRUNK_MARK in the name of each node that may run in FP16."""
    before = before_weights(model)
    after: set[str] = set()
    backbone = _before_transformer(model.graph) if fp32_transformer else None
    for index, node in enumerate(model.graph.node):
        if backbone is not None and backbone.isdisjoint(node.output):
            continue
        always = node.op_type in _WEIGHTED | QDQ  # a scale must have the type of the layer that it feeds
        if always or after.intersection(node.input):
            after.update(node.output)
            if always or (before.intersection(node.output) and node.op_type not in _STATISTICS):
                node.name = f"{TRUNK_MARK}{index}/{node.name}"


def mark_readers(nodes: Iterable[onnx.NodeProto], tensors: set[str]) -> None:
    """Marks the nodes that are computed from `tensors`, inside loops too, and adds their outputs to `tensors`."""
    for node in nodes:
        bodies = [attribute.g for attribute in node.attribute if attribute.type == attribute.GRAPH]
        for body in bodies:
            mark_readers(body.node, tensors)
        read = [*node.input, *(output.name for body in bodies for output in body.output)]
        if tensors.intersection(read):
            tensors.update(node.output)
            node.name = f"{TRUNK_MARK}{node.output[0]}"


def trunk_tensors(model: onnx.ModelProto) -> set[str]:
    """The outputs of the marked nodes."""
    return {name for node in model.graph.node if TRUNK_MARK in node.name for name in node.output}


def convert_trunk(model: onnx.ModelProto) -> None:
    """Retypes the marked nodes and their weights, with casts at the borders."""
    graph = model.graph
    floats = {name: shape for name, (kind, shape) in tensor_types(graph).items() if kind == TensorProto.FLOAT}
    weights = {tensor.name: tensor for tensor in graph.initializer}
    made_half: set[str] = set()
    twins: dict[str, str] = {}
    nodes = []

    def twin(name: str, kind: int) -> str:
        """The tensor `name` in the precision that it was not made in."""
        if name not in twins:
            twins[name] = f"{name}_as_{helper.tensor_dtype_to_np_dtype(kind)}"
            if name in weights:
                graph.initializer.append(_half_weights(weights[name], twins[name]))
            else:
                nodes.append(helper.make_node("Cast", [name], [twins[name]], twins[name], to=kind))
                graph.value_info.append(helper.make_tensor_value_info(twins[name], kind, floats[name]))
        return twins[name]

    for node in graph.node:
        trunk = node.name.startswith(TRUNK_MARK)
        for slot, name in enumerate(node.input):
            half = trunk and slot in _data_slots(node)
            if name in floats and half != (name in made_half):
                node.input[slot] = twin(name, TensorProto.FLOAT16 if half else TensorProto.FLOAT)
        if trunk:
            made_half.update(floats.keys() & node.output)
        nodes.append(node)

    replace_all(graph.node, nodes)
    drop_unused_weights(graph)
    for value in graph.value_info:
        if value.name in made_half:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16


def _half_weights(tensor: TensorProto, name: str) -> TensorProto:
    values = numpy_helper.to_array(tensor)
    if (largest := np.abs(values).max(initial=0)) > np.finfo(np.float16).max:
        raise EngineError(f"The weight {tensor.name} reaches {largest:.3g}, past FP16's range.")
    return numpy_helper.from_array(values.astype(np.float16), name)
