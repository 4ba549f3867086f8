"""The options of exporting a Faster R-CNN."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from detrt.core.canvas import MAX_CANVAS_SIDE
from detrt.core.operators import MAX_LEVELS
from detrt.core.options import Option, Options, between, one_of, parse_numbers
from detrt.export.options import UP_TO_TOP_K

ByLevel = Sequence[float] | Sequence[Sequence[float]]


def _parse_levels(text: str) -> list[list[float]]:
    return [parse_numbers(level) for level in text.split("/")]


@dataclass(frozen=True, kw_only=True)
class FasterRCNNOptions(Options):
    anchor_sizes: Annotated[
        ByLevel | None,
        Option("A,B/C,D", "Faster R-CNN: with / between pyramid levels.", between(1, MAX_CANVAS_SIDE), _parse_levels),
    ] = None
    aspect_ratios: Annotated[
        ByLevel | None,
        Option("A,B,C", "Faster R-CNN: the anchors' height over width.", between(0.01, 100), _parse_levels),
    ] = None
    candidates: Annotated[int | None, Option("N", "Faster R-CNN: proposals per level before NMS.", UP_TO_TOP_K)] = None
    proposals: Annotated[int | None, Option("N", "Faster R-CNN: proposals after NMS.", UP_TO_TOP_K)] = None
    rpn_skip: Annotated[
        int | None, Option("N", "Faster R-CNN: leave the N finest levels out of the RPN.", between(0, MAX_LEVELS))
    ] = None
    score_threshold: Annotated[float | None, Option("X", "Faster R-CNN: drop scores up to this.", between(0, 1))] = None
    roi_pooling: Annotated[
        str | None, Option("align|max", "Single-level Faster R-CNN: the pooler.", one_of("align", "max"))
    ] = None
    stride: Annotated[int | None, Option("16|32", "VGG16: without or with its last pooling.", one_of(16, 32))] = None
