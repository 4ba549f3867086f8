"""Chooses and opens the back end for a model file."""

import logging
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from detrt.api.models.canvases import Canvases
from detrt.api.models.prepared import engine_for, named_model
from detrt.core.canvas import Size, round_canvas
from detrt.core.detections import Image, size_of
from detrt.core.errors import DetrtError, GpuUnavailableError
from detrt.core.files import require_file
from detrt.cuda.launchers import kernels_for
from detrt.cuda.machine import has_nvidia_gpu, open_driver
from detrt.engines.library import load_library
from detrt.families.names import classify
from detrt.runtime.backend import Backend, Pending, ProfiledBackend

log = logging.getLogger(__name__)


def choose_backend(model: str | Path, wanted: str | None) -> str:
    """The `wanted` one, or else TensorRT if it works. A GPU that cannot be used is reported."""
    if is_engine(Path(model)):
        if wanted == "cpu":
            raise DetrtError(f"{model} is a TensorRT engine. For the CPU, run the ONNX file that it came from.")
        return "tensorrt"
    if wanted == "cpu" or (wanted is None and not has_nvidia_gpu()):
        return "cpu"
    if wanted is None and _is_calibrated_for_cpu(Path(model)):
        return "cpu"
    try:
        driver = open_driver()
        load_library()
        kernels_for(driver)
    except GpuUnavailableError as error:
        if wanted:
            raise GpuUnavailableError(f"Cannot use TensorRT. {error}") from error
        log.warning("This machine has an NVIDIA GPU, but detrt must use the much slower CPU. %s", error)
        return "cpu"
    return "tensorrt"


def _is_calibrated_for_cpu(path: Path) -> bool:
    if path.suffix.lower() != ".onnx":
        return False
    from detrt.graph.model import load_model

    _, manifest = load_model(path)
    return manifest.quantization is not None and manifest.quantization.target == "cpu"


def is_engine(path: Path) -> bool:
    return path.suffix.lower() == ".engine"


def require_runnable(model: str | Path) -> str | None:
    """A named model's full name, or None for an .onnx or .engine file. Anything else is an error."""
    kind, name = classify(model)
    if kind not in ("ready", "torchvision", "hub"):
        how = "export_onnx(model, 'model.onnx')" if kind == "live" else f"detrt export {model} -o model.onnx"
        raise DetrtError(f"Only a named model, an .onnx file or an .engine file can run. Export this first: {how}")
    return None if kind == "ready" else str(name)


def require_named(models: Sequence[str | Path], canvas: Size | None) -> None:
    """Each model must be runnable, and a `canvas` needs one that is named."""
    names = [require_runnable(model) for model in models]
    if canvas and not any(names):
        raise DetrtError(f"{models[0]} has its canvas already. --size is for a named model; give it to detrt export.")


def file_for(model: str | Path, like: Size | None, canvas: Size | None) -> Path:
    """The file to run. A named model is exported on `canvas`, or else on the one for frames `like` these."""
    name = require_runnable(model)
    if not name:
        return Path(model)
    rule, onnx_file = named_model(name)
    return onnx_file(round_canvas(canvas) if canvas else rule.canvas_for(like))


def _require_runs_at(precision: str | None, path: Path, kind: str) -> None:
    """An engine and a calibrated file have one precision, and the CPU has no FP16."""
    if precision is None:
        return
    from detrt.engines.sidecar import Sidecar
    from detrt.graph.model import load_model

    if is_engine(path):
        built = Sidecar.load(path).precision
        if built != precision:
            raise DetrtError(f"{path} was built at {built.upper()}. Leave out --precision, or run its ONNX file.")
    elif load_model(path)[1].quantization:
        if precision != "int8":
            raise DetrtError(f"{path} is calibrated for INT8. For --precision {precision}, run the original model.")
    elif precision == "int8":
        target = " --for cpu" if kind == "cpu" else ""
        command = f"detrt calibrate {shlex.quote(str(path))} SOURCE{target} -o model.int8.onnx"
        raise DetrtError(f"INT8 needs a calibrated model. Make one, and run that: {command}")
    elif kind == "cpu" and precision == "fp16":
        raise DetrtError("The CPU back end has no FP16. Leave out --precision.")


def _load_engine(path: Path) -> ProfiledBackend:
    """An engine that was built elsewhere gets its check now."""
    from detrt.engines.sidecar import Sidecar
    from detrt.runtime.gpu.engine import open_engine

    sidecar = Sidecar.load(path)
    if sidecar.references:
        from detrt.building.engine_check import examine_engine
        from detrt.evaluation.checks import conclude

        findings = examine_engine(path, sidecar, sidecar.references)
        cure = f"Build it on this GPU, where safer settings can be tried: {sidecar.rebuild_command(path)}"
        checked = conclude(findings.agreements, str(path), cure)
        with suppress(OSError):  # in a read-only folder, each load checks again
            replace(sidecar, checked=checked, references=[]).save(path)
    elif not sidecar.checked:
        log.warning("%s is unchecked. Run a checked one: %s --check IMAGES", path.name, sidecar.rebuild_command(path))
    return open_engine(path, sidecar)


def open_backend(path: Path, kind: str, precision: str | None = None) -> ProfiledBackend:
    """`kind` is "cpu" or "tensorrt". For TensorRT, an ONNX file's engine is built or taken from the cache."""
    require_file(path)
    _require_runs_at(precision, path, kind)
    backend: ProfiledBackend
    if kind == "cpu":
        from detrt.runtime.cpu.backend import CpuBackend  # an engine starts sooner without ONNX and its runtime

        backend = CpuBackend(path)
    else:
        backend = _load_engine(path if is_engine(path) else engine_for(path, precision))
    log.info("Running %s with %s.", path.name, backend.description)
    return backend


class Model:
    """A file or a name, as a back end that looks after the canvas.

    A file has one canvas, and says once if frames fit it badly. So does a name with a `canvas`. Otherwise a name
    has the canvases for frames `like` these, and adds others as frames need them.
    """

    def __init__(
        self,
        model: str | Path,
        backend: str | None = None,
        like: Sequence[Size] = (),
        canvas: Size | None = None,
        precision: str | None = None,
    ) -> None:
        name = require_runnable(model)
        if like and not name:
            raise DetrtError(f"{model} has its canvas already, so it takes no `like`. Pass that to export_onnx.")
        kind = choose_backend(model, backend)
        self.kind = kind
        self._canvases: Canvases | None = None
        self._first: Backend
        if name and not canvas:
            rule, onnx_file = named_model(name)
            self._canvases = Canvases(rule, like, lambda size: open_backend(onnx_file(size), kind, precision))
            self._first = self._canvases.backends[0]
        else:
            self._first = open_backend(file_for(model, None, canvas), kind, precision)
        self.manifest = self._first.manifest
        self.description = self._first.description
        self._last_size: Size | None = None
        self._warned = False

    def submit(self, frames: Sequence[Image], live: bool = False) -> Pending:
        """`live` frames are never kept waiting for a new canvas."""
        if self._canvases:
            (frame,) = frames  # a named model has a batch of one
            return self._canvases.backend_for(size_of(frame), live).submit(frames)
        for frame in frames:
            self._warn_of_poor_fit(size_of(frame))
        return self._first.submit(frames)

    def _warn_of_poor_fit(self, frame: Size) -> None:
        if self._warned or frame == self._last_size:
            return
        self._last_size = frame
        if problem := self.manifest.resize.poor_fit(frame, self.manifest.canvas):
            self._warned = True
            log.warning("%s", problem)

    def close(self) -> None:
        (self._canvases or self._first).close()
