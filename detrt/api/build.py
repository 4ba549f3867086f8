"""Builds an engine, and checks it against the FP32 model before it is kept or first used."""

import logging
from contextlib import ExitStack
from pathlib import Path

from detrt.api.arguments import BuildArguments
from detrt.api.verb import verb
from detrt.building.attempts import MAX_STORED_REFERENCES, Attempts, settings_to_try
from detrt.building.engine_check import make_references
from detrt.building.int8_report import report_int8
from detrt.calibration.options import CalibrationOptions
from detrt.calibration.pipeline import calibrating
from detrt.core.cache import scratch_folder
from detrt.core.errors import DetrtError, GpuUnavailableError
from detrt.core.files import require_output
from detrt.core.manifest import Manifest
from detrt.core.options import as_list, flag
from detrt.cuda.machine import open_driver
from detrt.datasets.sampling import evenly
from detrt.engines.fallbacks import precisions_from
from detrt.engines.library import RTX, load_library, parse_target
from detrt.engines.rebuilding import record_request
from detrt.engines.sidecar import Sidecar, sidecar_path
from detrt.evaluation.checks import check_images
from detrt.graph.model import load_model

log = logging.getLogger(__name__)


@verb(BuildArguments)
def build_engine(arguments: BuildArguments) -> Sidecar:
    """Writes a checked TensorRT plan with its sidecar beside it, and returns the sidecar.

    If the engine fails, safer settings are tried, and safer precisions too unless `precision` was given. With `calib`,
    the model is first calibrated as by `calibrate`.

    Example:
        sidecar = build_engine("model.onnx", "model.engine", precision="fp16", check="photos/")
    """
    model = Path(arguments.model)
    path = arguments.output
    precision = arguments.precision
    target = arguments.target
    calib = as_list(arguments.calib or [])
    check = as_list(arguments.check or [])
    calibration = arguments.given(CalibrationOptions)
    if path.suffix.lower() != ".engine":
        raise DetrtError(f"The output's name must end in .engine, and {path} does not.")
    if calibration and not calib:
        raise DetrtError(f"{flag(min(calibration))} applies only with --calib SOURCE.")
    for output in (path, sidecar_path(path)):
        require_output(output, [model])
    options = {"model": model, "precision": precision, "no_plugins": not arguments.plugins}
    request = record_request(path, options | {"calib": calib, "check": check} | calibration)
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
    ladder = settings_to_try(graph, library, [first] if precision else list(precisions_from(first)), arguments.plugins)
    del graph
    images = check_images(check)

    with ExitStack() as stack:
        if calib:
            calibrated = stack.enter_context(calibrating(model, calib, arguments, "tensorrt"))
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
        if arguments.report and sidecar.precision == "int8" and not target:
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
