"""The small copy of a frame on which all tracking works."""

import math
from functools import cached_property

import cv2
import numpy as np

from detrt.core.detections import Image, size_of
from detrt.tracking.boxes import Floats
from detrt.video.frame import Frame

PIXELS = 480 * 270
_OUTLINE_SIZE = 30, 15


class Picture:
    """A frame in at most PIXELS pixels."""

    def __init__(self, frame: Frame) -> None:
        self.time = frame.time
        self.frame_size = size_of(frame.image)
        width, height = self.frame_size
        shrink = max(math.sqrt(width * height / PIXELS), 1)
        size = max(round(width / shrink), 1), max(round(height / shrink), 1)
        self.colour: Image = cv2.resize(frame.image, size, interpolation=cv2.INTER_LINEAR)
        self.grey: Image = cv2.cvtColor(self.colour, cv2.COLOR_BGR2GRAY)
        self.scale: Floats = np.divide(size, self.frame_size, dtype=np.float32)  # from the frame's pixels to these

    @cached_property
    def thumbnail(self) -> Image:
        """Smaller still and blurred, which averages sensor noise and compression away."""
        return cv2.pyrDown(self.grey)

    @cached_property
    def outline(self) -> Floats:
        """So few pixels that motion hardly changes them."""
        return cv2.resize(self.thumbnail, _OUTLINE_SIZE, interpolation=cv2.INTER_AREA).astype(np.float32)
