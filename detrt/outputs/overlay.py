"""Draws detections. Each piece of text is rendered once and then only copied."""

import colorsys
import math
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

import cv2
import numpy as np

from detrt.core.detections import Detections, Image, size_of
from detrt.core.segments import Segments
from detrt.outputs.lettering import drawable, ink
from detrt.runtime.pipeline import Result

Colour = tuple[int, int, int]  # BGR
Rectangle = tuple[int, int, int, int]  # x1, y1, x2, y2

_LONGEST_LABEL = 48
_TEXT_COLOUR = 16, 16, 16
_CAPTION_COLOUR = 235, 235, 235


@lru_cache(maxsize=1024)
def class_colour(class_id: int) -> Colour:
    """BGR, light enough for dark text. Irrational steps in hue and saturation keep the ids apart."""
    hue = (0.8 + class_id * 0.618034) % 1
    saturation = 0.3 + 0.45 * ((0.45 + class_id * 0.414214) % 1)
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, 1.0)
    return round(255 * blue), round(255 * green), round(255 * red)


def colours_of(found: Detections) -> list[Colour]:
    """Each detection's colour: that of its track if it has one, else that of its class."""
    ids = found.class_id if found.tracker_id is None else found.tracker_id
    return [class_colour(id_) for id_ in ids.tolist()]


@lru_cache(maxsize=1024)
def _shades(colour: Colour) -> Image:
    """From the colour to the letters' near-black: [256, 1, 3]."""
    return np.linspace(colour, _TEXT_COLOUR, 256).round().astype(np.uint8)[:, None]


@lru_cache(maxsize=512)
def _word_image(text: str, colour: Colour, height: int) -> Image:
    """Dark text on `colour`. The margins of two words side by side make a space."""
    margin = height // 6
    mask = cv2.copyMakeBorder(ink(text, height), 0, 0, margin, margin, cv2.BORDER_CONSTANT)
    return cv2.applyColorMap(mask, _shades(colour))


@lru_cache(maxsize=4096)
def _label_text(label: str, class_id: int) -> str:
    text = " ".join(label.split())
    if len(text) > _LONGEST_LABEL:
        text = f"{text[: _LONGEST_LABEL - 3]}..."
    return text if drawable(text) else f"class {class_id}"


def _second_words(found: Detections) -> list[str]:
    """What follows each label: its track's id if it has one, else its confidence."""
    if found.tracker_id is None:
        return [f"{percent:.0f}%" for percent in (100 * found.confidence).tolist()]
    return [f"#{tracker_id}" for tracker_id in found.tracker_id.tolist()]


def _tag(words: Iterable[str], colour: Colour, height: int) -> Image:
    """A line of text on `colour`."""
    return cv2.hconcat([_word_image(word, colour, height) for word in words])


def _line_width(image: Image) -> int:
    return max(round(math.sqrt(image.shape[0] * image.shape[1]) / 400), 2)


def _tag_height(image: Image) -> int:
    return max(round(math.sqrt(image.shape[0] * image.shape[1]) / 42), 18)


def _paste(tag: Image, image: Image, left: int, top: int) -> None:
    area = image[top : top + tag.shape[0], left : left + tag.shape[1]]
    area[:] = tag[: area.shape[0], : area.shape[1]]


def _place(box: Rectangle, tag: Image, image: Image, taken: list[Rectangle]) -> Rectangle:
    """Above the box, else just inside its top or bottom: the first that covers no better detection's tag."""
    height, width = tag.shape[:2]
    box_left, box_top, _, box_bottom = box
    left = max(min(box_left, image.shape[1] - width), 0)
    right = left + width
    lowest_top = max(image.shape[0] - height, 0)
    tops = [min(max(top, 0), lowest_top) for top in (box_top - height, box_top, box_bottom - height)]
    for top in tops:
        bottom = top + height
        covers_another = any(left < x2 and x1 < right and top < y2 and y1 < bottom for x1, y1, x2, y2 in taken)
        if not covers_another:
            return left, top, right, bottom
    return left, tops[0], right, tops[0] + height


def _outline(image: Image, boxes: list[Rectangle], colours: list[Colour], line: int) -> None:
    height, width = image.shape[:2]
    line = min(line, width, height)
    # Each element is `line` pixels of a row, so that an upright side is one strided copy: five times OpenCV's speed.
    strips = np.ndarray((height, width - line + 1), f"V{3 * line}", image.data, strides=(3 * width, 3))
    for (x1, y1, x2, y2), colour in zip(boxes, colours, strict=True):
        if x1 < x2 and y1 < y2:
            row, strip = _paint(colour, width, line)
            side = row[: x2 - x1]
            image[y1 : y1 + line, x1:x2] = side
            image[max(y2 - line, 0) : y2, x1:x2] = side
            strips[y1:y2, min(x1, width - line)] = strip
            strips[y1:y2, max(x2 - line, 0)] = strip


@lru_cache(maxsize=256)
def _paint(colour: Colour, width: int, line: int) -> tuple[Image, np.ndarray]:
    """A whole row of `colour`, and `line` pixels of it as one element."""
    row = np.full((width, 3), colour, np.uint8)
    return row, row[:line].reshape(-1).view(f"V{3 * line}")


def _innermost_point(segments: Segments, segment_id: int, image: Image) -> np.ndarray:
    """The pixel of a segment that is farthest from its edge."""
    inside = np.pad(segments.cells == segment_id, 1).astype(np.uint8)
    distances = cv2.distanceTransform(inside, cv2.DIST_L1, 3)
    _, _, _, farthest = cv2.minMaxLoc(distances)
    centre = np.subtract(farthest, 0.5)  # of that cell, without the padding
    return centre * size_of(image) / size_of(segments.cells)


def _tint(image: Image, found: Detections) -> Detections:
    """Paints the segments. Returns what is left to outline: things, and for each stuff segment a point inside it."""
    segments = found.segments
    assert segments
    colours = np.zeros((256, 1, 3), np.uint8)  # by segment id
    row_colours = colours_of(found)
    boxes = found.xyxy.copy()
    shown = ~segments.is_stuff
    seen = {0}
    for row, segment_id in enumerate(segments.id.tolist()):
        if segment_id in seen:
            continue
        seen.add(segment_id)
        colours[segment_id] = row_colours[row]
        shown[row] = True
        if segments.is_stuff[row]:
            boxes[row] = np.tile(_innermost_point(segments, segment_id, image), 2)
    ids = segments.id_map()
    tinted = cv2.addWeighted(image, 0.5, cv2.applyColorMap(ids, colours), 0.5, 0)
    cv2.copyTo(tinted, ids, image)
    borders = cv2.morphologyEx(ids, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8))  # they part things of one class
    cv2.copyTo(np.full_like(image, 255), borders, image)
    return replace(found, xyxy=boxes)[shown]


def draw(image: Image, found: Detections) -> Image:
    """Draws onto `image`, which must be contiguous, and returns it."""
    if found.segments:
        found = _tint(image, found)
    boxes = found.xyxy.round().astype(int).clip(0, size_of(image) * 2).tolist()
    class_ids = found.class_id.tolist()
    colours = colours_of(found)
    tag_height = _tag_height(image)
    tags: list[Image] = []
    places: list[Rectangle] = []
    for box, class_id, colour, word in zip(boxes, class_ids, colours, _second_words(found), strict=True):
        label = _label_text(found.class_names[class_id], class_id)
        tag = _tag((label, word), colour, tag_height)
        tags.append(tag)
        places.append(_place(box, tag, image, places))

    # The worst are drawn first, so that the best end up on top.
    _outline(image, boxes[::-1], colours[::-1], _line_width(image))
    for tag, (left, top, _, _) in zip(reversed(tags), reversed(places), strict=True):
        _paste(tag, image, left, top)
    return image


def _draw_trails(image: Image, result: Result) -> None:
    line = _line_width(image)
    for points, colour in zip(result.trails, colours_of(result.found), strict=True):
        cv2.polylines(image, [points], False, colour, line)


def annotated(result: Result, timed: bool = False) -> Image:
    """A copy of the frame with its detections. That of a live source, or if `timed`, shows FPS and latency too."""
    image = result.frame.image.copy()
    if result.trails:
        _draw_trails(image, result)
    draw(image, result.found)
    if timed or result.status.live:
        caption(image, f"{result.fps:.1f} FPS, latency {1000 * result.latency:.0f} ms")
    return image


def caption(image: Image, text: str) -> Image:
    """Writes a line in the bottom left corner of `image`, and returns it."""
    height = _tag_height(image)
    _paste(_tag(text.split(), _CAPTION_COLOUR, height), image, 0, max(image.shape[0] - height, 0))
    return image
