"""Applies the options of `detrt export` that are fitted to frames, and judges the result."""

import logging
from collections.abc import Sequence
from pathlib import Path

import onnx

from detrt.core.cache import cached
from detrt.core.errors import DetrtError
from detrt.core.files import sha256
from detrt.core.options import as_flags, as_list
from detrt.datasets.coco import Dataset
from detrt.datasets.sampling import paths_of, sampled
from detrt.datasets.split import MIN_FRAMES, split
from detrt.evaluation.verdict import Baseline, held_out_frames
from detrt.graph.integrity import sealed
from detrt.graph.model import load_model
from detrt.tuning.options import ShrinkOptions
from detrt.tuning.shrinker import Shrinker

log = logging.getLogger(__name__)


def shrink(model: Path, options: ShrinkOptions, dataset: Dataset | None) -> onnx.ModelProto:
    """`model` with the fitted levers of `options`, unless it loses too much."""
    flags = as_flags(options.levers)
    manifest = load_model(model)[1]
    if manifest.panoptic:
        raise DetrtError(f"{flags} is judged by boxes, and could ruin masks. Use detrt calibrate.")
    with sampled(as_list(options.calib or []), options.frames, options.duration, MIN_FRAMES) as samples:
        parts = split(samples)
        baseline = Baseline.of(model, manifest.labels, held_out_frames(parts, dataset))
        baseline.require_enough(options.max_drop)
        fitted = _fitted(model, options, paths_of(parts.fitting))
        judgement = baseline.judge_model(fitted, options.max_drop)
    judgement.refuse_if_failed(flags, "Take less away, or let detrt tune choose.")
    log.log(logging.INFO if judgement.verdict == "passed" else logging.WARNING, "Accuracy: %s", judgement)
    return load_model(fitted)[0]


def _fitted(model: Path, options: ShrinkOptions, frames: Sequence[Path]) -> Path:
    """The fitted model's file in the cache, where it outlasts a refusal."""

    def fit(file: Path) -> None:
        log.info("Fitting %s.", as_flags(options.levers))
        shrinker = Shrinker(lambda _: load_model(model)[0], frames, options.target)
        file.write_bytes(sealed(shrinker.make(options.levers)))

    key = sha256(model), [sha256(path) for path in frames], as_flags(options.levers), options.target
    return cached("fitted.onnx", key, fit)
