"""Generated video of textured objects on a textured background, with their true boxes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from detrt.core.detections import Detections

LABELS = ("person", "car", "bus")
SIZE = 320, 240
RATE = 30


@cache
def texture(seed, size, colour=(128, 128, 128), grain=5):
    """Blotches of about `grain` pixels around `colour`."""
    coarse = np.random.default_rng(seed).uniform(-50, 50, (size[1] // grain + 2, size[0] // grain + 2))
    shades = cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC)
    return (shades[..., None] + colour).clip(0, 255).astype(np.uint8)


@dataclass(frozen=True)
class Thing:
    path: Callable  # from a frame's index to left, top, width and height, or None while it is away
    colour: tuple = (60, 60, 200)
    class_id: int = 0


def walking(x, y, dx=0.0, dy=0.0, sides=(30, 60), growth=1.0, start=0, **looks):
    """From (x, y) at frame `start`, by so many pixels and such a factor of its size in each frame."""

    def path(index):
        step = index - start
        return None if step < 0 else (x + dx * step, y + dy * step, *np.multiply(sides, growth**step))

    return Thing(path, **looks)


@dataclass(frozen=True)
class Street:
    things: list  # the nearest last
    pan: Callable = lambda index: 0  # how many pixels the camera has turned to the right
    seed: int = 0
    size: tuple = SIZE

    def boxes(self, index):
        """The xyxy of each thing that is there, by its place in `things`."""
        found = {}
        for number, thing in enumerate(self.things):
            if place := thing.path(index):
                left, top, width, height = place
                left -= self.pan(index)
                found[number] = np.float32([left, top, left + width, top + height])
        return found

    def image(self, index):
        width, _ = self.size
        left = width + round(self.pan(index))
        grain = texture(self.seed, (3 * width, self.size[1]), (0, 0, 0))
        image = cv2.add(grain[:, left : left + width], self._walls()[:, left : left + width])
        for number, (x1, y1, x2, y2) in self.boxes(index).items():
            sprite = texture(100 + number, (30, 60), self.things[number].colour)
            placing = np.float32([[(x2 - x1) / 30, 0, x1], [0, (y2 - y1) / 60, y1]])
            cv2.warpAffine(sprite, placing, self.size, image, borderMode=cv2.BORDER_TRANSPARENT)
        image[0, 0] = index % 256, index // 256, self.seed  # no two frames are alike
        return image

    def detections(self, index, missed=(), confidence=0.98):
        boxes = {number: box for number, box in self.boxes(index).items() if number not in missed}
        return detections([(*box, confidence, self.things[number].class_id) for number, box in boxes.items()])

    def _walls(self):
        return texture(self.seed + 50, (3 * self.size[0], self.size[1]), (110, 110, 110), grain=60)


def detections(rows):
    """From rows of x1, y1, x2, y2, confidence and class id."""
    rows = np.array(rows, np.float32).reshape(-1, 6)
    return Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int32), LABELS)
