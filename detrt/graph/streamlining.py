"""Rewrites an exported graph into one that TensorRT runs with less memory traffic, and the same results.

It happens at build time, so files that were exported earlier gain too. `benchmarks/plans.py` measures it.
"""

from collections.abc import Sequence

import numpy as np
import onnx

from detrt.core.manifest import INPUTS
from detrt.graph.index import GraphIndex
from detrt.graph.model import TO_CHANNELS_FIRST, attributes, drop_unused_weights
from detrt.graph.writer import NodeWriter, rewrite

_MAX_JOINED_CHANNELS = 64  # of each convolution's output


def streamline(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the faster graph. It changes `model` on the way, so do not use that again."""
    rewrite(model, normalisation)
    join_sibling_convolutions(model)
    drop_unused_weights(model.graph)
    return onnx.shape_inference.infer_shapes(model)  # FP16 conversion needs the new tensors' types


def normalisation(index: GraphIndex, writer: NodeWriter, node: onnx.NodeProto) -> str | None:
    """Normalises channels-last, as the frame arrives. As exported, it takes two kernels and an FP32 copy."""
    if node.op_type != "Mul":  # the last step, which zeroes the padding
        return None
    reordering = ("Concat", "Split", "Transpose", "Cast")
    chain = index.chain(node.input[0], "Mul", "Sub", *reordering) or index.chain(node.input[0], "Mul", *reordering)
    if not chain:
        return None
    *arithmetic, joining, splitting, _, casting = chain  # a mean of zero leaves no Sub
    reads_image = casting.input[0] == INPUTS[0]
    reverses_colours = joining.input[:] == splitting.output[::-1]
    if not (reads_image and reverses_colours):
        return None

    batch, _, height, width = index.shapes[node.output[0]]
    inside = writer.reshape(node.input[1], batch, height, width, 1)
    x = writer.add("Gather", casting.output[0], writer.constant("rgb", np.array([2, 1, 0])), axis=3)
    for step in reversed(arithmetic):
        x = writer.add(step.op_type, x, writer.constant(step.op_type, index.value(step.input[1]).ravel()))
    x = writer.add("Mul", x, inside)
    return writer.add("Transpose", x, perm=TO_CHANNELS_FIRST)


def join_sibling_convolutions(model: onnx.ModelProto) -> None:
    """Narrow 1x1 convolutions of one tensor, such as the RPN's last two, become one, which reads it once."""
    index = GraphIndex(model.graph)
    writer = NodeWriter(model.graph, "joined")
    for node in model.graph.node:
        siblings = []
        if _is_narrow_pointwise(index, node):
            siblings = [other for other in index.consumers(node.input[0]) if _is_narrow_pointwise(index, other)]
        if len(siblings) < 2:
            writer.keep(node)
        elif node.output == siblings[0].output:
            _write_joined(index, writer, siblings)
    writer.finish()


def _is_narrow_pointwise(index: GraphIndex, node: onnx.NodeProto) -> bool:
    """Whether it is a plain 1x1 convolution with few output channels, and with constant weights and bias."""
    if node.op_type != "Conv" or len(node.input) != 3:
        return False
    if not all(name in index.constants for name in node.input[1:]):
        return False
    channels, _, *kernel = index.shapes[node.input[1]]
    settings = attributes(node)
    return (
        kernel == [1, 1]
        and channels <= _MAX_JOINED_CHANNELS
        and settings.get("group", 1) == 1
        and settings.get("strides", [1, 1]) == [1, 1]
        and not any(settings.get("pads", ()))
    )


def _write_joined(index: GraphIndex, writer: NodeWriter, convolutions: Sequence[onnx.NodeProto]) -> None:
    """One convolution with the channels of all, and a Split into their outputs."""
    first = convolutions[0]
    weights = [index.value(node.input[1]) for node in convolutions]
    biases = [index.value(node.input[2]) for node in convolutions]
    weight = writer.constant(f"{first.output[0]}/weight", np.concatenate(weights))
    bias = writer.constant(f"{first.output[0]}/bias", np.concatenate(biases))
    widths = writer.constant(f"{first.output[0]}/widths", np.array([len(each) for each in biases], np.int64))
    joined = writer.add("Conv", first.input[0], weight, bias, kernel_shape=[1, 1])
    writer.add("Split", joined, widths, axis=1)
    writer.rename_outputs(*(node.output[0] for node in convolutions))
