"""Rewrites an exported graph, as it is loaded, into one that ONNX Runtime runs faster with the same results."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from detrt.core.operators import MultiLevelRoIAlign
from detrt.graph.functions import attach_own_function
from detrt.graph.index import GraphIndex
from detrt.graph.lowering import operator_of
from detrt.graph.model import (
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    TensorType,
    attributes,
    detection_nodes,
    tensor_types,
)
from detrt.graph.plugin_free.roi_align import has_standard_form, roi_align_graph
from detrt.graph.writer import NodeWriter, rewrite
from detrt.runtime.cpu.winograd import winograd

_MAX_GATHERED = 1 << 20  # feature values at once, which then stay in the cache
_MAX_POINTWISE_CHANNELS = 64  # of the output
_CONTRIB_DOMAIN = "com.microsoft"
_SWAP_MIDDLE_AXES = [0, 2, 1, 3]
_STEM_SETTINGS = {"strides": [2, 2], "pads": [3, 3, 3, 3], "dilations": [1, 1]}


def speed_up(model: onnx.ModelProto) -> onnx.ModelProto:
    """Applies every rewrite to `model`, and returns it."""
    _gather_whole_pixels(model)
    model.opset_import.append(helper.make_opsetid(_CONTRIB_DOMAIN, 1))
    rewrite(model, stem, planar, pointwise, attention, winograd)
    return model


def _gather_whole_pixels(model: onnx.ModelProto) -> None:
    """ONNX Runtime's RoiAlign reads one channel at a time. The plugin-free form is several times faster."""
    for node in detection_nodes(model):
        op = operator_of(node)
        if isinstance(op, MultiLevelRoIAlign) and has_standard_form(op):
            types = tensor_types(model.graph)
            inputs = [types[name] for name in node.input]
            attach_own_function(model, node, roi_align_graph(op, inputs, _MAX_GATHERED, by_matmul=True))


def _is_uint8_convolution(index: GraphIndex, node: onnx.NodeProto) -> bool:
    """Whether it is a convolution whose input passes through a Q and a DQ that are placed for the CPU."""
    if node.op_type != "Conv" or not index.chain(node.input[0], "DequantizeLinear", "QuantizeLinear"):
        return False
    zero_point = index.producer[node.input[0]].input[-1]
    return index.types[zero_point].element_type == TensorProto.UINT8


def stem(index: GraphIndex, writer: NodeWriter, node: onnx.NodeProto) -> str | None:
    """ResNet's first convolution in INT8, as a 4x4 one over cells of 2x2 pixels. The fast kernels need 4 channels."""
    if not _is_uint8_convolution(index, node) or not index.chain(node.input[1], "DequantizeLinear"):
        return None
    weight, *weight_grid = index.producer[node.input[1]].input  # a grid is a scale and a zero point
    batch, channels, height, width = index.shapes[node.input[0]]
    settings = attributes(node)
    is_stem = (
        channels == 3
        and index.shapes[weight][1:] == [3, 7, 7]
        and all(settings.get(name, [1, 1]) == value for name, value in _STEM_SETTINGS.items())
    )
    if not is_stem or height % 2 or width % 2:
        return None

    _, quantising = index.chain(node.input[0], "DequantizeLinear", "QuantizeLinear")
    pixels, *grid = quantising.input
    rows, columns = height // 2, width // 2
    x = writer.add("QuantizeLinear", writer.reshape(pixels, batch, 3, -1), *grid)
    # Moving one axis at a time is several times faster.
    x = writer.add("Transpose", writer.reshape(x, batch, 3, rows, -1), perm=_SWAP_MIDDLE_AXES)
    x = writer.add("Transpose", writer.reshape(x, -1, 6, columns, 2), perm=_SWAP_MIDDLE_AXES)
    x = writer.add("Transpose", writer.reshape(x, batch, rows, columns, 12), perm=TO_CHANNELS_FIRST)
    x = writer.add("DequantizeLinear", x, *grid)

    padded = np.pad(index.value(weight), [(0, 0), (0, 0), (1, 0), (1, 0)])  # [out, 3, 8, 8]
    by_cell = padded.reshape(-1, 3, 4, 2, 4, 2).transpose(0, 1, 3, 5, 2, 4).reshape(-1, 12, 4, 4)
    kernel = writer.add("DequantizeLinear", writer.constant(weight, by_cell), *weight_grid, axis=0)
    return writer.add("Conv", x, kernel, *node.input[2:], pads=[2, 2, 1, 1])


def planar(index: GraphIndex, writer: NodeWriter, node: onnx.NodeProto) -> str | None:
    """Keeps the image's normalisation channels-first, by quantising its result as a tensor of three axes.

    INT8 convolutions are channels-last. ONNX Runtime would move the normalisation into that layout too, where its
    loops are three long and take a tenth of the model's time. It does not move past a change of rank.
    """
    if node.op_type != "QuantizeLinear":
        return None
    shape = index.shapes.get(node.input[0], [])
    if len(shape) != 4 or shape[1] != 3:
        return None
    x = writer.reshape(node.input[0], shape[0], 3, -1)
    x = writer.add("QuantizeLinear", x, *node.input[1:])
    return writer.reshape(x, *shape)


def pointwise(index: GraphIndex, writer: NodeWriter, node: onnx.NodeProto) -> str | None:
    """A narrow float 1x1 convolution after INT8 ones, such as the RPN's last, as a product of integers.

    Its time would go on making floats of its input. Each weight becomes two bytes, a coarse one and a fine one.
    """
    if not _is_uint8_convolution(index, node) or len(node.input) < 3 or node.input[1] not in index.constants:
        return None
    input_shape = index.shapes[node.input[0]]
    weight_shape = index.shapes[node.input[1]]
    is_pointwise = weight_shape[1:] == [input_shape[1], 1, 1] and input_shape[2:] == index.shapes[node.output[0]][2:]
    if not is_pointwise or weight_shape[0] > _MAX_POINTWISE_CHANNELS:
        return None

    integers, scale, zero_point = index.producer[node.input[0]].input
    weight = index.value(node.input[1])[:, :, 0, 0].T  # [in, out]
    unit = np.abs(weight).max(0, initial=1e-30) / 127
    coarse = np.rint(weight / unit)
    fine = np.rint((weight / unit - coarse) * 254)
    digits = (np.hstack([coarse, fine]) + 128).astype(np.uint8)  # unsigned ones never saturate
    place_values = np.vstack([np.diag(unit), np.diag(unit / 254)]) * index.value(scale)  # [2 * out, out]

    name = node.output[0]
    x = writer.add("Transpose", integers, perm=TO_CHANNELS_LAST)
    x = writer.add(
        "MatMulInteger", x, writer.constant(name, digits), zero_point, writer.constant("middle", np.uint8(128))
    )
    x = writer.add("Cast", x, to=TensorProto.FLOAT)
    x = writer.add("MatMul", x, writer.constant(f"{name}/worth", place_values))
    x = writer.add("Add", x, node.input[2])
    return writer.add("Transpose", x, perm=TO_CHANNELS_FIRST)


def _before_transpose(index: GraphIndex, tensor: str, permutation: list[int]) -> str | None:
    """The tensor of which `tensor` is this permutation, if a Transpose made it so."""
    node = index.producer.get(tensor)
    if node and node.op_type == "Transpose" and attributes(node)["perm"] == permutation:
        return node.input[0]
    return None


def attention(index: GraphIndex, writer: NodeWriter, node: onnx.NodeProto) -> str | None:
    """Flash attention, which never holds all the weights at once.

    It takes no mask, so a mask becomes one more feature of each key, against a 1 in each query.
    """
    if node.op_type != "Transpose":
        return None
    masked_chain = index.chain(node.input[0], "MatMul", "Softmax", "Add", "MatMul")
    chain = masked_chain or index.chain(node.input[0], "MatMul", "Softmax", "MatMul")
    if not chain or attributes(node)["perm"] != _SWAP_MIDDLE_AXES:
        return None
    mixing, *_, scoring = chain
    queries = _before_transpose(index, scoring.input[0], _SWAP_MIDDLE_AXES)  # each is [B, tokens, heads, features]
    keys = _before_transpose(index, scoring.input[1], TO_CHANNELS_LAST)
    values = _before_transpose(index, mixing.input[1], _SWAP_MIDDLE_AXES)
    if not (queries and keys and values):
        return None
    batch, query_count, heads, _ = index.shapes[queries]
    key_count = index.shapes[keys][1]
    if masked_chain:
        mask = masked_chain[2].input[1]
        if index.types[mask] != TensorType(TensorProto.FLOAT, [batch, 1, 1, key_count]):
            return None
        ones = np.ones((batch, query_count, heads, 1), np.float32)
        mask = writer.reshape(mask, batch, key_count, 1, 1)
        mask = writer.add("Expand", mask, writer.shape(batch, key_count, heads, 1))
        queries = writer.add("Concat", queries, writer.constant(f"{batch}x{query_count}x{heads}", ones), axis=3)
        keys = writer.add("Concat", keys, mask, axis=3)
    heads_joined = [writer.reshape(tensor, 0, 0, -1) for tensor in (queries, keys, values)]
    x = writer.add("MultiHeadAttention", *heads_joined, num_heads=heads, scale=1.0, domain=_CONTRIB_DOMAIN)
    return writer.reshape(x, 0, 0, heads, -1)
