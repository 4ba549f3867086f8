"""Wide 3x3 convolutions with a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray, 2016.

ONNX Runtime convolves directly. Here the same result, to about 1e-5, comes from gathers and matrix products on
channels-last rows. On narrow or small feature maps the extra passes over memory would cost more than they save.
Each tile reads 6x6 pixels and gives 4x4.
"""

import math

import numpy as np
import onnx
from numpy.typing import NDArray

from detrt.graph.index import GraphIndex
from detrt.graph.model import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, attributes
from detrt.graph.writer import NodeWriter

MIN_CHANNELS = 256
MIN_PIXELS = 1500
TILES_AT_ONCE = 450  # so that what lies between the steps stays in the cache


def _evaluation(terms: int) -> NDArray[np.float64]:
    """The matrix that evaluates a polynomial at six points, the last at infinity. They round less than 0, ±1, ±2."""
    return np.vstack([np.vander([0, 1, -1, 0.5, -2], terms, increasing=True), np.eye(terms)[-1]])


def _along_both_axes(matrix: NDArray[np.floating]) -> NDArray[np.float32]:
    return np.kron(matrix, matrix).astype(np.float32)


# Toom-Cook's matrices.
_INPUT_TRANSFORM = _along_both_axes(np.linalg.inv(_evaluation(6)).T)  # [36, 36]
_KERNEL_TRANSFORM = _along_both_axes(_evaluation(3))  # [36, 9]
_OUTPUT_TRANSFORM = _along_both_axes(_evaluation(4).T)  # [16, 36]


class _Tiling:
    """Covers a batch of feature maps with tiles, and divides the tiles into chunks that are computed one by one."""

    def __init__(self, batch: int, height: int, width: int) -> None:
        self._batch = batch
        self._height = height
        self._width = width
        self._down = math.ceil(height / 4)
        self._across = math.ceil(width / 4)
        self.tiles = batch * self._down * self._across
        chunks = math.ceil(self.tiles / TILES_AT_ONCE)
        self.chunk_size = math.ceil(self.tiles / chunks)

    def input_pixels(self) -> NDArray[np.intp]:
        """[36, tiles]: the numbers of the pixels that each tile reads. One past the last stands for padding."""
        dy, dx, image, tile_y, tile_x = np.ogrid[:6, :6, : self._batch, : self._down, : self._across]
        y = 4 * tile_y + dy - 1
        x = 4 * tile_x + dx - 1
        inside = (y >= 0) & (y < self._height) & (x >= 0) & (x < self._width)
        pixel = (image * self._height + y) * self._width + x
        padding = self._batch * self._height * self._width
        return np.where(inside, pixel, padding).reshape(36, -1)

    def output_rows(self) -> NDArray[np.intp]:
        """[B, H, W]: each pixel's row, once the results of the chunks, each [16 * its tiles, C], are joined."""
        image, y, x = np.ogrid[: self._batch, : self._height, : self._width]
        tile = (image * self._down + y // 4) * self._across + x // 4
        place_in_tile = y % 4 * 4 + x % 4
        chunk_start = tile // self.chunk_size * self.chunk_size
        tiles_in_chunk = np.minimum(self.chunk_size, self.tiles - chunk_start)
        return 16 * chunk_start + place_in_tile * tiles_in_chunk + (tile - chunk_start)


def _is_suitable(index: GraphIndex, node: onnx.NodeProto) -> bool:
    """Whether it is a large, plain 3x3 convolution in FP32, with a bias, that keeps its input's size."""
    if node.op_type != "Conv" or len(node.input) != 3:
        return False
    source, weight, _ = node.input
    if weight not in index.constants or source not in index.shapes:
        return False
    input_shape = index.shapes[source]
    element_type, weight_shape = index.types[weight]
    settings = attributes(node)
    return (
        element_type == onnx.TensorProto.FLOAT
        and weight_shape[1:] == [input_shape[1], 3, 3]
        and min(weight_shape[:2]) >= MIN_CHANNELS
        and math.prod(input_shape[2:]) >= MIN_PIXELS
        and settings.get("pads") == [1, 1, 1, 1]
        and settings.get("strides", [1, 1]) == [1, 1]
        and settings.get("dilations", [1, 1]) == [1, 1]
    )


def winograd(index: GraphIndex, writer: NodeWriter, node: onnx.NodeProto) -> str | None:
    """The rule that replaces a suitable convolution."""
    if not _is_suitable(index, node):
        return None
    source, weight, bias = node.input
    name = node.output[0]
    batch, channels, height, width = index.shapes[source]
    output_channels = index.shapes[weight][0]
    taps = index.value(weight).transpose(2, 3, 1, 0).reshape(9, -1)
    kernel = writer.constant(weight, (_KERNEL_TRANSFORM @ taps).reshape(36, channels, output_channels))

    rows = writer.add("Transpose", source, perm=TO_CHANNELS_LAST)
    rows = writer.reshape(rows, -1, channels)
    padding = writer.constant(f"zeros{channels}", np.zeros((1, channels), np.float32))
    rows = writer.add("Concat", rows, padding, axis=0)

    tiling = _Tiling(batch, height, width)
    pixels = tiling.input_pixels()
    chunks = []
    for start in range(0, tiling.tiles, tiling.chunk_size):
        chunk_pixels = writer.constant(f"{name}/{start}", pixels[:, start : start + tiling.chunk_size])
        x = writer.add("Gather", rows, chunk_pixels)  # [36, tiles, in]
        x = writer.add("MatMul", writer.constant("input", _INPUT_TRANSFORM), writer.reshape(x, 36, -1))
        x = writer.add("MatMul", writer.reshape(x, 36, -1, channels), kernel)  # [36, tiles, out]
        x = writer.add("MatMul", writer.constant("output", _OUTPUT_TRANSFORM), writer.reshape(x, 36, -1))
        x = writer.add("Add", writer.reshape(x, -1, output_channels), bias)  # [16 * tiles, out]
        chunks.append(x)
    x = writer.add("Concat", *chunks, axis=0)
    x = writer.add("Gather", x, writer.constant(f"{name}/order", tiling.output_rows()))  # [B, H, W, out]
    return writer.add("Transpose", x, perm=TO_CHANNELS_FIRST)
