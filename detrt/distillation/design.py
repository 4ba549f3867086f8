"""Fits a student's input size, pyramid levels, anchors and crops to the objects that it will see."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detrt.core.canvas import STRIDE, ResizeRule, Size, round_canvas
from detrt.core.detections import rescale
from detrt.training.examples import Boxes

# An object's size is the root of its box's area. Small and large ones are at these percentiles.
SMALL = 25
LARGE = 90
SMALL_SIZE = 42  # in the student's pixels, where the limits below allow it
MIN_SHORT_SIDE = 192
TEACHER_SHARE = 0.75  # of the teacher's scale. Only tiny objects get more, or more than the frame's own
TINY_SIZE = 20  # objects below this need a stride of 4
LARGE_SIZE = 96  # and those above it one of 32

CROP_STEP = 64  # the coarsest level's stride
CROP_LIMITS = (192, 384)
CELLS_IN_AN_OBJECT = 6  # along its size, on the level whose anchors suit it


@dataclass(frozen=True)
class Design:
    rule: ResizeRule
    strides: tuple[int, ...]  # of the pyramid
    anchor_sizes: tuple[tuple[float, ...], ...]  # for each of those, and for one more level at twice the last
    aspect_ratios: tuple[float, ...]  # height over width


def canvas_for(rule: ResizeRule, frames: Sequence[Size]) -> Size:
    """The smallest that holds each of these frames."""
    return round_canvas(np.max([rule.scaled(frame) for frame in set(frames)], 0).tolist())


def _sides(rule: ResizeRule, frames: Sequence[Size], boxes: Sequence[Boxes]) -> NDArray[np.float32]:
    """[N, 2]: each object's width and height on the canvas."""
    xyxy = np.vstack([rescale(each, frame, rule.scaled(frame)) for frame, each in zip(frames, boxes, strict=True)])
    return np.maximum(xyxy[:, 2:] - xyxy[:, :2], 1)


def _sizes(sides: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.sqrt(sides.prod(1))


def _rule_for(short_side: int, frames: Sequence[Size]) -> ResizeRule:
    widest = max(max(frame) / min(frame) for frame in frames)
    return ResizeRule("torchvision", short_side, math.ceil(short_side * widest))


def _short_side(frames: Sequence[Size], boxes: Sequence[Boxes], teacher: ResizeRule) -> int:
    """The least that leaves small objects large enough."""
    teacher_side = max(min(teacher.scaled(frame)) for frame in set(frames))
    small = float(np.percentile(_sizes(_sides(_rule_for(teacher_side, frames), frames, boxes)), SMALL))
    own_side = max(min(frame) for frame in frames)
    most = max(min(TEACHER_SHARE, own_side / teacher_side), min(TINY_SIZE / small, 1))
    side = max(teacher_side * min(SMALL_SIZE / small, most), min(MIN_SHORT_SIDE, teacher_side))
    return STRIDE * max(round(side / STRIDE), 1)


def design_for(frames: Sequence[Size], boxes: Sequence[Boxes], teacher: ResizeRule, short_side: int | None) -> Design:
    """`boxes` are the objects of each frame, and `teacher` is how the teacher scaled them."""
    rule = _rule_for(short_side or _short_side(frames, boxes, teacher), frames)
    sides = _sides(rule, frames, boxes)
    small, large = np.percentile(_sizes(sides), [SMALL, LARGE])
    finest = 4 if small < TINY_SIZE else 8
    coarsest = 32 if large > LARGE_SIZE else 16
    strides = tuple(stride for stride in (4, 8, 16, 32) if finest <= stride <= coarsest)

    # Two sizes a level, evenly spaced in their logarithm from below the least object to above the greatest.
    least, greatest = np.percentile(_sizes(sides), [1, 99]).tolist()
    least = min(least, CELLS_IN_AN_OBJECT * finest)
    greatest = max(1.2 * greatest, 2 * least)
    sizes = np.geomspace(max(least, 4), max(greatest, 8), 2 * (len(strides) + 1)).round(1).reshape(-1, 2)

    # Three shapes: the objects' usual one, a flatter one and a taller one.
    height_over_width = sides[:, 1] / sides[:, 0]
    flat, usual, tall = np.percentile(height_over_width, [10, 50, 90]).tolist()
    ratios = np.clip([min(flat, usual / 1.3), usual, max(tall, usual * 1.3)], 0.1, 10).round(2)
    return Design(rule, strides, tuple(map(tuple, sizes.tolist())), tuple(ratios.tolist()))


def crop_for(rule: ResizeRule, frames: Sequence[Size], boxes: Sequence[Boxes]) -> int:
    """The side of a crop that holds a large object."""
    large = np.percentile(_sides(rule, frames, boxes).max(1), LARGE)
    return CROP_STEP * math.ceil(np.clip(large, *CROP_LIMITS) / CROP_STEP)
