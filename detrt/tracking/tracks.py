"""What is known of the objects that are being followed."""

from dataclasses import dataclass, fields
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from detrt.tracking.boxes import Floats

MOVING = 0.06  # the least speed that is no jitter
FORGIVEN_MISSES = 2  # in a row, which may be the detector's mistakes

SomeTable = TypeVar("SomeTable", bound="Columns")


class Columns:
    """A dataclass of arrays that have one row for each item."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self: SomeTable, rows: NDArray[Any]) -> SomeTable:
        """A copy of some rows, by mask or by indices."""
        return type(self)(*[column[rows] for column in vars(self).values()])

    def __add__(self: SomeTable, other: SomeTable) -> SomeTable:
        return type(self)(*[np.concatenate([column, getattr(other, name)]) for name, column in vars(self).items()])


@dataclass
class Estimates(Columns):
    """Where objects are in one frame, and what they are."""

    key: NDArray[np.int64]  # rises with each new track
    tracker_id: NDArray[np.int32]  # 0 until the track is confirmed
    class_id: NDArray[np.int32]
    confidence: Floats  # its score, fading while the detector misses it
    box: Floats  # [N, 4]
    variance: Floats  # [N, 4]: of the box, in a unit of its own; only its ratio to a detection's variance matters


@dataclass
class Tracks(Estimates):
    velocity: Floats  # [N, 2]: pixels a second, against the background
    score: Floats  # the running mean of its detections' confidence
    votes: Floats  # [N, classes]: the sum of its detections' confidence
    look: Floats  # [N, appearance.LENGTH]
    born: NDArray[np.float64]  # when it was first detected, in the source's seconds
    seen: NDArray[np.float64]  # and when last
    hits: NDArray[np.int32]  # how often it was detected
    misses: NDArray[np.int32]  # how often it was missed since
    is_standing: NDArray[np.bool_]  # missed, but visibly still there
    hidden: Floats  # the share of it that is behind other tracks
    trust: Floats  # in its last optical flow, from 0 to 1

    @property
    def speed(self) -> Floats:
        """In its own sides a second."""
        return np.hypot(*(self.velocity / self.box[:, 2:]).T)

    @property
    def is_moving(self) -> NDArray[np.bool_]:
        return self.speed > MOVING

    @property
    def is_lost(self) -> NDArray[np.bool_]:
        """Missed, and not visibly there."""
        return (self.misses > 0) & ~self.is_standing

    def estimates(self) -> Estimates:
        """A copy, which later frames leave as it is."""
        return Estimates(*[getattr(self, field.name).copy() for field in fields(Estimates)])
