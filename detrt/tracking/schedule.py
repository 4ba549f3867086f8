"""When a source needs the detector.

Its need grows with time, and is 1 when the detector is due. It goes on growing until the detector comes, so among
several cameras the busy ones are served most often, and each in the end.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from detrt.tracking.changes import Changes
from detrt.tracking.picture import Picture
from detrt.tracking.tracks import FORGIVEN_MISSES, Tracks


class Gap(NamedTuple):
    """From one detection to the next: the longer of these two."""

    seconds: float
    frames: float


STILL_SECONDS = 2.0  # between detections where nothing moves
BUSY_GAP = Gap(0.24, 3.3)  # where things do, if later frames can correct the boxes
BUSY_GAP_WITHOUT_LOOK_AHEAD = Gap(0.138, 2.2)
LONGEST_BUSY_SECONDS = 0.5  # however few frames that is
CALM_SECONDS = 0.7  # after so long with no unexplained change, the next one wakes the detector at once
FAST = 0.3  # of its sides in a second: a track this fast makes a scene busy
_ROUNDING = 1e-3


class Schedule:
    """What all schedules share. The first frame is always due."""

    def __init__(self) -> None:
        self.need = math.inf

    @property
    def is_due(self) -> bool:
        return self.need >= 1 - _ROUNDING

    def observe(self, picture: Picture, tracks: Tracks, is_cut: bool) -> None:
        """Takes each frame, once the tracks have been carried to it."""

    def detecting(self, picture: Picture, tracks: Tracks) -> None:
        """The detector has been given this frame."""
        self.need = 0.0


class FixedSchedule(Schedule):
    """Every so many frames."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self._stride = stride

    @property
    def is_due(self) -> bool:
        return self.need * self._stride > self._stride - 0.5

    def observe(self, picture: Picture, tracks: Tracks, is_cut: bool) -> None:
        self.need += 1 / self._stride


class AutoSchedule(Schedule):
    """By what happens in the scene. `wanted` is indexed by class id; the motion of other classes needs no detector."""

    def __init__(self, rate: float, looks_ahead: bool, wanted: NDArray[np.bool_] | None) -> None:
        super().__init__()
        gap = BUSY_GAP if looks_ahead else BUSY_GAP_WITHOUT_LOOK_AHEAD
        self._busy_seconds = min(max(gap.seconds, gap.frames / rate), LONGEST_BUSY_SECONDS)
        self._wanted = wanted
        self._time = 0.0
        self._step = 0.0  # by which the last frame raised the need
        self._reference: Picture | None = None  # what the detector last saw of this scene
        self._boxes_then: dict[int, NDArray[np.float32]] = {}  # by key
        self._has_change = False  # since then, which no track explains
        self._last_change = -math.inf  # its time
        self._looks_twice = False  # after such a change, in case the detector overlooked its cause

    def observe(self, picture: Picture, tracks: Tracks, is_cut: bool) -> None:
        seconds = max(picture.time - self._time, 0)
        self._time = picture.time
        if is_cut:
            self._reference = None
        moving = tracks.is_moving & (tracks.misses == 0)
        if self._reference is None:
            self._has_change = True
        elif not self._has_change:
            changes = Changes(self._reference, picture)
            moving &= bool(changes)  # where no pixel has changed, their flow is noise
            changes.ignore(self._swept(tracks, moving))
            self._has_change = bool(changes)
        self._step = seconds * max(self._activity(tracks, moving) / self._busy_seconds, 1 / STILL_SECONDS)
        self.need += self._step
        is_startled = self._has_change and picture.time - self._last_change > CALM_SECONDS
        if is_cut or is_startled:
            self.need = max(self.need, 1)
        if self._has_change and self._reference:
            self._last_change = picture.time

    def detecting(self, picture: Picture, tracks: Tracks) -> None:
        surplus = self.need - 1
        self.need = surplus if 0 < surplus < self._step else 0.0  # so that a gap can be 3.3 frames, on average
        self._looks_twice = self._has_change and self._reference is not None
        self._reference = picture
        self._boxes_then = dict(zip(tracks.key.tolist(), tracks.box, strict=True))
        self._has_change = False

    def _activity(self, tracks: Tracks, moving: NDArray[np.bool_]) -> float:
        """From 0 for a still scene to 1 for a busy one."""
        wanted = np.ones(len(tracks), bool) if self._wanted is None else self._wanted[tracks.class_id]
        is_unconfirmed = tracks.tracker_id == 0
        is_just_missed = (tracks.misses > 0) & (tracks.misses <= FORGIVEN_MISSES)
        if self._has_change or self._looks_twice or (wanted & (is_unconfirmed | is_just_missed)).any():
            return 1.0
        doubt = np.maximum(tracks.speed / FAST, 1 - tracks.trust)
        return min(float(doubt[moving & wanted].max(initial=0)), 1)

    def _swept(self, tracks: Tracks, moving: NDArray[np.bool_]) -> NDArray[np.float32]:
        """The boxes of the moving tracks, now and when the detector last looked."""
        then = [self._boxes_then[key] for key in tracks.key[moving].tolist() if key in self._boxes_then]
        return np.vstack([tracks.box[moving], *then])
