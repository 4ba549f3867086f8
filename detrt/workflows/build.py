"""Builds an engine, and checks it against the FP32 model before it is kept or first used."""

import base64
import logging
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2

from detrt.cuda.machine import open_driver
from detrt.detections import Detections, size_of
from detrt.engines.builder import Job
from detrt.engines.child import build_in_child
from detrt.engines.graph import detection_nodes, load_model
from detrt.engines.library import RTX, load_library, parse_target
from detrt.engines.plugins import PLUGINS
from detrt.engines.sidecar import Sidecar, sidecar_path
from detrt.errors import DetrtError, GpuUnavailableError
from detrt.files import atomic, require_output, sha256
from detrt.manifest import reading
from detrt.matching import ENGINE, compare
from detrt.runtime.backend import Backend, detect_each
from detrt.runtime.cpu import CpuBackend, resize
from detrt.runtime.engine import open_engine
from detrt.runtime.sources import decode_image, read_image
from detrt.workflows.checks import Paths, check_images, conclude

log = logging.getLogger(__name__)

MAX_STORED_REFERENCES = 8


def build_engine(
    model: str | Path,
    path: str | Path,
    *,
    precision: str = "fp16",
    plugins: bool = True,
    target: str | None = None,
    check: Paths | None = None,
) -> Sidecar:
    """Writes a plan to `path` and its sidecar beside it. `target`, such as "sm86", needs no GPU."""
    model, path = Path(model), Path(path)
    if precision not in ENGINE:
        raise DetrtError(f"--precision is {precision}. Choose {' or '.join(ENGINE)}.")
    if path.suffix.lower() != ".engine":
        raise DetrtError(f"The output's name must end in .engine, and {path} does not.")
    for output in (path, sidecar_path(path)):
        require_output(output, [model])
    graph, manifest = load_model(model)
    has_operators = bool(detection_nodes(graph))
    del graph
    if target:
        capability, library = parse_target(target), load_library(RTX)
    else:
        try:
            capability, library = open_driver().device.capability, load_library()
        except GpuUnavailableError as error:
            raise GpuUnavailableError(f"{error} To build for an RTX card with no GPU, add --target sm86.") from error
    references = _references(model, check_images(check))

    def attempt(with_plugins: bool) -> Sidecar:
        how = (" with plugins" if with_plugins else " without plugins") if has_operators else ""
        log.info("Building at %s for sm_%d on %s%s.", precision.upper(), capability, library, how)
        with atomic(path) as draft:
            job = Job(str(model), str(draft), library.name, precision, with_plugins, capability if target else None)
            build_in_child(job)
            sidecar = Sidecar(
                *(manifest, model.name, precision, library.name, library.version, capability, sha256(draft)),
                plugins=PLUGINS if with_plugins else {},
                checked=False,
            )
            if target:
                sidecar = _defer_check(sidecar, references)
            else:
                with closing(open_engine(draft, sidecar)) as backend:
                    sidecar = replace(sidecar, checked=_check(backend, sidecar, references, "The new engine"))
            sidecar.save(path)
        return sidecar

    if plugins and has_operators and library.has_plugins:
        try:
            return attempt(with_plugins=True)
        except DetrtError as error:
            log.warning("The build with plugins failed, so a slower one without them follows. %s", error)
    return attempt(with_plugins=False)


def _references(model: Path, images: Sequence[Path]) -> list[dict[str, Any]]:
    """Each image, as a JPEG no larger than the model sees it, with the FP32 model's detections in that JPEG."""
    references = []
    with closing(CpuBackend(model)) as backend:
        rule, canvas = backend.manifest.resize, backend.manifest.canvas
        for path in images:
            frame = read_image(path)
            frame = resize(frame, min(size_of(frame), rule.fitted(size_of(frame), canvas)), antialias=True)
            jpeg = cv2.imencode(".jpg", frame)[1].tobytes()
            (found,) = detect_each(backend, [decode_image(jpeg, path)])
            references.append({"jpeg": base64.b64encode(jpeg).decode(), "detections": found.to_records()})
    return references


def _defer_check(sidecar: Sidecar, references: list[dict[str, Any]]) -> Sidecar:
    def confident(reference: dict[str, Any]) -> int:
        return sum(d["confidence"] > ENGINE[sidecar.precision].min_score for d in reference["detections"])

    kept = sorted(references, key=confident, reverse=True)[:MAX_STORED_REFERENCES]
    log.info("The engine is unchecked until its first load; its sidecar holds %d image(s) for that.", len(kept))
    if not confident(kept[0]):
        log.warning("The model finds nothing in them, so that check cannot pass. Build with --check IMAGES.")
    return replace(sidecar, references=kept)


def _check(backend: Backend, sidecar: Sidecar, references: list[dict[str, Any]], subject: str) -> bool:
    manifest = sidecar.manifest
    frames = [decode_image(base64.b64decode(entry["jpeg"]), "A reference image") for entry in references]
    expected = [Detections.from_records(entry["detections"], manifest.labels) for entry in references]
    pairs = zip(expected, detect_each(backend, frames), strict=True)
    agreement = compare(pairs, ENGINE[sidecar.precision], manifest.max_detections)
    cure = "Build it with --precision fp32." if sidecar.precision == "fp16" else "Try another TensorRT release."
    return conclude({"against the FP32 model": agreement}, subject, cure)


def load_engine(path: Path) -> Backend:
    """Opens an engine. One that was built elsewhere gets its check now."""
    sidecar = Sidecar.load(path)
    backend = open_engine(path, sidecar)
    if sidecar.references:
        try:
            with reading(sidecar_path(path), "Build the engine again."):
                checked = _check(backend, sidecar, sidecar.references, str(path))
        except BaseException:
            backend.close()
            raise
        with suppress(OSError):  # in a read-only folder, each load checks again
            replace(sidecar, checked=checked, references=[]).save(path)
    elif not sidecar.checked:
        log.warning("%s is unchecked. To check it: %s --check IMAGES", path, sidecar.rebuild_command)
    return backend
