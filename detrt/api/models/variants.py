"""Turns models and the precisions wanted of them into files that are ready to run here."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from detrt.api.calibrate import calibrate
from detrt.api.models.backends import choose_backend, file_for, is_engine, open_backend, require_named
from detrt.api.models.prepared import engine_for
from detrt.core.cache import cached
from detrt.core.canvas import Size
from detrt.core.errors import DetrtError, EngineError
from detrt.core.files import sha256
from detrt.core.options import Paths, as_list
from detrt.engines.sidecar import Sidecar
from detrt.evaluation.checks import CheckFailedError
from detrt.evaluation.verdict import UnjudgedError
from detrt.graph.model import load_model
from detrt.runtime.backend import ProfiledBackend

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Variant:
    """One model at one precision."""

    name: str
    precision: str
    kind: str  # of back end
    path: Path
    refused: str | None = None  # why a check would not let it be made

    @property
    def title(self) -> str:
        return f"{self.name} {self.precision}"

    def open(self) -> ProfiledBackend:
        return open_backend(self.path, self.kind)


def variants_of(
    models: Sequence[str | Path],
    precisions: Sequence[str],
    backend: str | None,
    frame: Size,
    canvas: Size | None,
    calib: Paths,
) -> list[Variant]:
    """An engine and a calibrated file have their own precision. The rest are built and calibrated, and cached."""
    require_named(models, canvas)
    variants = []
    for model in dict.fromkeys(models):
        kind = choose_backend(model, backend)
        path = file_for(model, frame, canvas)
        settled = _with_own_precision(str(model), kind, path)
        if settled:
            if precisions and settled.precision not in precisions:
                log.warning("%s is %s already, whatever --precision says.", model, settled.precision.upper())
            variants.append(settled)
        elif precisions:
            available = _available_precisions(str(model), precisions, kind)
            variants += [_make(str(model), precision, kind, path, calib) for precision in available]
        else:
            variants.append(_as_run_would(str(model), kind, path))
    return variants


def _with_own_precision(name: str, kind: str, path: Path) -> Variant | None:
    """The variant that an engine or a calibrated file is. None for any other file."""
    if is_engine(path):
        return Variant(name, Sidecar.load(path).precision, kind, path)
    quantization = load_model(path)[1].quantization
    if quantization is None:
        return None
    if quantization.target != kind:
        log.warning("%s was calibrated for %s, so its time here says nothing of INT8.", name, quantization.target)
    return Variant(name, "int8", kind, path)


def _available_precisions(name: str, wanted: Sequence[str], kind: str) -> list[str]:
    if kind == "cpu" and "fp16" in wanted:
        log.warning("The CPU back end has no FP16, so %s is timed at FP32 in its place.", name)
        wanted = ["fp32" if precision == "fp16" else precision for precision in wanted]
    return list(dict.fromkeys(wanted))


def _as_run_would(name: str, kind: str, path: Path) -> Variant:
    if kind == "cpu":
        return Variant(name, "fp32", kind, path)
    engine = engine_for(path)
    return Variant(name, Sidecar.load(engine).precision, kind, engine)


def _make(name: str, precision: str, kind: str, path: Path, calib: Paths) -> Variant:
    try:
        if precision == "int8":
            path = _calibrated(path, as_list(calib), kind)
        return Variant(name, precision, kind, engine_for(path, precision) if kind == "tensorrt" else path)
    except (CheckFailedError, EngineError, UnjudgedError) as error:
        return Variant(name, precision, kind, path, str(error))


def _calibrated(model: Path, sources: Sequence[str | Path], target: str) -> Path:
    if not sources:
        raise DetrtError(f"INT8 needs frames to calibrate {model.name} on. Add --calib SOURCE.")
    files = []
    for source in map(Path, sources):
        files += sorted(source.iterdir()) if source.is_dir() else [source]
    key = sha256(model), [sha256(file) for file in files if file.is_file()], target

    def make(path: Path) -> None:
        log.info("%s", calibrate(model, sources, path, target=target))

    return cached(f"{model.stem.lstrip('.')}.int8.onnx", key, make)
