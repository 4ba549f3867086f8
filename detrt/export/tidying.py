"""Rewrites what a model written for training leaves in its graph into faster forms, with the same results."""

import math

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from detrt.core.operators import MASKED
from detrt.graph.index import GraphIndex
from detrt.graph.model import attributes, drop_unused_weights, remove_where
from detrt.graph.writer import NodeWriter, rewrite

_AS_GOOD_AS_INFINITE = 1e30
_LARGEST_HALF = 65504
_MASKING_OPERATORS = {"Where", "Add"}


def tidy(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the faster graph. It changes `model` on the way, so do not use that again."""
    _bound_masks(model.graph)
    rewrite(model, parallel_convolutions, scaled_relu, gather_in_order, mask_of_keys, scaled_queries)
    drop_unused_weights(model.graph)
    computed = {name for node in model.graph.node for name in node.output}
    remove_where(model.graph.value_info, lambda value: value.name not in computed)
    return onnx.shape_inference.infer_shapes(model)


def _bound_masks(graph: onnx.GraphProto) -> None:
    """Padding and unusable anchors are marked with the largest float, which FP16 cannot hold."""
    masks = {name for node in graph.node if node.op_type in _MASKING_OPERATORS for name in node.input}
    for tensor in graph.initializer:
        if tensor.name in masks and tensor.data_type == TensorProto.FLOAT:
            values = numpy_helper.to_array(tensor)
            bounded = np.where(np.abs(values) > _AS_GOOD_AS_INFINITE, np.copysign(MASKED, values), values)
            tensor.CopyFrom(numpy_helper.from_array(bounded.astype(np.float32), tensor.name))


def _scalar_step(index: GraphIndex, node: onnx.NodeProto | None, op_type: str) -> tuple[str, float] | None:
    """The tensor and the number, if `node` applies `op_type` to a tensor and a single number."""
    if node is None or node.op_type != op_type:
        return None
    for tensor, number in (node.input, node.input[::-1]):
        if number in index.constants and index.value(number).size == 1:
            return tensor, float(index.value(number).item())
    return None


def _plain_convolution(index: GraphIndex, tensor: str) -> onnx.NodeProto | None:
    """The convolution with constant weights and bias that makes `tensor` for one consumer alone."""
    node = index.producer.get(tensor)
    if node is None or node.op_type != "Conv" or not index.sole_consumer(tensor):
        return None
    return node if len(node.input) == 3 and all(name in index.constants for name in node.input[1:]) else None


def _convolve_as(writer: NodeWriter, like: onnx.NodeProto, weight: np.ndarray, bias: np.ndarray) -> str:
    """The convolution `like`, with other weights."""
    name = like.output[0]
    parameters = writer.constant(f"{name}/weight", weight), writer.constant(f"{name}/bias", bias)
    return writer.add("Conv", like.input[0], *parameters, **attributes(like))


def parallel_convolutions(index: GraphIndex, writer: NodeWriter, node: onnx.NodeProto) -> str | None:
    """RepVGG's sum of a 3x3 and a 1x1 convolution of one tensor is a single 3x3 one."""
    if node.op_type != "Add":
        return None
    wide, narrow = (_plain_convolution(index, name) for name in node.input)
    if not (wide and narrow) or wide.input[0] != narrow.input[0]:
        return None
    for convolution, side in ((wide, 3), (narrow, 1)):
        expected = {"group": 1, "strides": [1, 1], "dilations": [1, 1], "pads": [side // 2] * 4}
        has_expected_settings = expected.items() <= attributes(convolution).items()
        if not has_expected_settings or index.shapes[convolution.input[1]][2:] != [side, side]:
            return None
    weight = index.value(wide.input[1]).copy()
    weight[:, :, 1:2, 1:2] += index.value(narrow.input[1])
    return _convolve_as(writer, wide, weight, index.value(wide.input[2]) + index.value(narrow.input[2]))


def scaled_relu(index: GraphIndex, writer: NodeWriter, node: onnx.NodeProto) -> str | None:
    """HGNetV2's `a * relu(conv(x)) + b` is another convolution clipped at b, which runtimes do in one step."""
    shifted = _scalar_step(index, node, "Add")
    scaled = shifted and _scalar_step(index, index.producer.get(shifted[0]), "Mul")
    if not (shifted and scaled and index.chain(scaled[0], "Relu") and index.sole_consumer(scaled[0])):
        return None
    convolution = _plain_convolution(index, index.producer[scaled[0]].input[0])
    if convolution is None:
        return None
    scale, shift = scaled[1], shifted[1]
    weight, bias = (index.value(name) for name in convolution.input[1:])
    x = _convolve_as(writer, convolution, scale * weight, scale * bias + shift)
    bounds = sorted([shift, math.copysign(_LARGEST_HALF, scale)])  # TensorRT would fill in one that FP16 lacks
    return writer.add("Clip", x, *(writer.constant(str(bound), np.float32(bound)) for bound in bounds))


def gather_in_order(index: GraphIndex, writer: NodeWriter, node: onnx.NodeProto) -> str | None:
    """transformers reshapes its padding masks by picking each of their elements in turn."""
    if node.op_type != "GatherND" or node.input[1] not in index.constants:
        return None
    shape = index.shapes[node.input[0]]
    places = index.value(node.input[1])
    every_place = np.indices(shape).reshape(len(shape), -1).T
    if not np.array_equal(places.reshape(-1, places.shape[-1]), every_place):
        return None
    return writer.reshape(node.input[0], *index.shapes[node.output[0]])


def mask_of_keys(index: GraphIndex, writer: NodeWriter, node: onnx.NodeProto) -> str | None:
    """transformers repeats the mask of the keys for every query. The addition to the scores broadcasts it anyway."""
    if node.op_type != "Where" or not index.chain(node.input[0], "And"):
        return None
    repeats, mask = index.producer[node.input[0]].input
    only_repeats = repeats in index.constants and index.value(repeats).all()
    goes_to_scores = all(index.sole_consumer(user.output[0], "Softmax") for user in index.consumers(node.output[0]))
    if not (only_repeats and goes_to_scores and all(name in index.constants for name in node.input[1:])):
        return None
    remove_where(index.graph.value_info, lambda value: value.name == node.output[0])  # its shape changes
    return writer.add("Where", mask, *node.input[1:])


def scaled_queries(index: GraphIndex, writer: NodeWriter, node: onnx.NodeProto) -> str | None:
    """Attention's scale goes on the queries. That is less work, and the unscaled scores could overflow FP16."""
    scaled = _scalar_step(index, node, "Mul")
    if not (scaled and index.chain(scaled[0], "MatMul") and index.sole_consumer(scaled[0])):
        return None
    queries, keys = index.producer[scaled[0]].input
    if len(index.shapes[keys]) != 4:
        return None
    scale = writer.constant(str(scaled[1]), np.float32(scaled[1]))
    if index.chain(queries, "Transpose"):  # which must stay beside the product, for runtimes to fuse attention
        heads_first = index.producer[queries]
        queries = writer.add("Transpose", writer.add("Mul", heads_first.input[0], scale), **attributes(heads_first))
    else:
        queries = writer.add("Mul", queries, scale)
    return writer.add("MatMul", queries, keys)
