"""FP16 for the dense trunk of a model, and FP32 for everything else.

The trunk is the weighted layers and whatever lies between two of them. That leaves normalisation and
position encodings (before any weights) and box arithmetic (after the last, or feeding only RoIAlign's
boxes) in FP32, with no list of names to keep up to date. Newer DETRs also choose queries, sample feature maps and
refine boxes between their layers. That arithmetic is found from the operators that it ends in, and is FP32 too.
"""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper

from detrt.core.errors import EngineError
from detrt.core.operators import MultiLevelRoIAlign
from detrt.graph.index import GraphIndex
from detrt.graph.model import QDQ, drop_unused_weights
from detrt.graph.writer import NodeWriter

TRUNK_MARK = "detrt_fp16/"

_WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_ALWAYS_IN_TRUNK = _WEIGHTED | QDQ  # a scale must have the type of the layer that it feeds
_NORMALISATIONS = {"LayerNormalization", "InstanceNormalization", "GroupNormalization", "Sqrt", "Reciprocal"}
# The input that holds coordinates, scores to choose by, or a sum of squares.
_DELICATE_SLOTS = {"GridSample": 1, "GatherND": 1, "Sin": 0, "Cos": 0, "TopK": 0, "Sqrt": 0}
_NEVER_IN_TRUNK = {*_NORMALISATIONS, *_DELICATE_SLOTS, "Cast"}


def _data_slots(node: onnx.NodeProto) -> range:
    """The positions of the inputs that share the node's precision."""
    if node.op_type == MultiLevelRoIAlign.__name__:
        return range(1, len(node.input))
    if node.op_type in ("Resize", "GatherElements"):
        return range(1)
    return range(len(node.input))


def _delicate_tensors(graph: onnx.GraphProto) -> set[str]:
    """The delicate inputs, and what they are computed from, back to a weighted layer's output or to a square."""
    tensors: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type in _DELICATE_SLOTS:
            tensors.add(node.input[_DELICATE_SLOTS[node.op_type]])
        if tensors.intersection(node.output) and node.op_type not in {*_WEIGHTED, "Pow"}:
            tensors.update(node.input)
    return tensors


def before_weights(model: onnx.ModelProto) -> set[str]:
    """The tensors whose values go on into a weighted layer, other than delicate ones."""
    tensors: set[str] = set()
    for node in reversed(model.graph.node):
        if node.op_type in _WEIGHTED or tensors.intersection(node.output):
            tensors.update(node.input[slot] for slot in _data_slots(node))
    return tensors - _delicate_tensors(model.graph)


def has_transformer(model: onnx.ModelProto) -> bool:
    return any(node.op_type == "LayerNormalization" for node in model.graph.node)


def _backbone_tensors(graph: onnx.GraphProto) -> set[str]:
    """The tensors of the convolutions that come before a transformer."""
    after_transformer: set[str] = set()
    for node in graph.node:
        if node.op_type == "LayerNormalization" or after_transformer.intersection(node.input):
            after_transformer.update(node.output)
    convolved = {node.output[0] for node in graph.node if node.op_type == "Conv"}
    return GraphIndex(graph).upstream(convolved - after_transformer)


def mark_trunk(model: onnx.ModelProto, fp32_transformer: bool = False) -> None:
    """Puts TRUNK_MARK in the name of each node that may run in FP16."""
    before = before_weights(model)
    after: set[str] = set()  # the tensors that are computed from a weighted layer
    backbone = _backbone_tensors(model.graph) if fp32_transformer else set()
    for number, node in enumerate(model.graph.node):
        if fp32_transformer and backbone.isdisjoint(node.output):
            continue
        always = node.op_type in _ALWAYS_IN_TRUNK
        follows_weights = not after.isdisjoint(node.input)
        precedes_weights = not before.isdisjoint(node.output)
        if always or follows_weights:
            after.update(node.output)
        if always or (follows_weights and precedes_weights and node.op_type not in _NEVER_IN_TRUNK):
            node.name = f"{TRUNK_MARK}{number}/{node.name}"


def mark_downstream(nodes: Iterable[onnx.NodeProto], tensors: set[str]) -> None:
    """Marks the nodes that are computed from `tensors`, inside loops too, and adds their outputs to `tensors`."""
    for node in nodes:
        sources = list(node.input)
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                mark_downstream(attribute.g.node, tensors)
                sources += [output.name for output in attribute.g.output]
        if tensors.intersection(sources):
            tensors.update(node.output)
            node.name = f"{TRUNK_MARK}{node.output[0]}"


def trunk_tensors(model: onnx.ModelProto) -> set[str]:
    """The outputs of the marked nodes."""
    return {name for node in model.graph.node if TRUNK_MARK in node.name for name in node.output}


def convert_trunk(model: onnx.ModelProto) -> None:
    """Retypes the marked nodes and their weights to FP16, with casts at the trunk's borders."""
    graph = model.graph
    index = GraphIndex(graph)
    writer = NodeWriter(graph)
    floats = {name for name, tensor in index.types.items() if tensor.element_type == TensorProto.FLOAT}
    now_half: set[str] = set()
    converted: dict[str, str] = {}  # for a tensor, its copy in the other precision
    for node in graph.node:
        in_trunk = node.name.startswith(TRUNK_MARK)
        for slot, name in enumerate(node.input):
            wants_half = in_trunk and slot in _data_slots(node)
            is_half = name in now_half
            if name not in floats or wants_half == is_half:
                continue
            if name not in converted:
                element_type = TensorProto.FLOAT16 if wants_half else TensorProto.FLOAT
                converted[name] = _convert(index, writer, name, element_type)
            node.input[slot] = converted[name]
        if in_trunk:
            now_half.update(floats.intersection(node.output))
        writer.keep(node)
    writer.finish()

    drop_unused_weights(graph)
    for value in graph.value_info:
        if value.name in now_half:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16


def _convert(index: GraphIndex, writer: NodeWriter, tensor: str, element_type: int) -> str:
    """Writes a copy of `tensor` in another type, and returns the copy's name."""
    copy = f"{tensor}_as_{helper.tensor_dtype_to_np_dtype(element_type)}"
    if tensor not in index.constants:
        writer.declare(copy, element_type, index.shapes[tensor])
        return writer.add("Cast", tensor, output=copy, to=element_type)
    weights = index.value(tensor)
    largest = np.abs(weights).max(initial=0)
    if largest > np.finfo(np.float16).max:
        raise EngineError(f"The weight {tensor} reaches {largest:.3g}, past FP16's range.")
    return writer.constant(copy, weights.astype(np.float16))
