"""Takes a tiny generated model through each kernel, plugin and precision and the CUDA graph, on this GPU."""

import logging
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import cv2

from detrt.api.build import build_engine
from detrt.api.calibrate import calibrate
from detrt.core.drafts import work_folder
from detrt.core.errors import DetrtError, GpuUnavailableError
from detrt.core.matching import ENGINE, compare
from detrt.core.precisions import PRECISIONS
from detrt.cuda.machine import open_driver
from detrt.doctor import kernel_tests
from detrt.doctor.findings import Finding, isolated
from detrt.doctor.tiny_model import CELL, COLUMNS, scene, tiny_model
from detrt.engines.library import load_library
from detrt.engines.sidecar import Sidecar
from detrt.graph.integrity import sealed
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend
from detrt.runtime.gpu.backend import SLOTS
from detrt.runtime.gpu.engine import open_engine

_SCENES = 10
_LOG_LINES = 60


class _SkippedError(Exception):
    """This machine lacks the feature by design."""


def write_samples(folder: Path) -> Path:
    """The model, and beside it the folder `scenes`."""
    (folder / "scenes").mkdir()
    for seed in range(_SCENES):
        (folder / f"scenes/{seed}.png").write_bytes(cv2.imencode(".png", scene(seed)[0])[1].tobytes())
    (folder / "tiny.onnx").write_bytes(sealed(tiny_model()))
    return folder / "tiny.onnx"


def _reference(folder: Path) -> str:
    model = write_samples(folder)
    frame, truth = scene(0, zoom=1)
    with closing(CpuBackend(model)) as backend:
        (found,) = detect_each(backend, [frame])
    cells = (found.xyxy[:, :2] // CELL).astype(int) @ [1, COLUMNS]
    classes_by_cell = sorted(zip(cells.tolist(), found.class_id.tolist(), strict=True))
    if classes_by_cell != sorted(2 * list(enumerate(truth))):  # the model gives two boxes for each square
        raise DetrtError("ONNX Runtime does not find the generated squares. Install another release of onnxruntime.")
    calibrate(model, folder / "scenes", folder / "tiny.int8.onnx", int8_share=1)
    return f"finds all {len(truth)} squares, and calibrates for INT8"


def _engine(folder: Path, precision: str, plugins: bool) -> str:
    model = folder / ("tiny.int8.onnx" if precision == "int8" else "tiny.onnx")
    path = folder / f"{precision}-{'plugins' if plugins else 'plain'}.engine"
    sidecar = build_engine(model, path, precision=precision, plugins=plugins, check=folder / "scenes", report=False)
    if plugins and not sidecar.plugins:
        raise DetrtError("It works only without plugins, so Faster R-CNN will be slower. The report has the cause.")
    if sidecar.safeguards:
        raise DetrtError(f"It works only as {sidecar.description}, which is slower. The report has the cause.")
    if not sidecar.checked:
        raise DetrtError("Its detections could not be confirmed. The report has the counts.")
    return "builds, and detects what the CPU does"


def _graph(folder: Path, name: str) -> str:
    if open_driver().binding == "pycuda":
        raise _SkippedError("pycuda has none, so frames run as plain launches")
    path = folder / name
    if not path.exists():
        raise _SkippedError("not tried, for want of the FP16 engine")
    frames = [scene(seed)[0] for seed in range(4 * SLOTS)]
    sidecar = Sidecar.load(path)
    with closing(open_engine(path, sidecar)) as backend, closing(CpuBackend(folder / "tiny.onnx")) as reference:
        pending = [backend.submit([frame]) for frame in frames]
        found = [wait()[0] for wait in pending]
        graphs = backend.graphs
        agreement = compare(zip(detect_each(reference, frames), found, strict=True), ENGINE["fp16"])
    if agreement.verdict != "passed":
        raise DetrtError(f"Replayed frames differ from the CPU's: {agreement}.")
    if not graphs:
        raise DetrtError("It cannot be captured, so frames run as slower plain launches. The report has the cause.")
    return f"is captured and replayed: {agreement.matched} detections match"


def _attempt(topic: str, test: Callable[[], str]) -> Iterator[Finding]:
    """Takes over the log of its process. A failure keeps the warnings and the last messages."""
    last: deque[str] = deque(maxlen=_LOG_LINES)
    warnings: list[str] = []

    class Keeper(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            (warnings if record.levelno >= logging.WARNING else last).append(record.getMessage())

    log = logging.getLogger("detrt")
    log.handlers = [Keeper()]
    log.propagate = False
    log.setLevel(logging.DEBUG)
    try:
        yield Finding(topic, test())
    except _SkippedError as reason:
        yield Finding(topic, str(reason), "note")
    except Exception as error:
        yield Finding(topic, str(error) or repr(error), "problem", log=(*last, *warnings, traceback.format_exc()))


def selftest() -> Iterator[Finding]:
    """Each test has a process of its own, since a fault on the GPU spoils the whole CUDA context."""

    def run(topic: str, test: Callable[[], str]) -> Finding:
        return isolated(topic, _attempt, topic, test)[0]

    with work_folder() as folder:
        reference = run("Test: CPU", partial(_reference, folder))
        yield reference
        try:
            open_driver()
        except GpuUnavailableError as error:
            yield Finding("Test: GPU", f"not run. {error}", "problem")
            return
        for title, test in (
            ("resize", kernel_tests.resize),
            ("NMS", kernel_tests.nms),
            ("RoIAlign", kernel_tests.roi_align),
        ):
            yield run(f"Test: {title}", test)
        if reference.state == "problem":
            return
        try:
            plugins = load_library().has_plugins
        except GpuUnavailableError as error:
            yield Finding("Test: engines", f"not run. {error}", "problem")
            return
        builds = [(precision, plugins) for precision in PRECISIONS]
        if plugins:
            builds.append(("fp16", False))
        for precision, with_plugins in builds:
            topic = f"Test: {precision.upper()}, {'plugins' if with_plugins else 'no plugins'}"
            yield run(topic, partial(_engine, folder, precision, with_plugins))
        yield run("Test: CUDA graph", partial(_graph, folder, f"fp16-{'plugins' if plugins else 'plain'}.engine"))
