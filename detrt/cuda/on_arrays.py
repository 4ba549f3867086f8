"""Runs one kernel on numpy arrays, through any driver, to compare it with another implementation."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from detrt.core.canvas import Size
from detrt.core.detections import Image, size_of
from detrt.core.operators import BatchedNMS, MultiLevelRoIAlign
from detrt.cuda.driver import Driver
from detrt.cuda.launchers import Pyramid, kernels_for, nms_workspace_size, roi_align_workspace_size


def in_layout(array: np.ndarray, layout: str) -> np.ndarray:
    """NCHW values as a TensorRT format stores them: LINEAR, HWC or HWC8."""
    if layout == "LINEAR":
        return array
    padding = -array.shape[1] % 8 if layout == "HWC8" else 0
    return np.pad(array.transpose(0, 2, 3, 1), [(0, 0)] * 3 + [(0, padding)], constant_values=np.nan)


@contextmanager
def on_device(
    driver: Driver, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
) -> Iterator[tuple[list[int], list[int], int]]:
    """Yields the inputs' addresses, the outputs' and a stream. When the block ends, `outputs` are filled.

    Each array gets exactly its own size, and outputs start full of junk, so that a kernel's slip shows.
    """
    with driver.current(), ExitStack() as stack:
        stream = driver.create_stream()
        stack.callback(driver.destroy_stream, stream)
        buffers: list[tuple[int, np.ndarray]] = []
        for array in (*inputs, *outputs):
            address = driver.allocate(array.nbytes)
            pinned = driver.allocate_pinned(array.nbytes)
            stack.callback(driver.free, address)
            stack.callback(driver.free_pinned, pinned)
            is_input = len(buffers) < len(inputs)
            pinned[:] = np.frombuffer(array.tobytes(), np.uint8) if is_input else 0xFF
            driver.upload(address, pinned, stream)
            buffers.append((address, pinned))
        addresses = [address for address, _ in buffers]
        yield addresses[: len(inputs)], addresses[len(inputs) :], stream
        for array, (address, pinned) in zip(outputs, buffers[len(inputs) :], strict=True):
            driver.download(pinned, address, stream)
            driver.synchronize(stream)
            array[...] = pinned.view(array.dtype).reshape(array.shape)


def resize(driver: Driver, frame: Image, canvas: Size, size: Size, antialias: bool) -> list[np.ndarray]:
    """The canvas, and the size that the kernel wrote."""
    outputs: list[np.ndarray] = [np.empty((canvas[1], canvas[0], 3), np.uint8), np.empty(2, np.int32)]
    with on_device(driver, [frame], outputs) as ((source,), (image, written), stream):
        kernels_for(driver).resize((source, image, written), size_of(frame), canvas, size, antialias, stream)
    return outputs


def nms(driver: Driver, op: BatchedNMS, boxes: np.ndarray, scores: np.ndarray, junk: int = 0xFF) -> list[np.ndarray]:
    """`junk` fills the workspace."""
    slots = len(boxes), op.max_output
    outputs: list[np.ndarray] = [np.empty((*slots, 4), np.float32), np.empty(slots, np.float32)]
    outputs += [np.empty(slots, np.int32), np.empty(len(boxes), np.int32)]
    workspace = np.full(nms_workspace_size(op, scores.shape), junk, np.uint8)
    with on_device(driver, [boxes, scores, workspace], outputs) as (source, target, stream):
        kernels_for(driver).nms(op, scores.shape, source[:2], target, source[2], stream)
    return outputs


def roi_align(
    driver: Driver, op: MultiLevelRoIAlign, boxes: np.ndarray, features: Sequence[np.ndarray], layout: str
) -> np.ndarray:
    stored = [in_layout(level, layout) for level in features]
    pooled = np.empty((*boxes.shape[:2], op.output_height, op.output_width, features[0].shape[1]), features[0].dtype)
    workspace = np.empty(roi_align_workspace_size(*boxes.shape[:2]), np.uint8)
    with on_device(driver, [boxes, *stored], [pooled, workspace]) as (source, target, stream):
        stride = 0 if layout == "LINEAR" else stored[0].shape[3]
        pyramid = Pyramid(source[1:], [level.shape for level in features], pooled.dtype == np.float16, stride)
        kernels_for(driver).roi_align(op, source[0], boxes.shape[1], pyramid, target[0], target[1], stream)
    return pooled
