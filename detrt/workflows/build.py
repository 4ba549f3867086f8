"""Builds an engine, and checks it against the FP32 model before it is kept or first used."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from detrt.cache import scratch_folder
from detrt.cuda.machine import open_driver
from detrt.engines.fallbacks import precisions_from, require_precision
from detrt.engines.graph import load_model
from detrt.engines.library import RTX, load_library, parse_target
from detrt.engines.rebuilding import record_request
from detrt.engines.sidecar import Sidecar, sidecar_path
from detrt.errors import DetrtError, GpuUnavailableError
from detrt.evaluation.sampling import evenly
from detrt.files import require_output
from detrt.manifest import Manifest
from detrt.workflows.attempts import MAX_STORED_REFERENCES, Attempts, settings_to_try
from detrt.workflows.calibrate import Options, calibrating
from detrt.workflows.checks import Paths, as_list, check_images
from detrt.workflows.engine_check import make_references
from detrt.workflows.int8_report import report_int8

log = logging.getLogger(__name__)


def build_engine(
    model: str | Path,
    path: str | Path,
    *,
    precision: str | None = None,
    plugins: bool = True,
    target: str | None = None,
    check: Paths | None = None,
    calib: Paths | None = None,
    report: bool = True,
    **calibration: Any,
) -> Sidecar:
    """Writes a plan to `path` and its sidecar beside it. `target`, such as "sm86", needs no GPU.

    `precision` is by default "int8" for a calibrated model or with `calib`, else "fp16". If the engine fails, safer
    settings are tried, and safer precisions too unless `precision` was given. `calib` names frames to calibrate on
    first, with `calibration` as the options of `calibrate`. With `report`, an INT8 engine is timed against an FP16 one.
    """
    model, path = Path(model), Path(path)
    require_precision(precision)
    if path.suffix.lower() != ".engine":
        raise DetrtError(f"The output's name must end in .engine, and {path} does not.")
    if calibration and not calib:
        raise DetrtError(f"--{next(iter(calibration)).replace('_', '-')} applies only with --calib SOURCE.")
    for output in (path, sidecar_path(path)):
        require_output(output, [model])
    calib = as_list(calib) if calib else []
    check = as_list(check) if check else []
    options = {"model": model, "precision": precision, "no_plugins": not plugins, "calib": calib, "check": check}
    request = record_request(path, options | calibration)
    graph, manifest = load_model(model)
    first = _precision_for(model, manifest, precision, bool(calib))
    if target:
        capability, library = parse_target(target), load_library(RTX)
    else:
        try:
            capability, library = open_driver().device.capability, load_library()
        except GpuUnavailableError as error:
            raise GpuUnavailableError(f"{error} To build for an RTX card with no GPU, add --target sm86.") from error
    if first == "int8" and library.name == RTX:
        log.warning("INT8 is unlikely to be faster than FP16 on TensorRT-RTX, whose INT8 layers write FP32.")
    ladder = settings_to_try(graph, library, [first] if precision else list(precisions_from(first)), plugins)
    del graph
    images = check_images(check)

    with ExitStack() as stack:
        if calib:
            calibrated = stack.enter_context(calibrating(model, calib, Options(**calibration)))
            log.info("%s", calibrated)
            manifest = calibrated.manifest
            model = stack.enter_context(scratch_folder()) / model.name
            model.write_bytes(calibrated.model)
            if not (check or target):  # with a target they would be stored in the sidecar
                images = evenly(calibrated.held_out, MAX_STORED_REFERENCES)
        blank = Sidecar(
            manifest=manifest,
            model=model.name,
            precision=first,
            library=library.name,
            version=library.version,
            capability=capability,
            sha256="",
            plugins={},
            checked=False,
            request=request,
        )
        attempts = Attempts(model, path, blank, make_references(model, images), on_this_gpu=not target)
        job, sidecar = attempts.first_to_pass(ladder)
        if report and sidecar.precision == "int8" and not target:
            report_int8(path, sidecar, job, images[0])
    return sidecar


def _precision_for(model: Path, manifest: Manifest, wanted: str | None, calibrating: bool) -> str:
    placed = manifest.quantization
    if placed and placed.target != "tensorrt":
        raise DetrtError(f"{model} was calibrated for the CPU. Calibrate the original model with --for tensorrt.")
    if not (placed or calibrating):
        if wanted == "int8":
            raise DetrtError(f"{model} is not calibrated. Add --calib SOURCE, with frames like those that it will see.")
        return wanted or "fp16"
    if wanted not in (None, "int8"):
        cause = f"{model} is calibrated for INT8" if placed else "--calib is for INT8"
        raise DetrtError(f"{cause}. For --precision {wanted}, build the original model without --calib.")
    return "int8"
