"""Rewrites an exported graph into one that TensorRT runs with less memory traffic, and the same results.

It happens at build time, so files that were exported earlier gain too. `benchmarks/plans.py` measures it.
"""

from collections import defaultdict

import numpy as np
import onnx

from detrt.core.manifest import INPUTS
from detrt.graph.model import attributes, drop_unused_weights, replace_all
from detrt.graph.writer import Writer, rewrite

_TO_CHANNELS_FIRST = [0, 3, 1, 2]
_NARROW = 64  # output channels


def normalisation(writer: Writer, node: onnx.NodeProto) -> str | None:
    """Normalises channels-last, as the frame arrives. As exported, it takes two kernels and an FP32 copy."""
    chain = node.op_type == "Mul" and writer.traced(node.input[0], "Mul", "Sub", "Concat", "Split", "Transpose", "Cast")
    if not chain:
        return None
    scaling, centring, joining, splitting, _, casting = chain
    if casting.input[0] != INPUTS[0] or joining.input[:] != splitting.output[::-1]:
        return None
    batch, _, height, width = writer.types[node.output[0]][1]
    mean = writer.constant("mean", writer.value(centring.input[1]).ravel())
    gain = writer.constant("gain", writer.value(scaling.input[1]).ravel())
    inside = writer.shaped(node.input[1], batch, height, width, 1)
    x = writer.step("Gather", casting.output[0], writer.constant("rgb", np.array([2, 1, 0])), axis=3)
    x = writer.step("Sub", x, mean)
    x = writer.step("Mul", x, gain)
    x = writer.step("Mul", x, inside)
    return writer.step("Transpose", x, perm=_TO_CHANNELS_FIRST)


def _is_narrow_pointwise(writer: Writer, node: onnx.NodeProto) -> bool:
    if node.op_type != "Conv" or len(node.input) != 3 or not all(map(writer.is_constant, node.input[1:])):
        return False
    outputs, _, *kernel = writer.types[node.input[1]][1]
    settings = attributes(node)
    plain = settings.get("group", 1) == 1 and settings.get("strides", [1, 1]) == [1, 1]
    return plain and not any(settings.get("pads", ())) and kernel == [1, 1] and outputs <= _NARROW


def join_sibling_convolutions(model: onnx.ModelProto) -> None:
    """Narrow 1x1 convolutions of one tensor, such as the RPN's last two, become one, which reads it once."""
    writer = Writer(model.graph, "joined")
    siblings: dict[str, list[onnx.NodeProto]] = defaultdict(list)
    for node in model.graph.node:
        if _is_narrow_pointwise(writer, node):
            siblings[node.input[0]].append(node)
    for node in model.graph.node:
        group = siblings[node.input[0]] if _is_narrow_pointwise(writer, node) else []
        if len(group) < 2:
            writer.nodes.append(node)
        elif node.output == group[0].output:
            weights = [writer.value(each.input[1]) for each in group]
            biases = [writer.value(each.input[2]) for each in group]
            weight = writer.constant(f"{node.output[0]}/weight", np.concatenate(weights))
            bias = writer.constant(f"{node.output[0]}/bias", np.concatenate(biases))
            widths = writer.constant(f"{node.output[0]}/widths", np.array(list(map(len, biases)), np.int64))
            joined = writer.step("Conv", node.input[0], weight, bias, kernel_shape=[1, 1])
            writer.step("Split", joined, widths, axis=1)
            writer.nodes[-1].output[:] = [each.output[0] for each in group]
    replace_all(model.graph.node, writer.nodes)


def streamline(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model` is used up."""
    rewrite(model, normalisation)
    join_sibling_convolutions(model)
    drop_unused_weights(model.graph)
    return onnx.shape_inference.infer_shapes(model)  # FP16 conversion needs the new tensors' types
