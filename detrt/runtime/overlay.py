"""Draws detections. Each piece of text is rendered once and then only copied."""

import colorsys
from functools import lru_cache

import cv2
import numpy as np
import PIL.Image
from PIL import ImageDraw, ImageFont

from detrt.detections import Detections, Image

Colour = tuple[int, int, int]
Rectangle = tuple[int, int, int, int]


@lru_cache(maxsize=1024)
def class_colour(class_id: int) -> Colour:
    """BGR, light enough for dark text. Irrational steps in hue and saturation keep the ids apart."""
    hue, saturation = (0.8 + class_id * 0.618034) % 1, 0.3 + 0.45 * ((0.45 + class_id * 0.414214) % 1)
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, 1.0)
    return round(255 * blue), round(255 * green), round(255 * red)


@lru_cache(maxsize=16)
def _font(height: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(round(height * 0.72))


@lru_cache(maxsize=2048)
def _tag(text: str, colour: Colour, height: int) -> Image:
    font, margin = _font(height), height // 4
    tag = PIL.Image.new("RGB", (round(font.getlength(text)) + 2 * margin, height), colour)
    ImageDraw.Draw(tag).text((margin, round(height * 0.74)), text, (16, 16, 16), font, anchor="ls")
    return np.asarray(tag)


def _place(box: Rectangle, tag: Image, image: Image, taken: list[Rectangle]) -> Rectangle:
    """Above the box, else just inside its top or bottom: the first that covers no better detection's tag."""
    height, width = tag.shape[:2]
    left = max(min(box[0], image.shape[1] - width), 0)
    tops = [min(max(top, 0), max(image.shape[0] - height, 0)) for top in (box[1] - height, box[1], box[3] - height)]
    for top in tops:
        if not any(left < x2 and x1 < left + width and top < y2 and y1 < top + height for x1, y1, x2, y2 in taken):
            return left, top, left + width, top + height
    return left, tops[0], left + width, tops[0] + height


def draw(image: Image, found: Detections) -> Image:
    """Draws onto `image`, which must be contiguous, and returns it."""
    scale = (image.shape[0] * image.shape[1]) ** 0.5
    line, tag_height = max(round(scale / 400), 2), max(round(scale / 42), 18)
    boxes = found.xyxy.round().astype(int).tolist()
    colours = [class_colour(class_id) for class_id in found.class_id.tolist()]
    tags, taken = [], list[Rectangle]()
    for box, colour, label, confidence in zip(boxes, colours, found.labels, found.confidence.tolist(), strict=True):
        tags.append(_tag(f"{' '.join(label.split())} {confidence:.0%}", colour, tag_height))
        taken.append(_place(box, tags[-1], image, taken))

    # Worst first, so that the best end up on top. Filled sides keep the corners square.
    for (x1, y1, x2, y2), colour in zip(reversed(boxes), reversed(colours), strict=True):
        for x, y, width, height in (
            (x1, y1, x2 - x1, line),
            (x1, y2 - line, x2 - x1, line),
            (x1, y1, line, y2 - y1),
            (x2 - line, y1, line, y2 - y1),
        ):
            cv2.rectangle(image, (x, y, width, height), colour, cv2.FILLED)
    for tag, (x1, y1, x2, y2) in zip(reversed(tags), reversed(taken), strict=True):
        area = image[y1:y2, x1:x2]
        area[:] = tag[: area.shape[0], : area.shape[1]]
    return image
