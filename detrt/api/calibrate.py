"""`calibrate`: an INT8 model from sample frames."""

from pathlib import Path

from detrt.api.arguments import CalibrateArguments
from detrt.api.verb import verb
from detrt.calibration.pipeline import Calibrated, calibrating
from detrt.core.files import atomic, require_onnx_output


@verb(CalibrateArguments)
def calibrate(arguments: CalibrateArguments) -> Calibrated:
    """Writes the INT8 form of an exported model. If that loses too much accuracy, nothing is written.

    Example:
        print(calibrate("model.onnx", ["photos/", "yard.mp4"], "model.int8.onnx", target="cpu"))
    """
    model = Path(arguments.model)
    require_onnx_output(arguments.output, [model])
    with (
        calibrating(model, arguments.sources, arguments, arguments.target) as calibrated,
        atomic(arguments.output) as draft,
    ):
        draft.write_bytes(calibrated.model)
    return calibrated
