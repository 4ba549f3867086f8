"""Wide 3x3 convolutions with a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray, 2016.

ONNX Runtime convolves directly. Here the same result, to about 1e-5, comes from gathers and matrix products on
channels-last rows. On narrow or small feature maps the extra passes over memory would cost more than they save.
"""

import math
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from detrt.graph.model import attributes
from detrt.graph.writer import Writer

MIN_CHANNELS, MIN_PIXELS = 256, 3000
TILES_AT_ONCE = 450  # so that what lies between the steps stays in the cache


def _evaluation(terms: int) -> NDArray[np.float64]:
    """Evaluates a polynomial at six points, the last at infinity. These round less than 0, ±1 and ±2."""
    return np.vstack([np.vander([0, 1, -1, 0.5, -2], terms, increasing=True), np.eye(terms)[-1]])


# Toom-Cook's matrices along both axes: [36, 36], [36, 9] and [16, 36].
_TO_INPUT, _TO_KERNEL, _TO_OUTPUT = (
    np.kron(matrix, matrix).astype(np.float32)
    for matrix in (np.linalg.inv(_evaluation(6)).T, _evaluation(3), _evaluation(4).T)
)


def _tiling(batch: int, height: int, width: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The pixel at each [36, tile], with one past the last for padding; and each pixel's place and tile."""
    down, across = -(-height // 4), -(-width // 4)
    dy, dx, image, y, x = np.ogrid[:6, :6, :batch, :down, :across]
    y, x = 4 * y + dy - 1, 4 * x + dx - 1
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    pixels = np.where(inside, (image * height + y) * width + x, batch * height * width).reshape(36, -1)
    image, y, x = np.ogrid[:batch, :height, :width]
    return pixels, y % 4 * 4 + x % 4, (image * down + y // 4) * across + x // 4


def _suits(node: onnx.NodeProto, shape: list[int], weight: list[int]) -> bool:
    settings = attributes(node)
    plain = all(step == 1 for name in ("strides", "dilations") for step in settings.get(name, ()))
    large = min(weight[:2]) >= MIN_CHANNELS and math.prod(shape[2:]) >= MIN_PIXELS
    return plain and large and weight[1:] == [shape[1], 3, 3] and settings.get("pads") == [1] * 4


def winograd(writer: Writer, node: onnx.NodeProto) -> str | None:
    biased = node.op_type == "Conv" and len(node.input) == 3 and writer.is_constant(node.input[1])
    if not biased or node.input[0] not in writer.types:
        return None
    (_, shape), (kind, sizes) = (writer.types[name] for name in node.input[:2])
    if kind != onnx.TensorProto.FLOAT or not _suits(node, shape, sizes):
        return None
    step, shaped, constant, name = writer.step, writer.shaped, writer.constant, node.output[0]
    (outputs, channels), taps = sizes[:2], writer.value(node.input[1]).transpose(2, 3, 1, 0).reshape(9, -1)
    kernel = constant(node.input[1], (_TO_KERNEL @ taps).reshape(36, channels, -1))
    pixels, place, tile = _tiling(shape[0], *shape[2:])
    rows = shaped(step("Transpose", node.input[0], perm=[0, 2, 3, 1]), -1, channels)
    rows = step("Concat", rows, constant(f"zeros{channels}", np.zeros((1, channels), np.float32)), axis=0)
    tiles, parts = pixels.shape[1], []
    size = math.ceil(tiles / math.ceil(tiles / TILES_AT_ONCE))
    for start in range(0, tiles, size):
        x = step("Gather", rows, constant(f"{name}/{start}", pixels[:, start : start + size]))
        x = step("MatMul", constant("input", _TO_INPUT), shaped(x, 36, -1))
        x = step("MatMul", shaped(x, 36, -1, channels), kernel)
        x = step("MatMul", constant("output", _TO_OUTPUT), shaped(x, 36, -1))
        parts.append(step("Add", shaped(x, -1, outputs), node.input[2]))
    first = tile // size * size  # of each pixel's part
    order = 16 * first + place * np.minimum(size, tiles - first) + tile - first
    x = step("Gather", step("Concat", *parts, axis=0), constant(f"{name}/order", order))
    return step("Transpose", x, perm=[0, 3, 1, 2])
