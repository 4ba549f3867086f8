"""A back end with no model, for what happens around the detector."""

import time

import numpy as np

from detrt.core.canvas import ResizeRule
from detrt.core.detections import Detections, size_of
from detrt.core.manifest import Manifest

LABELS = ("person", "bicycle", "car", "motorcycle", "bus", "truck", "traffic light", "dog")


def scattered(size, count, rng):
    """Boxes of a twentieth to a quarter of the frame's sides, with confidences from 0.5 to 1."""
    corner = rng.uniform(0, 0.75, (count, 2)) * size
    sides = rng.uniform(0.05, 0.25, (count, 2)) * size
    confidence = np.sort(rng.uniform(0.5, 1, count))[::-1].astype(np.float32)
    classes = rng.integers(len(LABELS), size=count, dtype=np.int32)
    return Detections(np.hstack([corner, corner + sides]).astype(np.float32), confidence, classes, LABELS)


class TimedBackend:
    """Shows each batch to `watch`, and takes `seconds` over it."""

    description = "no model"

    def __init__(self, seconds=0.0, batch=1, watch=lambda frames: None):
        rule = ResizeRule("detr", stretch=(64, 64))
        self.manifest = Manifest("detr", "none", LABELS, (64, 64), batch, rule, (0,) * 3, (1,) * 3, 100, 0.0)
        self._seconds = seconds
        self._watch = watch
        self._rng = np.random.default_rng(0)

    def submit(self, frames):
        self._watch(frames)
        found = [scattered(size_of(frame), 5, self._rng) for frame in frames]

        def wait():
            time.sleep(self._seconds)
            return found

        return wait

    def close(self):
        pass
