"""When a source needs the detector.

Its need grows with time, and is 1 when the detector is due. It goes on growing until the detector comes, so among
several cameras the busy ones are served most often, and each in the end.
"""

import math

import numpy as np
from numpy.typing import NDArray

from detrt.tracking.changes import Changes
from detrt.tracking.picture import Picture
from detrt.tracking.tracks import Tracks

STILL_GAP = 2.0  # seconds between detections where nothing moves
BUSY_GAP = 0.3  # and where things do, if later frames can correct the boxes
BUSY_GAP_WITHOUT_LOOK_AHEAD = 0.145
CALM_SECONDS = 0.7  # after so long with no unexplained change, the next one wakes the detector at once
FAST = 0.3  # of its sides in a second: a track this fast makes a scene busy
UNSURE = 0.25  # how much sooner the detector is due if flow has lost every moving track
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

    def __init__(self, looks_ahead: bool, wanted: NDArray[np.bool_] | None) -> None:
        super().__init__()
        self._busy_gap = BUSY_GAP if looks_ahead else BUSY_GAP_WITHOUT_LOOK_AHEAD
        self._wanted = wanted
        self._time = 0.0
        self._reference: Picture | None = None  # what the detector last saw
        self._boxes_then: dict[int, NDArray[np.float32]] = {}  # by key
        self._has_change = False  # since then, which no track explains
        self._last_change = -math.inf  # its time

    def observe(self, picture: Picture, tracks: Tracks, is_cut: bool) -> None:
        seconds = max(picture.time - self._time, 0)
        self._time = picture.time
        if is_cut or self._reference is None:
            self._reference = None
            self.need = max(self.need, 1) + seconds / self._busy_gap
            return

        moving = tracks.is_moving & (tracks.misses == 0)
        if not self._has_change:
            changes = Changes(self._reference, picture)
            moving &= bool(changes)  # where no pixel has changed, their flow is noise
            changes.ignore(self._swept(tracks, moving))
            self._has_change = bool(changes)
        if self._has_change:
            if picture.time - self._last_change > CALM_SECONDS:
                self.need = max(self.need, 1)
            self._last_change = picture.time

        wanted = np.ones(len(tracks), bool) if self._wanted is None else self._wanted[tracks.class_id]
        is_unconfirmed = wanted & (tracks.tracker_id == 0)
        activity = 1.0 if self._has_change or is_unconfirmed.any() else 0.0
        moving &= wanted
        if moving.any():
            unsure = 1 - tracks.trust[moving].mean()
            activity = max(activity, min(tracks.speed[moving].max() / FAST, 1)) * (1 + UNSURE * unsure)
        self.need += seconds * max(activity / self._busy_gap, 1 / STILL_GAP)

    def detecting(self, picture: Picture, tracks: Tracks) -> None:
        super().detecting(picture, tracks)
        self._reference = picture
        self._boxes_then = dict(zip(tracks.key.tolist(), tracks.box.copy(), strict=True))
        self._has_change = False

    def _swept(self, tracks: Tracks, moving: NDArray[np.bool_]) -> NDArray[np.float32]:
        """The boxes of the moving tracks, now and when the detector last looked."""
        then = [self._boxes_then[key] for key in tracks.key[moving].tolist() if key in self._boxes_then]
        return np.vstack([tracks.box[moving], *then])
