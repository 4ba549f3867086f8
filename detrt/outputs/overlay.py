"""Draws detections. Each piece of text is rendered once and then only copied."""

import colorsys
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

import cv2
import numpy as np

from detrt.core.detections import Detections, Image, size_of
from detrt.outputs.lettering import drawable, ink
from detrt.runtime.pipeline import Result

Colour = tuple[int, int, int]
Rectangle = tuple[int, int, int, int]

_LONGEST_LABEL = 48


@lru_cache(maxsize=1024)
def class_colour(class_id: int) -> Colour:
    """BGR, light enough for dark text. Irrational steps in hue and saturation keep the ids apart."""
    hue, saturation = (0.8 + class_id * 0.618034) % 1, 0.3 + 0.45 * ((0.45 + class_id * 0.414214) % 1)
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, 1.0)
    return round(255 * blue), round(255 * green), round(255 * red)


@lru_cache(maxsize=1024)
def _shades(colour: Colour) -> Image:
    """From the colour to the letters' near-black: [256, 1, 3]."""
    return np.linspace(colour, (16, 16, 16), 256).round().astype(np.uint8)[:, None]


@lru_cache(maxsize=512)
def _plate(text: str, colour: Colour, height: int) -> Image:
    """Words side by side share their margins, which then make a space."""
    margin = height // 6
    mask = cv2.copyMakeBorder(ink(text, height), 0, 0, margin, margin, cv2.BORDER_CONSTANT)
    return cv2.applyColorMap(mask, _shades(colour))


@lru_cache(maxsize=4096)
def _wording(label: str, class_id: int) -> str:
    text = " ".join(label.split())
    text = text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 3]}..."
    return text if drawable(text) else f"class {class_id}"


def _tag(words: Iterable[str], colour: Colour, height: int) -> Image:
    return cv2.hconcat([_plate(word, colour, height) for word in words])


def _sizes(image: Image) -> tuple[int, int]:
    """The width of lines, and the height of tags."""
    scale = (image.shape[0] * image.shape[1]) ** 0.5
    return max(round(scale / 400), 2), max(round(scale / 42), 18)


def _paste(tag: Image, image: Image, left: int, top: int) -> None:
    area = image[top : top + tag.shape[0], left : left + tag.shape[1]]
    area[:] = tag[: area.shape[0], : area.shape[1]]


def _place(box: Rectangle, tag: Image, image: Image, taken: list[Rectangle]) -> Rectangle:
    """Above the box, else just inside its top or bottom: the first that covers no better detection's tag."""
    height, width = tag.shape[:2]
    left = max(min(box[0], image.shape[1] - width), 0)
    tops = [min(max(top, 0), max(image.shape[0] - height, 0)) for top in (box[1] - height, box[1], box[3] - height)]
    for top in tops:
        if not any(left < x2 and x1 < left + width and top < y2 and y1 < top + height for x1, y1, x2, y2 in taken):
            return left, top, left + width, top + height
    return left, tops[0], left + width, tops[0] + height


def _outline(image: Image, boxes: list[Rectangle], colours: list[Colour], line: int) -> None:
    height, width = image.shape[:2]
    line = min(line, width, height)
    # Each element is `line` pixels of a row, so that an upright side is one strided copy: five times OpenCV's speed.
    strips = np.ndarray((height, width - line + 1), f"V{3 * line}", image.data, strides=(3 * width, 3))
    for (x1, y1, x2, y2), colour in zip(boxes, colours, strict=True):
        if x1 < x2 and y1 < y2:
            row, strip = _paint(colour, width, line)
            image[y1 : y1 + line, x1:x2] = image[max(y2 - line, 0) : y2, x1:x2] = row[: x2 - x1]
            strips[y1:y2, min(x1, width - line)] = strips[y1:y2, max(x2 - line, 0)] = strip


@lru_cache(maxsize=256)
def _paint(colour: Colour, width: int, line: int) -> tuple[Image, np.ndarray]:
    row = np.full((width, 3), colour, np.uint8)
    return row, row[:line].reshape(-1).view(f"V{3 * line}")


def _tint(image: Image, found: Detections) -> Detections:
    """Paints the segments. Returns what is left to outline: things, and for each stuff segment a point inside it."""
    assert found.segments
    segments, shades = found.segments, np.zeros((256, 1, 3), np.uint8)
    boxes, shown, seen = found.xyxy.copy(), ~segments.is_stuff, {0}
    for row, (id_, class_id) in enumerate(zip(segments.id.tolist(), found.class_id.tolist(), strict=True)):
        if id_ not in seen:
            seen.add(id_)
            shades[id_], shown[row] = class_colour(class_id), True
            if segments.is_stuff[row]:
                inside = np.pad(segments.cells == id_, 1).astype(np.uint8)
                cell = np.subtract(cv2.minMaxLoc(cv2.distanceTransform(inside, cv2.DIST_L1, 3))[3], 0.5)
                boxes[row] = np.tile(cell * size_of(image) / size_of(segments.cells), 2)
    ids = segments.id_map()
    cv2.copyTo(cv2.addWeighted(image, 0.5, cv2.applyColorMap(ids, shades), 0.5, 0), ids, image)
    borders = cv2.morphologyEx(ids, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8))  # they part things of one class
    cv2.copyTo(np.full_like(image, 255), borders, image)
    return replace(found, xyxy=boxes)[shown]


def draw(image: Image, found: Detections) -> Image:
    """Draws onto `image`, which must be contiguous, and returns it."""
    if found.segments:
        found = _tint(image, found)
    line, tag_height = _sizes(image)
    boxes = found.xyxy.round().astype(int).clip(0, size_of(image) * 2).tolist()
    class_ids, percents = found.class_id.tolist(), (100 * found.confidence).tolist()
    colours = [class_colour(class_id) for class_id in class_ids]
    tags, taken = [], list[Rectangle]()
    for box, class_id, colour, percent in zip(boxes, class_ids, colours, percents, strict=True):
        tags.append(_tag((_wording(found.class_names[class_id], class_id), f"{percent:.0f}%"), colour, tag_height))
        taken.append(_place(box, tags[-1], image, taken))

    _outline(image, boxes[::-1], colours[::-1], line)  # worst first, so that the best end up on top
    for tag, (left, top, _, _) in zip(reversed(tags), reversed(taken), strict=True):
        _paste(tag, image, left, top)
    return image


def annotated(result: Result, timed: bool = False) -> Image:
    """A copy of the frame with its detections. That of a live source, or if `timed`, shows FPS and latency too."""
    image = draw(result.frame.image.copy(), result.found)
    if timed or result.status.live:
        caption(image, f"{result.fps:.1f} FPS, latency {1000 * result.latency:.0f} ms")
    return image


def caption(image: Image, text: str) -> Image:
    """Writes a line in the bottom left corner of `image`, and returns it."""
    height = _sizes(image)[1]
    _paste(_tag(text.split(), (235, 235, 235), height), image, 0, max(image.shape[0] - height, 0))
    return image
