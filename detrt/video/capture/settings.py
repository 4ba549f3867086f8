"""Applies a source's options to its frames: resolution, rate and flip."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cv2

from detrt.core.canvas import Size
from detrt.core.detections import Image, size_of
from detrt.core.errors import DetrtError
from detrt.core.options import declared
from detrt.core.wording import in_keywords
from detrt.video.options import SourceOptions

_FLIPS: dict[str, Callable[[Image], Image]] = {
    "none": lambda image: image,
    "horizontal": lambda image: cv2.flip(image, 1),
    "vertical": lambda image: cv2.flip(image, 0),
    "90": lambda image: cv2.rotate(image, cv2.ROTATE_90_CLOCKWISE),
    "180": lambda image: cv2.flip(image, -1),
    "270": lambda image: cv2.rotate(image, cv2.ROTATE_90_COUNTERCLOCKWISE),
}


class SourceSettings(SourceOptions):
    """A source's options, and what they do to its frames."""

    def updated(self, /, **options: Any) -> "SourceSettings":
        """With the values of a TOML table."""
        known = list(declared(SourceOptions))
        if unknown := options.keys() - set(known):
            raise DetrtError(f"There is no setting {min(unknown)!r}. A source takes: {', '.join(known)}.")
        try:
            return replace(self, **options)
        except DetrtError as error:
            raise DetrtError(in_keywords(str(error), SourceOptions)) from None

    def thinned_rate(self, rate: float) -> float:
        return min(rate, self.fps) if self.fps else rate

    def adjust(self, image: Image) -> Image:
        """Shrinks `image` to the resolution, and flips it."""
        if self.resolution and (image.shape[1] > self.resolution[0] or image.shape[0] > self.resolution[1]):
            image = fit_within(image, self.resolution)
        return _FLIPS[self.flip](image)


def fit_within(image: Image, size: Size) -> Image:
    """The largest copy that `size` holds, in the same proportions."""
    width, height = size_of(image)
    scale = min(size[0] / width, size[1] / height)
    target = max(round(width * scale), 1), max(round(height * scale), 1)
    return cv2.resize(image, target, interpolation=cv2.INTER_AREA if scale <= 0.5 else cv2.INTER_LINEAR)


class Thinner:
    """Picks frames so that at most `fps` pass in a second."""

    def __init__(self, fps: float | None) -> None:
        self._period = 1 / fps if fps else 0.0
        self._due: float | None = None

    def keeps(self, moment: float) -> bool:
        due = moment if self._due is None else self._due
        if self._period and moment < due - 1e-3:  # containers round their times to milliseconds
            return False
        self._due = max(due + self._period, moment + self._period / 2)  # the half allows for jitter
        return True
