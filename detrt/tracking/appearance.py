"""What an object looks like, to tell it from its neighbours and to know it again after it was hidden."""

import cv2
import numpy as np

from detrt.tracking.boxes import Floats, grid, points_in
from detrt.tracking.picture import Picture

_BANDS = 3  # from top to bottom, each with its own histogram
_POINTS = grid(8, 8 * _BANDS, 0.5, 0.85)
_LEVELS = 4  # of each of luma and the two chromas
_BINS = _LEVELS**3
LENGTH = _BANDS * _BINS

_LUMA_EDGES = [45, 90, 160]
_CHROMA_EDGES = [120, 128, 136]
_TO_LEVELS = np.dstack([np.digitize(np.arange(256), edges) for edges in (_LUMA_EDGES, _CHROMA_EDGES, _CHROMA_EDGES)])
_PLACE_VALUES = np.array([_LEVELS**2, _LEVELS, 1])


def appearances(picture: Picture, boxes: Floats) -> Floats:
    """The colour histograms of each box: [N, LENGTH], which sum to 1."""
    if not len(boxes):
        return np.zeros((0, LENGTH), np.float32)
    where = points_in(boxes, _POINTS) * picture.scale
    samples = cv2.remap(picture.colour, where, None, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)
    levels = cv2.LUT(cv2.cvtColor(samples, cv2.COLOR_BGR2YCrCb), _TO_LEVELS.astype(np.uint8))
    bins = (levels @ _PLACE_VALUES).reshape(len(boxes) * _BANDS, -1)
    bins += _BINS * np.arange(len(bins))[:, None]
    counts = np.bincount(bins.ravel(), minlength=len(boxes) * LENGTH)
    return counts.reshape(-1, LENGTH).astype(np.float32) / len(_POINTS)


def likeness(first: Floats, second: Floats) -> Floats:
    """Bhattacharyya's coefficient, from 0 to 1: [N, M]."""
    return np.sqrt(first) @ np.sqrt(second).T
