"""What a model is shown of an example: scaled as its frames will be, and then cropped, mirrored and jittered."""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from detrt.core.canvas import ResizeRule, Size
from detrt.core.detections import Image, rescale, size_of
from detrt.runtime.cpu.backend import resize
from detrt.training.examples import Boxes, Example, mirrored_boxes

MIN_BOX_SIDE = 0.01  # in canvas pixels
MIN_VISIBLE = 0.4  # the share of a box that a crop must hold for it to count as an object
AROUND_OBJECTS = 0.8  # the share of the crops that are placed on an object

# The most by which jitter multiplies or divides each of these.
ZOOM = 1.35
ASPECT = 1.1
BRIGHTNESS = 1.3
CONTRAST = 1.3
SATURATION = 1.4

_GREY = 114
_LUMA = np.array([0.114, 0.587, 0.299])  # of blue, green and red


@dataclass(frozen=True)
class TrainingView:
    """Pixels as they go on the canvas, with boxes in those pixels."""

    image: Image
    xyxy: Boxes
    classes: NDArray[np.int64]
    certainty: NDArray[np.float32]
    unsure: Boxes
    frame: Size  # of the image as it was read


def _areas(xyxy: Boxes) -> NDArray[np.float32]:
    return (xyxy[:, 2:] - xyxy[:, :2]).prod(1)


def _has_area(xyxy: Boxes) -> NDArray[np.bool_]:
    return np.asarray((xyxy[:, 2:] - xyxy[:, :2] > MIN_BOX_SIDE).all(1))


def _factor(most: float, random: np.random.Generator) -> float:
    return float(most ** random.uniform(-1, 1))


def _view(
    example: Example, pixels: Image, xyxy: Boxes, kept: NDArray[np.bool_], unsure: Boxes, frame: Size
) -> TrainingView:
    certainty = np.ones(len(xyxy), np.float32) if example.certainty is None else example.certainty
    return TrainingView(pixels, xyxy[kept], example.classes[kept], certainty[kept], unsure[_has_area(unsure)], frame)


def whole(example: Example, image: Image, rule: ResizeRule) -> TrainingView:
    """The image as an exported model gets it. A box is clipped, and dropped if nothing is left."""
    size = size_of(image)
    scaled = rule.scaled(size)
    xyxy = rescale(example.xyxy, size, scaled)
    unsure = rescale(example.unsure, size, scaled)
    return _view(example, resize(image, scaled, rule.antialias), xyxy, _has_area(xyxy), unsure, size)


def mirrored(view: TrainingView) -> TrainingView:
    width = view.image.shape[1]
    xyxy = mirrored_boxes(view.xyxy, width)
    return replace(view, image=cv2.flip(view.image, 1), xyxy=xyxy, unsure=mirrored_boxes(view.unsure, width))


def without_unsure(view: TrainingView) -> TrainingView:
    """Paints over the unsure boxes, but over no part of an object."""
    if not len(view.unsure):
        return view
    hidden = np.zeros(view.image.shape[:2], bool)
    for boxes, is_hidden in (view.unsure, True), (view.xyxy, False):
        for left, top, right, bottom in boxes.round().astype(int).tolist():
            hidden[top:bottom, left:right] = is_hidden
    return replace(view, image=np.where(hidden[..., None], np.uint8(_GREY), view.image))


def _recoloured(image: Image, random: np.random.Generator) -> Image:
    """Hues stay as they are, since a class may be known by its colour."""
    saturation = _factor(SATURATION, random)
    contrast = _factor(CONTRAST, random)
    brightness = _factor(BRIGHTNESS, random)
    mixing = saturation * np.eye(3) + (1 - saturation) * _LUMA
    offset = np.full((3, 1), (1 - contrast) * _GREY)
    return cv2.transform(image, brightness * np.hstack([contrast * mixing, offset]))


@dataclass(frozen=True)
class Augmentation:
    """A view is the size of the scaled frame, or of the `crop`. So a model that stretches always gets its one size."""

    rule: ResizeRule
    mirror: bool = False
    jitter: bool = False
    crop: int | None = None

    def view(self, example: Example, image: Image, random: np.random.Generator) -> TrainingView:
        is_flipped = self.mirror and random.random() < 0.5
        view = self._window(example, image, random) if self.jitter or self.crop else whole(example, image, self.rule)
        if self.jitter:
            view = replace(view, image=_recoloured(view.image, random))
        return mirrored(view) if is_flipped else view

    def _window(self, example: Example, image: Image, random: np.random.Generator) -> TrainingView:
        """A part of the image, or all of it with grey beside it if it was zoomed out."""
        frame = size_of(image)
        scaled = np.array(self.rule.scaled(frame))
        window = np.minimum(scaled, self.crop) if self.crop else scaled
        gain = scaled / frame
        if self.jitter:
            aspect = math.sqrt(_factor(ASPECT, random))
            gain = gain * _factor(ZOOM, random) * np.array([aspect, 1 / aspect])
        xyxy = rescale(example.xyxy, frame, frame)
        span = np.clip((window / gain).round().astype(int), 1, frame)  # in the image's pixels
        is_in_frame = _has_area(xyxy)
        corner = _place(span, frame, xyxy[is_in_frame], example.classes[is_in_frame], random)
        shown = np.clip((span * gain).round().astype(int), 1, window)  # the same span in the view's pixels

        left, top = corner.tolist()
        part = image[top : top + span[1], left : left + span[0]]
        pixels = np.full((window[1], window[0], 3), _GREY, np.uint8)
        pixels[: shown[1], : shown[0]] = resize(part, tuple(shown.tolist()), self.rule.antialias)

        def moved(boxes: Boxes) -> Boxes:
            shifted = boxes - np.tile(corner, 2).astype(np.float32)
            return rescale(shifted, size_of(part), tuple(shown.tolist()))

        inside = moved(xyxy)
        is_object = _has_area(inside) & (_areas(inside) >= MIN_VISIBLE * _areas(xyxy) * (shown / span).prod())
        unsure = np.vstack([moved(example.unsure), inside[~is_object]])
        return _view(example, pixels, inside, is_object, unsure, frame)


def _place(
    span: NDArray[np.int_], frame: Size, xyxy: Boxes, classes: NDArray[np.int64], random: np.random.Generator
) -> NDArray[np.int_]:
    """The top left corner of a window. Most hold an object, and each of the image's classes is as likely."""
    room = frame - span
    if not len(xyxy) or random.random() >= AROUND_OBJECTS:
        # It is drawn beyond the edges too, or they would hardly be seen.
        corner = random.uniform(-span / 4, room + span / 4)
    else:
        box = random.choice(xyxy[classes == random.choice(np.unique(classes))])
        touches_start = box[:2]
        touches_end = box[2:] - span
        corner = touches_end + random.random(2) * (touches_start - touches_end)
    return np.clip(corner.round().astype(int), 0, room)
