"""The precisions of an engine: what each one means, how closely it must match FP32, and which one follows it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Tolerance:
    """Two detections match if they share a class and lie within these bounds."""

    min_score: float  # detections above this, on either side, must be accounted for
    share: float  # how many of them
    iou: float = 0.0
    pixels: float = math.inf
    score: float = math.inf
    swaps: bool = True  # whether a swap accounts for one, as long as the matches outnumber the swaps


@dataclass(frozen=True)
class Precision:
    half: bool  # whether the trunk's float layers are FP16
    quantised: bool  # whether Q/DQ nodes make INT8 layers
    tolerance: Tolerance  # of the engine's check
    safer: str | None = None  # the one to try if this one fails
    lost_by_leaving: str = ""  # what going on to that one costs


PRECISIONS = {
    "fp32": Precision(half=False, quantised=False, tolerance=Tolerance(min_score=0.3, share=0.95, iou=0.9, score=0.05)),
    "fp16": Precision(
        half=True,
        quantised=False,
        tolerance=Tolerance(min_score=0.3, share=0.9, iou=0.9, score=0.1),
        safer="fp32",
        lost_by_leaving="no layer uses the tensor cores, and it needs twice the memory of FP16",
    ),
    "int8": Precision(
        half=True,
        quantised=True,
        tolerance=Tolerance(min_score=0.5, share=0.9, iou=0.75, score=0.25),
        safer="fp16",
        lost_by_leaving="the speed of INT8 is lost",
    ),
}


def precisions_from(first: str) -> Iterator[str]:
    """`first`, and then each safer one."""
    precision: str | None = first
    while precision:
        yield precision
        precision = PRECISIONS[precision].safer
