"""Boxes as the tracker holds them: centre x, centre y, width and height, in the frame's pixels."""

import numpy as np
from numpy.typing import NDArray

from detrt.core.matching import pairwise_iou

Floats = NDArray[np.float32]

_TO_XYXY = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]], np.float32)
_FROM_XYXY = np.linalg.inv(_TO_XYXY).astype(np.float32)


def to_xyxy(boxes: Floats) -> Floats:
    return boxes @ _TO_XYXY


def from_xyxy(xyxy: Floats) -> Floats:
    return xyxy @ _FROM_XYXY


def areas(boxes: Floats) -> Floats:
    return boxes[:, 2] * boxes[:, 3]


def overlaps(boxes: Floats) -> Floats:
    """Each pair's intersection over union: [N, N]."""
    xyxy = to_xyxy(boxes)
    return pairwise_iou(xyxy, xyxy)


def containment(boxes: Floats, iou: Floats) -> Floats:
    """The share of the smaller box of each pair that lies in the larger, from their `overlaps`: [N, N]."""
    area = areas(boxes)
    shared = iou / (1 + iou) * (area[:, None] + area)
    return shared / np.minimum(area[:, None], area)


def grid(columns: int, rows: int, width: float, height: float) -> Floats:
    """Evenly spread points [P, 2] around (0, 0), as shares of a box's sides. They span `width` and `height` of it."""
    x, y = np.meshgrid(np.linspace(-width / 2, width / 2, columns), np.linspace(-height / 2, height / 2, rows))
    return np.column_stack([x.ravel(), y.ravel()]).astype(np.float32)


def points_in(boxes: Floats, pattern: Floats) -> Floats:
    """A `grid` laid over each box: [N, P, 2]."""
    return boxes[:, None, :2] + pattern * boxes[:, None, 2:]


def contain(boxes: Floats, points: Floats) -> NDArray[np.bool_]:
    """Whether each of `points` [..., 2] lies in each box: [..., N]."""
    across = np.abs(points[..., 0, None] - boxes[:, 0]) < boxes[:, 2] / 2
    down = np.abs(points[..., 1, None] - boxes[:, 1]) < boxes[:, 3] / 2
    return across & down
