"""Rewrites an exported graph, as it is loaded, into one that ONNX Runtime runs faster with the same results."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from detrt.core.operators import MultiLevelRoIAlign
from detrt.graph.lowering import define, operator_of
from detrt.graph.model import attributes, detection_nodes, tensor_types
from detrt.graph.plugin_free.roi_align import has_standard_form, roi_align_graph
from detrt.graph.writer import Writer, rewrite
from detrt.runtime.cpu.winograd import winograd

_GATHERED = 1 << 20  # feature values at once, which then stay in the cache
_NARROW = 64  # output channels
_CONTRIB = "com.microsoft"
_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST, _MIDDLE_SWAPPED = [0, 2, 3, 1], [0, 3, 1, 2], [0, 2, 1, 3]
_STEM = {"strides": [2, 2], "pads": [3, 3, 3, 3], "dilations": [1, 1]}


def _integer_input(writer: Writer, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The DQ and the Q before a convolution, if they are placed for the CPU."""
    pair = writer.traced(node.input[0], "DequantizeLinear", "QuantizeLinear") if node.op_type == "Conv" else []
    return pair if pair and writer.types[pair[0].input[-1]][0] == TensorProto.UINT8 else []


def stem(writer: Writer, node: onnx.NodeProto) -> str | None:
    """ResNet's first convolution in INT8, as a 4x4 one over cells of 2x2 pixels. The fast kernels need 4 channels."""
    pair = _integer_input(writer, node)
    if not pair or not (weights := writer.traced(node.input[1], "DequantizeLinear")):
        return None
    (batch, channels, height, width), (steps, *scales) = writer.types[node.input[0]][1], weights[0].input
    ordinary = all(attributes(node).get(name, [1, 1]) == value for name, value in _STEM.items())
    if not ordinary or writer.types[steps][1][1:] != [3, 7, 7] or channels != 3 or height % 2 or width % 2:
        return None
    step, shaped, (pixels, *grid) = writer.step, writer.shaped, pair[1].input
    x = step("QuantizeLinear", shaped(pixels, batch, 3, -1), *grid)
    for view in (batch, 3, height // 2, -1), (-1, 6, width // 2, 2):  # one axis at a time is several times faster
        x = step("Transpose", shaped(x, *view), perm=_MIDDLE_SWAPPED)
    x = step("Transpose", shaped(x, batch, height // 2, width // 2, 12), perm=_TO_CHANNELS_FIRST)
    cells = np.pad(writer.value(steps), [(0, 0), (0, 0), (1, 0), (1, 0)]).reshape(-1, 3, 4, 2, 4, 2)
    kernel = writer.constant(steps, cells.transpose(0, 1, 3, 5, 2, 4).reshape(-1, 12, 4, 4))
    inputs = step("DequantizeLinear", x, *grid), step("DequantizeLinear", kernel, *scales, axis=0), *node.input[2:]
    return step("Conv", *inputs, pads=[2, 2, 1, 1])


def planar(writer: Writer, node: onnx.NodeProto) -> str | None:
    """INT8 convolutions are channels-last. ONNX Runtime would move the normalisation into that layout too, where its
    loops are three long and take a tenth of the model's time. It does not move past a change of rank.
    """
    shape = writer.types.get(node.input[0], (0, []))[1] if node.op_type == "QuantizeLinear" else []
    if len(shape) != 4 or shape[1] != 3:
        return None
    rows = writer.shaped(node.input[0], shape[0], 3, -1)
    return writer.shaped(writer.step("QuantizeLinear", rows, *node.input[1:]), *shape)


def pointwise(writer: Writer, node: onnx.NodeProto) -> str | None:
    """A narrow float 1x1 convolution after INT8 ones, such as the RPN's last. Its time would go on making floats of
    its input, so it multiplies the integers instead, by weights of two bytes each.
    """
    if not (pair := _integer_input(writer, node)) or len(node.input) < 3 or not writer.is_constant(node.input[1]):
        return None
    before, shape, after = (writer.types[name][1] for name in (*node.input[:2], node.output[0]))
    (steps, scale, zero), name = pair[0].input, node.output[0]
    if shape[1:] != [before[1], 1, 1] or before[2:] != after[2:] or shape[0] > _NARROW:
        return None
    weight = writer.value(node.input[1])[:, :, 0, 0].T
    unit = np.abs(weight).max(0, initial=1e-30) / 127
    coarse = np.rint(weight / unit)
    digits = np.hstack([coarse, np.rint((weight / unit - coarse) * 254)]) + 128  # unsigned ones never saturate
    worth = np.vstack([np.diag(unit), np.diag(unit / 254)]) * writer.value(scale)
    step, constant = writer.step, writer.constant
    x = step("Transpose", steps, perm=_TO_CHANNELS_LAST)
    x = step("MatMulInteger", x, constant(name, digits.astype(np.uint8)), zero, constant("middle", np.uint8(128)))
    x = step("MatMul", step("Cast", x, to=TensorProto.FLOAT), constant(f"{name}/worth", worth))
    return step("Transpose", step("Add", x, node.input[2]), perm=_TO_CHANNELS_FIRST)


def attention(writer: Writer, node: onnx.NodeProto) -> str | None:
    """Flash attention, which never holds all the weights at once. It takes no mask, so that becomes one more feature
    of each key, against a 1 in each query.
    """
    chain = node.op_type == "Transpose" and writer.traced(node.input[0], "MatMul", "Softmax", "Add", "MatMul")
    if not chain:
        return None
    turns = [writer.traced(name, "Transpose") for name in (*chain[3].input, chain[0].input[1])]
    orders = [attributes(turn)["perm"] for each in ([node], *turns) for turn in each]
    if orders != [_MIDDLE_SWAPPED, _MIDDLE_SWAPPED, _TO_CHANNELS_LAST, _MIDDLE_SWAPPED]:
        return None
    (q, k, v), mask, step, shaped = (turn.input[0] for (turn,) in turns), chain[2].input[1], writer.step, writer.shaped
    (batch, queries, heads, _), keys = writer.types[q][1], writer.types[k][1][1]
    if writer.types[mask] != (TensorProto.FLOAT, [batch, 1, 1, keys]):
        return None
    ones = writer.constant(f"{batch}x{queries}x{heads}", np.ones((batch, queries, heads, 1), np.float32))
    masks = shaped(shaped(mask, batch, keys, 1, 1), batch, keys, heads, 1, op="Expand")
    inputs = [shaped(x, 0, 0, -1) for x in (step("Concat", q, ones, axis=3), step("Concat", k, masks, axis=3), v)]
    return shaped(step("MultiHeadAttention", *inputs, num_heads=heads, scale=1.0, domain=_CONTRIB), 0, 0, heads, -1)


def speed_up(model: onnx.ModelProto) -> onnx.ModelProto:
    """Changes `model`, and returns it."""
    types = tensor_types(model.graph)
    for node in detection_nodes(model):
        op = operator_of(node)
        # ONNX Runtime's RoiAlign reads one channel at a time. Gathering whole pixels is several times faster.
        if isinstance(op, MultiLevelRoIAlign) and has_standard_form(op):
            define(model, node, roi_align_graph(op, [types[name] for name in node.input], _GATHERED, by_matmul=True))
    model.opset_import.append(helper.make_opsetid(_CONTRIB, 1))
    for rule in stem, planar, pointwise, attention, winograd:
        rewrite(model, rule)
    return model
