"""The options of exporting a DETR."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from detrt.core.options import Option, Options, between, one_of


def _parse_ids(text: str) -> list[int]:
    ids: list[int] = []
    for part in [] if text == "none" else text.split(","):
        span = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", part.strip())
        if not span or int(span[1]) > int(span[2] or span[1]):
            raise ValueError("Write ids and ranges of them, such as 0,92-200, or the word none.")
        ids += range(int(span[1]), int(span[2] or span[1]) + 1)
    return ids


@dataclass(frozen=True, kw_only=True)
class DetrOptions(Options):
    dilation: Annotated[bool | None, Option("", "DETR: whether the backbone is DC5.")] = None
    heads: Annotated[int | None, Option("N", "DETR: attention heads.", between(1, 256))] = None
    auxiliary_loss: Annotated[bool | None, Option("", "DETR: whether transformers trained it so.")] = None
    box_format: Annotated[
        str | None,
        Option("cxcywh|xywh|xyxy", "DETR: the boxes that it learnt to give.", one_of("cxcywh", "xywh", "xyxy")),
    ] = None
    decoder_layers: Annotated[
        int | None, Option("N", "DETR and its descendants: keep only the first N decoder layers.", between(1, 100))
    ] = None
    segments: Annotated[
        int | None, Option("N", "Panoptic DETR: the most masks per frame. Default: 32.", between(1, 255))
    ] = None
    segment_threshold: Annotated[
        float | None, Option("X", "Panoptic DETR: the score that earns a mask.", between(0.5, 1))
    ] = None
    stuff: Annotated[
        Sequence[int] | None, Option("IDS", "Panoptic DETR: the classes to merge, such as 0,92-200.", parse=_parse_ids)
    ] = None
