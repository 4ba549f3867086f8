"""Checks that a COCO file's boxes are what COCO says they are: left, top, width and height, in pixels."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detrt.core.canvas import Size
from detrt.core.errors import DetrtError

log = logging.getLogger(__name__)

Floats = NDArray[np.float64]

_FORMAT = "COCO's bbox is left, top, width and height, in pixels."
_SLACK = 0.02  # the share of an image's side by which a box may pass its edge
_MANY = 0.1  # the share of boxes that is too large for a slip of the hand
_NEARLY_ALL = 0.98
_ENOUGH_FOR_A_PATTERN = 20


def mend_boxes(boxes: Sequence[dict[str, Any]], sizes: Mapping[str, Size], path: Path) -> None:
    """Turns round the boxes that were dragged backwards, and refuses those that cannot be. `sizes` is by image id."""
    xywh = np.array([box["bbox"] for box in boxes])
    frames = np.array([sizes[box["image_id"]] for box in boxes], float)

    def refuse(wrong: NDArray[np.bool_], cause: str, cure: str = "Convert them.") -> None:
        if wrong.any():
            first = boxes[int(wrong.argmax())]
            raise DetrtError(
                f"In {path}, {wrong.sum()} of the {len(boxes)} boxes {cause}. The first is annotation number "
                f"{first['id']}, in image {first['image_id']}: {first['bbox']}. {_FORMAT} {cure}"
            )

    refuse(~np.isfinite(xywh).all(1), "hold NaN or infinity", "Mend or remove them.")
    refuse(_normalised(xywh), "are normalised to 0-1", "Multiply them by their image's width and height.")

    start = xywh[:, :2]
    sides = xywh[:, 2:]
    low = np.minimum(start, start + sides)
    high = np.maximum(start, start + sides)
    inside = _inside(low, high, frames)
    backwards = (sides < 0).any(1)
    placeholders = (xywh < 0).all(1)
    refuse(placeholders | (backwards & ~inside), "have a negative width or height", "Mend or remove them.")

    if _in_percent(high, frames):
        refuse(inside, "end within 100 of the top left corner, so they seem to be in percent")
    astray = ~inside
    if astray.sum() > max(_MANY * len(boxes), 1):
        fit_as_corners = _inside(start, sides, frames).mean() >= _NEARLY_ALL
        fit_as_centres = _inside(start - sides / 2, start + sides / 2, frames).mean() >= _NEARLY_ALL
        if fit_as_corners:
            refuse(astray, "leave their images, but fit if they are corners (x1, y1, x2, y2)")
        if fit_as_centres and len(boxes) >= _ENOUGH_FOR_A_PATTERN:
            refuse(astray, "leave their images, but fit if their first two numbers are the centre")
        log.warning("%d boxes in %s leave their images, which no detection does.", astray.sum(), path)

    unseen = ((low >= frames) | (high <= 0) | (sides == 0)).any(1)
    if unseen.sum() > max(_MANY * len(boxes), _ENOUGH_FOR_A_PATTERN / 4):
        refuse(unseen, "are empty or lie outside their images", "Give the images at the size that was labelled.")
    if unseen.any():
        log.warning("%d boxes in %s are empty or outside their images, so no model finds them.", unseen.sum(), path)

    for index in np.flatnonzero(backwards).tolist():
        boxes[index]["bbox"] = [*low[index].tolist(), *abs(sides[index]).tolist()]
    if backwards.any():
        log.warning("%d boxes in %s have a negative width or height, and are turned round.", backwards.sum(), path)


def without_duplicates(boxes: Sequence[dict[str, Any]], path: Path) -> list[dict[str, Any]]:
    """Keeps the first of the boxes that are exactly alike. A second one would count as an object that was missed."""
    distinct: dict[object, dict[str, Any]] = {}
    for box in boxes:
        identity = box["image_id"], box["category_id"], tuple(box["bbox"]), box["iscrowd"], box["segment"]
        distinct.setdefault(identity, box)
    if repeats := len(boxes) - len(distinct):
        log.warning("%d of the %d boxes in %s repeat another exactly, and are left out.", repeats, len(boxes), path)
    return list(distinct.values())


def _inside(low: Floats, high: Floats, frames: Floats) -> NDArray[np.bool_]:
    """Whether each pair of corners is in order, and in its image."""
    slack = _SLACK * frames + 1
    return np.all((-slack <= low) & (low <= high) & (high <= frames + slack), axis=1)


def _normalised(xywh: Floats) -> NDArray[np.bool_]:
    """Whether each box seems to be in shares of its image. As pixels, it would be a speck in the top left corner."""
    sides = xywh[:, 2:]
    return np.all(abs(xywh) <= 1 + _SLACK, axis=1) & np.all(sides > 0, axis=1) & np.any(sides < 1, axis=1)


def _in_percent(high: Floats, frames: Floats) -> bool:
    """Whether many boxes fill the range to 100 both ways, in images that are much larger."""
    reach = high.max(0)
    fill_the_range = ((reach > 80) & (reach < 101)).all()
    return bool(len(high) >= _ENOUGH_FOR_A_PATTERN and fill_the_range and np.median(frames.max(1)) > 150)
