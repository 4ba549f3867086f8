"""The ONNX Runtime back end: the default with no GPU, and the reference for checks."""

import json
import tempfile
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx.parser
import onnxruntime
import PIL.Image

from detrt.core.canvas import Size
from detrt.core.detections import Detections, Image, size_of
from detrt.core.manifest import Manifest
from detrt.graph.integrity import blaming
from detrt.graph.model import load_model, manifest_of
from detrt.runtime.backend import STAGES, Pending, unpack
from detrt.runtime.cpu.rewrites import speed_up
from detrt.runtime.cpu.session import Session, open_session, settings_for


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


def unpack_canvas(
    manifest: Manifest, outputs: list[Any], inputs: dict[str, Any], frames: Sequence[Image]
) -> list[Detections]:
    """`inputs` are those that `paint_canvas` made of `frames`."""
    sizes = [(tuple(size), size_of(frame)) for size, frame in zip(inputs["size"].tolist(), frames, strict=False)]
    return unpack(outputs, sizes, manifest)


class CpuBackend:
    def __init__(self, model: Path | onnx.ModelProto, *, as_is: bool = False) -> None:
        """A graph is used up. With `as_is`, the model runs exactly as any other ONNX runtime would get it."""
        self._model, self._as_is = model if isinstance(model, Path) else None, as_is
        self._session, self.manifest = self._open(model)
        how = ", simulating TensorRT's INT8" if "disable_quant_qdq" in settings_for(self.manifest.quantization) else ""
        self.description = f"ONNX Runtime {onnxruntime.__version__} on the CPU{how}"

    def _open(self, model: Path | onnx.ModelProto, **options: Any) -> tuple[Session, Manifest]:
        graph, manifest = load_model(model) if isinstance(model, Path) else (model, manifest_of(model))
        with self._blaming():
            graph = graph if self._as_is else speed_up(graph)
            return open_session(graph, settings_for(manifest.quantization), **options), manifest

    def _blaming(self) -> AbstractContextManager[None]:
        return blaming(self._model) if self._model else nullcontext()

    def submit(self, frames: Sequence[Image]) -> Pending:
        inputs = paint_canvas(self.manifest, frames)
        with self._blaming():
            found = unpack_canvas(self.manifest, self._session.run(self.manifest.outputs, inputs), inputs, frames)
        return lambda: found

    def time_stages(self, frames: Sequence[Image]) -> dict[str, float]:
        began = time.perf_counter()
        inputs, resized = paint_canvas(self.manifest, frames), time.perf_counter()
        outputs, inferred = self._session.run(self.manifest.outputs, inputs), time.perf_counter()
        unpack_canvas(self.manifest, outputs, inputs, frames)
        spans = 1000 * np.diff([began, resized, inferred, time.perf_counter()])
        return dict(zip(STAGES[1:], spans.tolist(), strict=True))

    def time_layers(self, frames: Sequence[Image]) -> list[tuple[str, float]]:
        with tempfile.TemporaryDirectory() as folder:
            assert self._model, "only a file can be opened a second time"
            session, _ = self._open(self._model, enable_profiling=True, profile_file_prefix=f"{folder}/")
            for _ in range(3):  # the first two set up its memory
                session.run(self.manifest.outputs, paint_canvas(self.manifest, frames))
            events = json.loads(Path(session.end_profiling()).read_bytes())
        start = max(event["ts"] for event in events if event["name"] == "model_run")
        times, until = [], start
        for event in sorted((e for e in events if e["name"].endswith("_kernel_time")), key=lambda e: e["ts"]):
            if event["ts"] >= until:  # a loop's time includes that of its body
                name, until = event["name"].removesuffix("_kernel_time"), event["ts"] + event["dur"]
                times.append((f"{event['args']['op_name']} {name}", event["dur"] / 1000))
        return times

    def close(self) -> None:
        vars(self).pop("_session", None)  # frees its memory
