"""`build_engine`: a TensorRT engine that is checked against the FP32 model before it is kept or first used."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from detrt.api.arguments import BuildArguments
from detrt.api.verb import verb
from detrt.building.attempts import MAX_STORED_REFERENCES, Attempts, Destination, ModelToBuild, settings_to_try
from detrt.building.int8_report import report_int8
from detrt.calibration.options import CalibrationOptions
from detrt.calibration.pipeline import calibrating
from detrt.core.cache import scratch_folder
from detrt.core.errors import DetrtError, GpuUnavailableError
from detrt.core.files import require_output
from detrt.core.manifest import Manifest
from detrt.core.options import as_list, flag
from detrt.core.precisions import precisions_from
from detrt.cuda.machine import open_driver
from detrt.datasets.sampling import evenly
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
    _require_sound(arguments)
    graph, manifest = load_model(model)
    precisions = _precisions_to_try(arguments, manifest)
    destination = _destination(arguments)
    if precisions[0] == "int8" and destination.library.name == RTX:
        log.warning("INT8 is unlikely to be faster than FP16 on TensorRT-RTX, whose INT8 layers write FP32.")
    settings = settings_to_try(graph, destination.library, precisions, arguments.plugins)
    del graph

    original = ModelToBuild(model, manifest, check_images(arguments.check))
    with _calibrated(original, arguments) if arguments.calib else nullcontext() as calibrated:
        built = Attempts(destination, original, calibrated).first_to_pass(settings)
        if arguments.report and built.sidecar.precision == "int8" and destination.is_this_gpu:
            report_int8(destination.path, built.sidecar, built.job, (calibrated or original).images[0])
    return built.sidecar


def _require_sound(arguments: BuildArguments) -> None:
    path = arguments.output
    if path.suffix.lower() != ".engine":
        raise DetrtError(f"The output's name must end in .engine, and {path} does not.")
    if (calibration := arguments.given(CalibrationOptions)) and not arguments.calib:
        raise DetrtError(f"{flag(min(calibration))} applies only with --calib SOURCE.")
    for output in path, sidecar_path(path):
        require_output(output, [Path(arguments.model)])


def _precisions_to_try(arguments: BuildArguments, manifest: Manifest) -> list[str]:
    """The one that was named, or else the fastest that the model is prepared for and each safer one."""
    model = arguments.model
    named = arguments.precision
    if manifest.quantization and manifest.quantization.target != "tensorrt":
        raise DetrtError(f"{model} was calibrated for the CPU. Calibrate the original model with --for tensorrt.")
    is_for_int8 = bool(manifest.quantization or arguments.calib)
    if named is None:
        return list(precisions_from("int8" if is_for_int8 else "fp16"))
    if named == "int8" and not is_for_int8:
        raise DetrtError(f"{model} is not calibrated. Add --calib SOURCE, with frames like those that it will see.")
    if named != "int8" and is_for_int8:
        cause = f"{model} is calibrated for INT8" if manifest.quantization else "--calib is for INT8"
        raise DetrtError(f"{cause}. For --precision {named}, build the original model without --calib.")
    return [named]


def _destination(arguments: BuildArguments) -> Destination:
    if arguments.target:
        capability = parse_target(arguments.target)
        library = load_library(RTX)
    else:
        try:
            capability = open_driver().device.capability
            library = load_library()
        except GpuUnavailableError as error:
            raise GpuUnavailableError(f"{error} To build for an RTX card with no GPU, add --target sm86.") from error
    options = arguments.given(CalibrationOptions) | {
        "model": arguments.model,
        "precision": arguments.precision,
        "no_plugins": not arguments.plugins,
        "calib": as_list(arguments.calib or []),
        "check": as_list(arguments.check or []),
    }
    request = record_request(arguments.output, options)
    return Destination(arguments.output, library, capability, not arguments.target, request)


@contextmanager
def _calibrated(original: ModelToBuild, arguments: BuildArguments) -> Iterator[ModelToBuild]:
    """The INT8 model, which exists until the block ends."""
    with calibrating(original.path, arguments.calib or [], arguments, "tensorrt") as result, scratch_folder() as folder:
        log.info("%s", result)
        path = folder / original.path.name
        path.write_bytes(result.model)
        if arguments.check or arguments.target:  # with a target, a camera's frames would be stored in the sidecar
            images = original.images
        else:
            images = evenly(result.held_out, MAX_STORED_REFERENCES)
        yield ModelToBuild(path, result.manifest, images)
