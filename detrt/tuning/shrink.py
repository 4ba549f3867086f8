"""The options of `detrt export` that are fitted to frames, and the gate that their result must pass."""

import logging
from contextlib import closing
from pathlib import Path

import onnx

from detrt.calibration.pipeline import gate_for
from detrt.core.errors import DetrtError
from detrt.core.options import as_list
from detrt.datasets.coco import Dataset
from detrt.datasets.sampling import paths_of, sampled
from detrt.datasets.split import MIN_FRAMES, split
from detrt.evaluation.checks import CheckFailedError
from detrt.graph.model import load_model
from detrt.runtime.cpu.backend import CpuBackend
from detrt.tuning.levers import as_flags
from detrt.tuning.options import ShrinkOptions
from detrt.tuning.shrinker import Shrinker

log = logging.getLogger(__name__)


def shrink(model: Path, options: ShrinkOptions, dataset: Dataset | None) -> onnx.ModelProto:
    if load_model(model)[1].panoptic:
        raise DetrtError(f"{as_flags(options.levers)} is judged by boxes, and could ruin masks. Use detrt calibrate.")
    with sampled(as_list(options.calib or []), options.frames, options.duration, MIN_FRAMES) as samples:
        parts = split(samples)
        with closing(CpuBackend(model)) as original:
            gate = gate_for(original, parts, dataset, options.max_drop)
        log.info("Fitting %s.", flags := as_flags(options.levers))
        fitting = paths_of(parts.ranges + parts.sensitivity)
        graph = Shrinker(lambda _: load_model(model)[0], fitting, options.target).make(options.levers)
        with closing(CpuBackend(onnx.load_model_from_string(graph.SerializeToString()))) as candidate:
            passed, evidence = gate.judge(candidate)
    if not passed:
        raise CheckFailedError(
            f"{flags} loses too much, so nothing was written: {evidence}. Take less away, or let detrt tune "
            "choose. If this loss is acceptable, raise --max-drop."
        )
    log.info("Passed: %s.", evidence)
    return graph
