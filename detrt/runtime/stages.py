"""The stages that every frame goes through. `Detector` lists them, and uses the first three on single frames too."""

import logging

import numpy as np
from numpy.typing import NDArray

from detrt.core.detections import Detections
from detrt.core.manifest import Manifest
from detrt.core.segments import crowding
from detrt.runtime.pipeline import Result, Stage

log = logging.getLogger(__name__)


class ClassFilter(Stage):
    """Drops the candidates of other classes. `wanted` is indexed by class id; None keeps all."""

    def __init__(self, wanted: NDArray[np.bool_] | None) -> None:
        self.wanted = wanted

    def apply(self, found: Detections) -> Detections:
        return found if self.wanted is None else found[self.wanted[found.class_id]]

    def after_detector(self, result: Result) -> None:
        result.candidates = self.apply(result.candidates)


class ConfidenceFilter(Stage):
    """Fills `found` with the candidates of at least `conf`."""

    def __init__(self, conf: float) -> None:
        self.conf = conf

    def apply(self, found: Detections) -> Detections:
        return found[found.confidence >= self.conf]

    def after_detector(self, result: Result) -> None:
        result.found = self.apply(result.candidates)


class LimitWarnings(Stage):
    """Warns once of each of the model's limits that a frame reaches. It needs the detections unfiltered."""

    def __init__(self, manifest: Manifest, confidence: ConfidenceFilter) -> None:
        self._manifest = manifest
        self._confidence = confidence
        self._reported: set[str] = set()

    def check(self, found: Detections) -> None:
        conf = self._confidence.conf
        is_full = len(found) == self._manifest.max_detections and found.confidence[-1] >= conf  # the best come first
        if is_full:
            self._warn_once(
                "detections",
                f"All {len(found)} detections that the model can give are above --conf {conf:g}, "
                "so more objects may exist.",
            )
        if found.segments and found.segments.left_out and self._manifest.panoptic:
            self._warn_once("segments", crowding(self._manifest.panoptic, found.segments.left_out))
        if not found.exact:
            self._warn_once(
                "passes",
                "A frame needed more passes of NMS than a plugin-free engine makes, so its boxes may differ from the "
                "model's. Such frames are marked as not `exact`. An engine with plugins has no such limit.",
            )

    def after_detector(self, result: Result) -> None:
        self.check(result.candidates)

    def _warn_once(self, limit: str, message: str) -> None:
        if limit not in self._reported:
            self._reported.add(limit)
            log.warning("%s", message)


class StatusUpdate(Stage):
    """Counts the frame in its source's status, and notes that moment's FPS and latency for the overlay."""

    def after_detector(self, result: Result) -> None:
        result.status.finish(result.frame)
        result.fps = result.status.fps
        result.latency = result.status.latency
