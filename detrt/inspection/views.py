"""What the pictures are made of: one frame at a size that suits a screen, heat maps and boxes on it, and sheets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from detrt.core.canvas import Size
from detrt.core.detections import Detections, Image, size_of
from detrt.core.errors import DetrtError
from detrt.core.matching import pairwise_iou
from detrt.outputs import overlay

WHOLE = 1024  # the long side of a picture
PANEL = 512  # the long side of one among several
COVERING_IOU = 0.5  # from which a box counts as the user's


@dataclass(frozen=True)
class Question:
    """What the user asks of a frame. Places are in its pixels."""

    frame: Image
    conf: float
    point: tuple[float, ...] | None
    box: tuple[float, ...] | None

    def __post_init__(self) -> None:
        self._require_inside("--point", self.point, "X,Y")
        self._require_inside("--box", self.box, "X1,Y1,X2,Y2")

    def _require_inside(self, flag: str, place: tuple[float, ...] | None, form: str) -> None:
        if place is None:
            return
        width, height = size_of(self.frame)
        is_complete = len(place) == len(form.split(","))
        is_inside = all(0 <= x <= width for x in place[::2]) and all(0 <= y <= height for y in place[1::2])
        is_in_order = all(low < high for low, high in zip(place, place[2:], strict=False))
        if not (is_complete and is_inside and is_in_order):
            given = ",".join(f"{value:g}" for value in place)
            raise DetrtError(f"{flag} is {given}. Give {form} in pixels from the top left, within {width}x{height}.")

    def best_match(self, found: Detections) -> tuple[int, float]:
        """The row that overlaps the box most, and its IoU. Among rows that cover it, the most confident."""
        overlaps = pairwise_iou(np.array([self.box], np.float32), found.xyxy)[0]
        covering = overlaps >= COVERING_IOU
        merits = np.where(covering, found.confidence, -1) if covering.any() else overlaps
        row = int(merits.argmax())
        return row, float(overlaps[row])

    def outcome(self, found: Detections) -> str:
        """What the model finally makes of the box."""
        row, iou = self.best_match(found) if len(found) else (0, 0.0)
        if iou < COVERING_IOU:
            return f"none covers it; the best IoU is {iou:.2f}"
        low = f", which is under --conf {self.conf:g}" if found.confidence[row] < self.conf else ""
        return f"{found.labels[row]} at IoU {iou:.2f} scores {found.confidence[row]:.2f}{low}"


@dataclass(frozen=True)
class Findings:
    """The answer to a `Question`."""

    pictures: dict[str, Image]  # by name
    trail: dict[str, str]  # what each step made of the user's box


class View:
    """The question's frame at a size that suits a screen, with ways to draw on it."""

    def __init__(self, question: Question, scaled: Size, long_side: int) -> None:
        """`scaled` is the frame's size on the canvas."""
        self._question = question
        self._frame = size_of(question.frame)
        width, height = (max(round(side * long_side / max(self._frame)), 1) for side in self._frame)
        self._image = cv2.resize(question.frame, (width, height), interpolation=cv2.INTER_AREA)
        self.gain = np.divide((width, height), scaled)  # from canvas pixels

    def dimmed(self) -> Image:
        return self._image // 2

    def _cells_along(self, axis: int, stride: int, count: int) -> NDArray[Any]:
        """The cell in which each column (axis 0) or row (axis 1) of the picture lies."""
        centres = np.arange(size_of(self._image)[axis]) + 0.5
        return (centres / self.gain[axis] / stride).astype(int).clip(0, count - 1)

    def heat(self, cells: NDArray[Any], stride: int) -> Image:
        """`cells`, from 0 to 1, tile the canvas. Each is drawn as the square that it is."""
        columns = self._cells_along(0, stride, cells.shape[1])
        rows = self._cells_along(1, stride, cells.shape[0])
        colours = cv2.applyColorMap((255 * cells[rows][:, columns]).astype(np.uint8), cv2.COLORMAP_INFERNO)
        grey = cv2.cvtColor(cv2.cvtColor(self._image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
        return cv2.addWeighted(colours, 0.7, grey, 0.4, 0)

    def outline(self, image: Image, xyxy: NDArray[Any], strengths: NDArray[Any]) -> Image:
        """Boxes in canvas pixels, the strongest on top: from blue at 0 to red at 1."""
        scale = cv2.applyColorMap(np.arange(32, 240, dtype=np.uint8)[:, None], cv2.COLORMAP_TURBO)[:, 0].tolist()
        for row in np.argsort(strengths, kind="stable"):
            x1, y1, x2, y2 = (xyxy[row] * np.tile(self.gain, 2)).round().astype(int).tolist()
            cv2.rectangle(image, (x1, y1), (x2, y2), scale[round(float(strengths[row]) * (len(scale) - 1))])
        return image

    def detections(self, found: Detections, image: Image | None = None) -> Image:
        image = self._image.copy() if image is None else image
        return overlay.draw(image, found.rescaled(self._frame, size_of(image)))

    def confident(self, found: Detections) -> Image:
        """The picture of the detections that reach the question's confidence."""
        conf = self._question.conf
        kept = found[found.confidence >= conf]
        return self.titled(self.detections(kept), f"{len(kept)} detections of {conf:g} or more")

    def cross(self, image: Image, point: Sequence[float]) -> Image:
        place = np.multiply(point, size_of(image)) / self._frame
        return cv2.drawMarker(image, place.astype(int).tolist(), (0, 255, 0), cv2.MARKER_CROSS, 16, 2)

    def titled(self, image: Image, title: str) -> Image:
        """With the user's box in white, and a caption under it."""
        if box := self._question.box:
            corners = (np.reshape(box, (2, 2)) * size_of(image) / self._frame).round().astype(int).tolist()
            cv2.rectangle(image, *corners, (0, 0, 0), 2)
            cv2.rectangle(image, *corners, (255, 255, 255))
        right = max(max(size_of(image)) - image.shape[1], 0) // 2  # an upright frame is too narrow for the words
        return overlay.caption(cv2.copyMakeBorder(image, 0, 24, 0, right, cv2.BORDER_CONSTANT), title)


def sheet(panels: Sequence[Image]) -> Image:
    """The panels in a grid that is about square."""
    columns = math.ceil(math.sqrt(len(panels)))
    panels = [cv2.copyMakeBorder(panel, 2, 2, 2, 2, cv2.BORDER_CONSTANT) for panel in panels]
    blanks = -len(panels) % columns
    panels += [np.zeros_like(panels[0])] * blanks
    return np.vstack([np.hstack(panels[first : first + columns]) for first in range(0, len(panels), columns)])
