"""The ONNX Runtime back end: the default with no GPU, and the reference for checks."""

import os
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import PIL.Image

from detrt.canvas import Size
from detrt.detections import Image, size_of
from detrt.errors import DetrtError
from detrt.files import require_file
from detrt.manifest import OUTPUTS, Manifest
from detrt.runtime.backend import Pending, unpack


def resize(frame: Image, size: Size, antialias: bool) -> Image:
    if antialias:  # Pillow's, as in DETR's training
        return np.asarray(PIL.Image.fromarray(frame).resize(size, PIL.Image.Resampling.BILINEAR))
    # OpenCV's faster INTER_LINEAR rounds one value in ten the wrong way.
    return cv2.resize(frame, size, interpolation=cv2.INTER_LINEAR_EXACT)


def paint_canvas(manifest: Manifest, frames: Sequence[Image]) -> dict[str, np.ndarray]:
    """The model's two inputs. Slots beyond `frames` are left empty."""
    image = np.zeros((manifest.batch, *manifest.canvas[::-1], 3), np.uint8)
    size = np.zeros((manifest.batch, 2), np.int32)
    for slot, frame in enumerate(frames):
        width, height = size[slot] = manifest.resize.fitted(size_of(frame), manifest.canvas)
        image[slot, :height, :width] = resize(frame, (width, height), manifest.resize.antialias)
    return {"image": image, "size": size}


def open_session(model: str | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors reach us as exceptions
    if hasattr(os, "sched_getaffinity") and len(cores := os.sched_getaffinity(0)) < (os.cpu_count() or 0):
        options.intra_op_num_threads = len(cores)  # it would start a thread on every core of the host
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    options.add_session_config_entry("session.force_spinning_stop", "1")  # frees the cores between frames
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class CpuBackend:
    description = f"ONNX Runtime {onnxruntime.__version__} on the CPU"

    def __init__(self, path: Path) -> None:
        require_file(path)
        try:
            self._session = open_session(str(path))
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise DetrtError(f"{path} is damaged or is not an ONNX model. Export it again. ({error})") from error
        self.manifest = Manifest.from_metadata(self._session.get_modelmeta().custom_metadata_map, path)

    def submit(self, frames: Sequence[Image]) -> Pending:
        inputs = paint_canvas(self.manifest, frames)
        sizes = [(tuple(size), size_of(frame)) for size, frame in zip(inputs["size"], frames, strict=False)]
        found = unpack(self._session.run(OUTPUTS, inputs), sizes, self.manifest.labels)
        return lambda: found

    def close(self) -> None:
        self._session = None
