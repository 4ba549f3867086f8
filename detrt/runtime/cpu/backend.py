"""The ONNX Runtime back end: the default with no GPU, and the reference for checks."""

import json
import tempfile
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
import onnxruntime
import PIL.Image
from numpy.typing import NDArray

from detrt.core.canvas import Size
from detrt.core.detections import Detections, Image, size_of
from detrt.core.manifest import Manifest
from detrt.graph.integrity import blaming
from detrt.graph.model import load_model, manifest_of
from detrt.runtime.backend import STAGES, Pending, unpack
from detrt.runtime.cpu.rewrites import speed_up
from detrt.runtime.cpu.session import SIMULATED_INT8, Session, open_session, settings_for

Tensors = dict[str, NDArray[Any]]  # by name


def resize(frame: Image, size: Size, antialias: bool) -> Image:
    if antialias:  # Pillow's, as in DETR's training
        return np.asarray(PIL.Image.fromarray(frame).resize(size, PIL.Image.Resampling.BILINEAR))
    # OpenCV's faster INTER_LINEAR rounds one value in ten the wrong way.
    return cv2.resize(frame, size, interpolation=cv2.INTER_LINEAR_EXACT)


def paint_canvas(manifest: Manifest, frames: Sequence[Image]) -> Tensors:
    """The model's two inputs: the resized frames, each at the top left of a canvas, and their sizes there.

    Slots of the batch beyond `frames` are left empty.
    """
    canvas_width, canvas_height = manifest.canvas
    image = np.zeros((manifest.batch, canvas_height, canvas_width, 3), np.uint8)
    size = np.zeros((manifest.batch, 2), np.int32)
    for slot, frame in enumerate(frames):
        width, height = manifest.resize.fitted(size_of(frame), manifest.canvas)
        image[slot, :height, :width] = resize(frame, (width, height), manifest.resize.antialias)
        size[slot] = width, height
    return {"image": image, "size": size}


@dataclass(frozen=True)
class BatchOutputs:
    """What a graph gave for one batch of frames."""

    manifest: Manifest
    tensors: Tensors  # every output of the graph
    frame_sizes: list[Size]
    scaled_sizes: NDArray[np.int32]  # [B, 2]: each frame's width and height on the canvas; zero in an empty slot

    def detections(self, names: Sequence[str] | None = None) -> list[Detections]:
        """Each frame's detections. Give `names` if the graph has its own names for the manifest's outputs."""
        outputs = [self.tensors[name] for name in names or self.manifest.outputs]
        scaled_sizes = [(width, height) for width, height in self.scaled_sizes.tolist()]
        return unpack(outputs, list(zip(scaled_sizes, self.frame_sizes, strict=False)), self.manifest)


def open_model(model: onnx.ModelProto, manifest: Manifest, *, as_is: bool = False, **options: Any) -> Session:
    """A session for a graph with an exported model's inputs, and any outputs. Do not use `model` again.

    `as_is` skips the rewrites that make it faster, and `options` are ONNX Runtime's session options.
    """
    if not as_is:
        speed_up(model)
    return open_session(model, settings_for(manifest.quantization), **options)


def run_frames(
    session: Session, manifest: Manifest, frames: Sequence[Image], extra_inputs: Tensors | None = None
) -> BatchOutputs:
    """Paints up to a batch of frames on the canvas, and runs the graph on them."""
    inputs = paint_canvas(manifest, frames) | (extra_inputs or {})
    return _run_painted(session, manifest, frames, inputs)


def _run_painted(session: Session, manifest: Manifest, frames: Sequence[Image], inputs: Tensors) -> BatchOutputs:
    names = [output.name for output in session.get_outputs()]
    tensors = dict(zip(names, session.run(names, inputs), strict=True))
    return BatchOutputs(manifest, tensors, [size_of(frame) for frame in frames], inputs["size"])


class CpuBackend:
    """Detects with an exported model, given as a file or as a graph. A graph is taken apart, so do not use it again.

    With `as_is`, the model runs exactly as any other ONNX runtime would get it.
    """

    def __init__(self, model: Path | onnx.ModelProto, *, as_is: bool = False) -> None:
        self._path = model if isinstance(model, Path) else None
        self._as_is = as_is
        self._session, self.manifest = self._open(model)
        self.description = f"ONNX Runtime {onnxruntime.__version__} on the CPU"
        if SIMULATED_INT8 in settings_for(self.manifest.quantization):
            self.description += ", simulating TensorRT's INT8"

    def _open(self, model: Path | onnx.ModelProto, **options: Any) -> tuple[Session, Manifest]:
        if isinstance(model, Path):
            model, manifest = load_model(model)
        else:
            manifest = manifest_of(model)
        with self._blaming_file():
            return open_model(model, manifest, as_is=self._as_is, **options), manifest

    def _blaming_file(self) -> AbstractContextManager[None]:
        return blaming(self._path) if self._path else nullcontext()

    def submit(self, frames: Sequence[Image]) -> Pending:
        inputs = paint_canvas(self.manifest, frames)  # a frame that cannot be painted is no fault of the file
        with self._blaming_file():
            found = _run_painted(self._session, self.manifest, frames, inputs).detections()
        return lambda: found

    def time_stages(self, frames: Sequence[Image]) -> dict[str, float]:
        began = time.perf_counter()
        inputs = paint_canvas(self.manifest, frames)
        painted = time.perf_counter()
        outputs = _run_painted(self._session, self.manifest, frames, inputs)
        inferred = time.perf_counter()
        outputs.detections()
        unpacked = time.perf_counter()
        milliseconds = 1000 * np.diff([began, painted, inferred, unpacked])
        return dict(zip(STAGES[1:], milliseconds.tolist(), strict=True))  # a CPU has no upload

    def time_layers(self, frames: Sequence[Image]) -> list[tuple[str, float]]:
        assert self._path, "only a file can be opened a second time"
        with tempfile.TemporaryDirectory() as folder:
            session, _ = self._open(self._path, enable_profiling=True, profile_file_prefix=f"{folder}/")
            for _ in range(3):  # the first two set up its memory
                run_frames(session, self.manifest, frames)
            events = json.loads(Path(session.end_profiling()).read_bytes())
        return _layer_times(events)

    def close(self) -> None:
        vars(self).pop("_session", None)  # frees its memory


def _layer_times(events: Sequence[dict[str, Any]]) -> list[tuple[str, float]]:
    """Each layer's name and milliseconds in the last run of an ONNX Runtime profile."""
    kernels = [event for event in events if event["name"].endswith("_kernel_time")]
    counted_until = max(event["ts"] for event in events if event["name"] == "model_run")
    times = []
    for kernel in sorted(kernels, key=lambda kernel: kernel["ts"]):
        if kernel["ts"] < counted_until:  # it is of an earlier run, or in the body of a loop whose time includes it
            continue
        counted_until = kernel["ts"] + kernel["dur"]
        name = kernel["name"].removesuffix("_kernel_time")
        times.append((f"{kernel['args']['op_name']} {name}", kernel["dur"] / 1000))
    return times
