"""Divides the frames between three jobs. Neighbouring frames are alike, so whole stretches of time go together."""

from collections.abc import Sequence
from typing import NamedTuple

from detrt.datasets.sampling import Sample

# The job of each stretch. Each source goes through them about once.
_JOBS = ("ranges", "held_out") * 2 + ("ranges", "sensitivity") + ("ranges", "held_out") * 2
MIN_FRAMES = len(_JOBS)


class Split(NamedTuple):
    ranges: list[Sample]  # for the ranges of INT8 activations
    sensitivity: list[Sample]  # for the sensitivity of layers
    held_out: list[Sample]  # for the verdict

    @property
    def fitting(self) -> list[Sample]:
        """All that are not held out."""
        return self.ranges + self.sensitivity


def split(sources: Sequence[Sequence[Sample]]) -> Split:
    by_job: dict[str, list[Sample]] = {job: [] for job in _JOBS}
    first_stretch = 0
    for samples in sources:
        stretches = min(len(samples), len(_JOBS))
        for position, sample in enumerate(samples):
            stretch = first_stretch + position * stretches // len(samples)
            by_job[_JOBS[stretch % len(_JOBS)]].append(sample)
        first_stretch += stretches
    return Split(**by_job)
