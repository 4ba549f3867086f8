"""Builds an engine, and checks it against the FP32 model before it is kept or first used."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from detrt.cuda.driver import CudaError
from detrt.cuda.machine import open_driver
from detrt.engines.builder import Job, build_plan
from detrt.engines.child import in_child
from detrt.engines.graph import detection_nodes, load_model
from detrt.engines.library import RTX, load_library, parse_target
from detrt.engines.plugins import PLUGINS
from detrt.engines.sidecar import Sidecar, sidecar_path
from detrt.errors import DetrtError, EngineError, GpuUnavailableError
from detrt.files import atomic, require_output, sha256
from detrt.matching import ENGINE
from detrt.runtime.backend import Backend
from detrt.runtime.engine import open_engine
from detrt.workflows.checks import CheckFailedError, Paths, check_images
from detrt.workflows.engine_check import Reference, check_engine, confident, make_references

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
    references = make_references(model, check_images(check))

    def attempt(with_plugins: bool) -> Sidecar:
        how = (" with plugins" if with_plugins else " without plugins") if has_operators else ""
        log.info("Building at %s for sm_%d on %s%s.", precision.upper(), capability, library, how)
        with atomic(path) as draft:
            job = Job(str(model), str(draft), library.name, precision, with_plugins, capability if target else None)
            in_child("The build", build_plan, job)
            sidecar = Sidecar(
                *(manifest, model.name, precision, library.name, library.version, capability, sha256(draft)),
                plugins=PLUGINS if with_plugins else {},
                checked=False,
            )
            if target:
                sidecar = _defer_check(sidecar, references)
            else:
                sidecar = replace(sidecar, checked=check_engine(draft, sidecar, references, "The new engine"))
            sidecar.save(path)
        return sidecar

    if plugins and has_operators and library.has_plugins:
        try:
            return attempt(with_plugins=True)
        except (EngineError, CudaError, CheckFailedError) as error:
            log.warning("The build with plugins failed, so a slower one without them follows. %s", error)
    return attempt(with_plugins=False)


def _defer_check(sidecar: Sidecar, references: list[Reference]) -> Sidecar:
    kept = references[:MAX_STORED_REFERENCES]
    log.info("The engine is unchecked until its first load; its sidecar holds %d image(s) for that.", len(kept))
    if not confident(kept[0]):
        log.warning("The model finds nothing in them, so that check cannot pass. Build with --check IMAGES.")
    return replace(sidecar, references=kept)


def load_engine(path: Path) -> Backend:
    """Opens an engine. One that was built elsewhere gets its check now."""
    sidecar = Sidecar.load(path)
    if sidecar.references:
        checked = check_engine(path, sidecar, sidecar.references, str(path))
        with suppress(OSError):  # in a read-only folder, each load checks again
            replace(sidecar, checked=checked, references=[]).save(path)
    elif not sidecar.checked:
        log.warning("%s is unchecked. Run a checked one: %s --check IMAGES", path.name, sidecar.rebuild_command)
    return open_engine(path, sidecar)
