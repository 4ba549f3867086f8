"""Boxes as the tracker holds them: centre x, centre y, width and height, in the frame's pixels."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_TO_XYXY = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]], np.float32)
_FROM_XYXY = np.linalg.inv(_TO_XYXY).astype(np.float32)


def to_xyxy(boxes: Floats) -> Floats:
    return boxes @ _TO_XYXY


def from_xyxy(xyxy: Floats) -> Floats:
    return xyxy @ _FROM_XYXY


def areas(boxes: Floats) -> Floats:
    return boxes[:, 2] * boxes[:, 3]


def _shared_areas(first: Floats, second: Floats) -> Floats:
    """The area in which each of `first` overlaps each of `second`: [N, M]."""
    a = to_xyxy(first)[:, None]
    b = to_xyxy(second)[None]
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def overlaps(first: Floats, second: Floats) -> Floats:
    """Intersection over union: [N, M]."""
    shared = _shared_areas(first, second)
    return shared / (areas(first)[:, None] + areas(second) - shared)


def containment(first: Floats, second: Floats) -> Floats:
    """The share of the smaller box of each pair that lies in the larger: [N, M]."""
    return _shared_areas(first, second) / np.minimum(areas(first)[:, None], areas(second))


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
