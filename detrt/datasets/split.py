"""Divides the frames between three jobs. Neighbouring frames are alike, so whole stretches of time go together."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from detrt.datasets.sampling import Sample

T = TypeVar("T")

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


def in_stretches(
    sources: Sequence[Sequence[T]], jobs: Sequence[str], first_job: str | None = None
) -> dict[str, list[T]]:
    """Cuts each source into stretches, which take the `jobs` in turn. The first may have its own."""
    by_job: dict[str, list[T]] = {job: [] for job in jobs}
    first_stretch = 0
    for frames in sources:
        stretches = min(len(frames), len(jobs))
        for position, frame in enumerate(frames):
            stretch = first_stretch + position * stretches // len(frames)
            job = first_job if first_job and stretch == 0 else jobs[stretch % len(jobs)]
            by_job[job].append(frame)
        first_stretch += stretches
    return by_job


def split(sources: Sequence[Sequence[Sample]]) -> Split:
    by_job = in_stretches(sources, _JOBS)
    return Split(**by_job)
