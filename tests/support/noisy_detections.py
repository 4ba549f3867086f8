"""Detections of a known quality in the scenes of the `labelled` fixture."""

import numpy as np

from detrt.core.detections import Detections
from tests.support import shapes


def noisy_detections(seed, jitter=0.02, missing=0.0, count=80):
    """The scenes' own boxes, as a detector with noise of its own would give them."""
    random = np.random.default_rng(seed)
    found = []
    for number in range(count):
        _, boxes, classes = shapes.scene(3000 + number, (192, 128), count=4)
        boxes = boxes + jitter * random.normal(size=boxes.shape) * (boxes[:, 2:3] - boxes[:, :1])
        found.append(Detections(boxes, random.uniform(0.6, 1, 4), classes)[random.random(4) >= missing])
    return found
