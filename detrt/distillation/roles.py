"""Gives each frame its job. Neighbouring frames are alike, so whole stretches go together, with gaps between jobs."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from detrt.datasets.split import in_stretches
from detrt.distillation.footage import Shot

T = TypeVar("T")

# The job of each stretch, which each source goes through about once: Training, Validation, Held out, or a gap.
_JOBS = "-TTTTTTTTT-HH-VTTTTTTTTTTTTV-HHH"

# So many frames of these jobs are labelled for each one to train on.
VALIDATION_SHARE = 0.06
HELD_OUT_SHARE = 0.15


def _spread(items: Sequence[T]) -> list[T]:
    """In an order of which any beginning is evenly spaced."""
    bits = len(items).bit_length()
    places = sorted(range(1 << bits), key=lambda place: f"{place:0{bits}b}"[::-1])
    return [items[index] for index in dict.fromkeys(place * len(items) >> bits for place in places) if items]


class Roles(NamedTuple):
    training: list[Shot]
    validation: list[Shot]  # to choose the best epoch
    held_out: list[Shot]  # for the verdict, and nothing else

    def by_urgency(self) -> list[Shot]:
        """The order in which to label them, so that every job has its share whenever time runs out."""
        shares = 1.0, VALIDATION_SHARE, HELD_OUT_SHARE
        turns = {
            shot: rank / share
            for shots, share in zip(self, shares, strict=True)
            for rank, shot in enumerate(_spread(shots))
        }
        return sorted(turns, key=turns.__getitem__)


def assign_roles(sources: Sequence[Sequence[Shot]]) -> Roles:
    """The leading gap parts a source from the held-out end of the one before, which may be the same camera's."""
    by_job = in_stretches(sources, _JOBS, first_job="T")
    return Roles(by_job["T"], by_job["V"], by_job["H"])
