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
from detrt.evaluation.gate import UnjudgedError
from detrt.graph.model import load_model
from detrt.runtime.backend import ProfiledBackend

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Variant:
    name: str
    precision: str
    kind: str  # of back end
    path: Path
    refused: str | None = None  # why a check would not let it be made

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
        if is_engine(path):
            variants.append(Variant(str(model), Sidecar.load(path).precision, kind, path))
        elif placed := load_model(path)[1].quantization:
            if placed.target != kind:
                log.warning("%s was calibrated for %s, so its time here says nothing of INT8.", model, placed.target)
            variants.append(Variant(str(model), "int8", kind, path))
        else:
            if kind == "cpu" and "fp16" in precisions:
                log.warning("The CPU back end has no FP16, so %s is timed at FP32 in its place.", model)
            wanted = ("fp32" if (kind, each) == ("cpu", "fp16") else each for each in precisions)
            variants += [_make(str(model), each, kind, path, calib) for each in dict.fromkeys(wanted)]
            if not precisions:
                variants.append(_as_run_would(str(model), kind, path))
        if precisions and variants[-1].precision not in (*precisions, "fp32" if kind == "cpu" else None):
            log.warning("%s is %s already, whatever --precision says.", model, variants[-1].precision.upper())
    return variants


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
    files = [
        file for source in map(Path, sources) for file in (sorted(source.iterdir()) if source.is_dir() else [source])
    ]
    content = [sha256(file) for file in files if file.is_file()]
    key = sha256(model), content, target
    return cached(
        f"{model.stem.lstrip('.')}.int8.onnx",
        key,
        lambda path: log.info("%s", calibrate(model, sources, path, target=target)),
    )
