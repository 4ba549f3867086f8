"""The options of `distill`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from detrt.calibration.options import TargetAtHand, VerdictOptions
from detrt.core.options import Option, between, parse_words, positive
from detrt.datasets.options import MAX_FRAMES, SamplingOptions
from detrt.training.options import Mirror, Seed

MIN_FRAMES = 32


@dataclass(frozen=True, kw_only=True)
class DistillOptions(SamplingOptions, VerdictOptions):
    classes: Annotated[
        Sequence[str | int] | None,
        Option("A,B", "The classes to learn, by name or id. Default: all that are seen enough.", parse=parse_words),
    ] = None
    time_limit: Annotated[float, Option("MINUTES", "How long to take, after watching any camera.", positive())] = 30
    frames: Annotated[int, Option("N", "The most frames to label.", between(MIN_FRAMES, MAX_FRAMES))] = 1024
    steps: Annotated[int, Option("N", "The most steps to train for.", positive())] = 20_000
    conf: Annotated[
        float | None,
        Option("X", "The teacher's least confidence in an object. Default: from its scores.", positive(1)),
    ] = None
    mirror: Mirror = None
    seed: Seed = 0
    int8: Annotated[bool, Option("", "End with INT8, if that is faster and accurate enough.")] = True
    target: TargetAtHand = None
