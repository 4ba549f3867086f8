"""Runs one kernel on arrays, through any driver."""

from contextlib import ExitStack, contextmanager

import numpy as np

from detrt.cuda.launchers import Pyramid, kernels_for, nms_workspace_size
from tests.doubles.plugin_host import in_layout


@contextmanager
def on_device(driver, inputs, outputs):
    """Yields both lists' addresses and a stream. Each array gets exactly its own size; outputs start dirty."""
    with driver.current(), ExitStack() as stack:
        stream = driver.create_stream()
        stack.callback(driver.destroy_stream, stream)
        buffers = []
        for array in (*inputs, *outputs):
            address, pinned = driver.allocate(array.nbytes), driver.allocate_pinned(array.nbytes)
            stack.callback(driver.free, address)
            stack.callback(driver.free_pinned, pinned)
            pinned[:] = np.frombuffer(array.tobytes(), np.uint8) if len(buffers) < len(inputs) else 0xFF
            driver.upload(address, pinned, stream)
            buffers.append((address, pinned))
        addresses = [address for address, _ in buffers]
        yield addresses[: len(inputs)], addresses[len(inputs) :], stream
        for array, (address, pinned) in zip(outputs, buffers[len(inputs) :], strict=True):
            driver.download(pinned, address, stream)
            driver.synchronize(stream)
            array[...] = pinned.view(array.dtype).reshape(array.shape)


def resize(driver, frame, canvas, size, antialias):
    outputs = np.empty((canvas[1], canvas[0], 3), np.uint8), np.empty(2, np.int32)
    with on_device(driver, [frame], outputs) as (source, target, stream):
        kernels_for(driver).resize((*source, *target), frame.shape[1::-1], canvas, size, antialias, stream)
    return outputs


def nms(driver, op, boxes, scores, junk=0xFF):
    slots = len(boxes), op.max_output
    outputs = [np.empty((*slots, 4), np.float32), np.empty(slots, np.float32), np.empty(slots, np.int32)]
    outputs.append(np.empty(len(boxes), np.int32))
    workspace = np.full(nms_workspace_size(op, scores.shape), junk, np.uint8)
    with on_device(driver, [boxes, scores, workspace], outputs) as (source, target, stream):
        kernels_for(driver).nms(op, scores.shape, source[:2], target, source[2], stream)
    return outputs


def roi_align(driver, op, boxes, features, layout):
    stored = [in_layout(level, layout) for level in features]
    pooled = np.empty((*boxes.shape[:2], op.output_height, op.output_width, features[0].shape[1]), features[0].dtype)
    with on_device(driver, [boxes, *stored], [pooled]) as (source, target, stream):
        stride = 0 if layout == "LINEAR" else stored[0].shape[3]
        pyramid = Pyramid(source[1:], [level.shape for level in features], pooled.dtype == np.float16, stride)
        kernels_for(driver).roi_align(op, source[0], boxes.shape[1], pyramid, target[0], stream)
    return pooled
