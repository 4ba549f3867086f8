"""A student's INT8 form, if that pays. Depthwise layers are often no faster in INT8, so it is timed first."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from detrt.calibration.options import DEFAULT_METHOD, CalibrationOptions
from detrt.calibration.pipeline import float_network
from detrt.calibration.quantiser import Quantiser
from detrt.calibration.sensitivity import DamageProbe
from detrt.core.errors import EngineError
from detrt.datasets.sampling import evenly
from detrt.evaluation.latency import Stopwatch
from detrt.graph.integrity import sealed

log = logging.getLogger(__name__)

LEAST_GAIN = 1.15
FRAMES = 32


def int8_form(
    model: Path, frames: Sequence[Path], target: str, stopwatch: Stopwatch, is_accurate: Callable[[Path], bool]
) -> tuple[Path | None, str]:
    """The file, beside `model`, or None; and a sentence that says why."""
    network, manifest = float_network(model)
    probe = DamageProbe(frames, candidates=8, used=4)
    quantiser = Quantiser(network, manifest, evenly(frames, FRAMES), probe, DEFAULT_METHOD)
    path = model.with_suffix(".int8.onnx")
    for share in 1.0, CalibrationOptions.int8_share:
        path.write_bytes(sealed(quantiser.quantise(share, target).model))
        try:
            timing = stopwatch.time(path)
        except EngineError as error:
            log.debug("%s", error)
            return None, "It stays in float, since no INT8 engine passed its check."
        gain = timing.original_ms / timing.variant_ms
        if gain < LEAST_GAIN:
            return None, f"It stays in float, since INT8 ran at {gain:.2f} times its speed."
        if is_accurate(path):
            return path, f"It is in INT8, which runs {gain:.1f} times as fast as float."
    return None, "It stays in float, since INT8 lost too much."
