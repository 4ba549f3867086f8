"""Divides the frames between the three jobs. Neighbouring frames are alike, so whole stretches of time go together."""

from collections.abc import Sequence
from typing import NamedTuple

from detrt.datasets.sampling import Sample

_STRETCHES = (0, 2, 0, 2, 0, 1, 0, 2, 0, 2)  # indices into Split; each source goes through them about once
MIN_FRAMES = len(_STRETCHES)


class Split(NamedTuple):
    ranges: list[Sample]
    sensitivity: list[Sample]
    gate: list[Sample]


def split(sources: Sequence[Sequence[Sample]]) -> Split:
    parts, stretches = Split([], [], []), 0
    for samples in sources:
        count = min(len(samples), len(_STRETCHES))
        for position, sample in enumerate(samples):
            parts[_STRETCHES[(stretches + position * count // len(samples)) % len(_STRETCHES)]].append(sample)
        stretches += count
    return parts
