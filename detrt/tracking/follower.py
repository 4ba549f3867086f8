"""Follows the objects of one file, or of one connection to a live source."""

import copy
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from detrt.core.detections import Detections, size_of
from detrt.runtime.pipeline import Result
from detrt.runtime.stages import ConfidenceFilter
from detrt.tracking.boxes import to_xyxy
from detrt.tracking.changes import is_cut
from detrt.tracking.look_ahead import LookAhead
from detrt.tracking.picture import Picture
from detrt.tracking.schedule import Schedule
from detrt.tracking.tracker import Tracker
from detrt.tracking.tracks import Estimates

_FLASH_SECONDS = 0.5  # a scene that is back so soon after a cut has its tracks again
_MOST_PICTURES_SINCE = 64  # past this, every other one is dropped


@dataclass(frozen=True)
class Interest:
    """What the user wants to see."""

    labels: Sequence[str]
    classes: NDArray[np.bool_] | None  # by class id; None for all
    threshold: ConfidenceFilter  # its `conf` may change at any time


@dataclass
class _Awaited:
    """A live frame that the detector is working on."""

    tracker: Tracker  # as it was at that frame
    pictures_since: list[Picture] = field(default_factory=list)


class Follower:
    """Give it each frame with `advance`, then perhaps detections with `correct`, and then call `conclude`.

    For a frame whose detections come late, call `await_detections` instead, and `correct_late` when they are there.
    """

    def __init__(self, interest: Interest, ids: Iterator[int], schedule: Schedule, looks_ahead: bool) -> None:
        self.schedule = schedule
        self.carrying_seconds: deque[float] = deque(maxlen=9)  # of the latest frames
        self._interest = interest
        self._tracker = Tracker(len(interest.labels), ids)
        self._look_ahead = LookAhead(self._tracker.tracks.estimates()) if looks_ahead else None
        self._last_scene: Tracker | None = None  # as it was before the latest cut
        self._before_cut: list[tuple[Result, Estimates]] = []
        self._awaited: _Awaited | None = None
        self._is_exact = True

    def advance(self, result: Result) -> None:
        """Carries the tracks to the next frame."""
        began = time.thread_time()
        picture = Picture(result.frame)
        has_cut = self._change_scene(picture)
        self._tracker.carry(picture)
        if self._awaited:
            since = self._awaited.pictures_since
            if len(since) == _MOST_PICTURES_SINCE:
                del since[::2]
            since.append(picture)
        self.schedule.observe(picture, self._tracker.tracks, has_cut)
        self.carrying_seconds.append(time.thread_time() - began)

    def correct(self, found: Detections) -> None:
        """Takes the detections of the newest frame."""
        before = self._tracker.tracks
        self._update(found)
        if self._look_ahead:
            self._look_ahead.correct(self._picture, before, self._tracker.tracks)
        self.schedule.detecting(self._picture, self._tracker.tracks)

    def await_detections(self) -> None:
        self._awaited = _Awaited(copy.copy(self._tracker))
        self.schedule.detecting(self._picture, self._tracker.tracks)

    def correct_late(self, found: Detections) -> None:
        """Goes back to the frame that the detector saw, and carries its detections to the present."""
        awaited, self._awaited = self._awaited, None
        if awaited is None:  # there was a cut meanwhile
            return
        self._tracker = awaited.tracker
        self._update(found)
        for picture in awaited.pictures_since:
            self._tracker.carry(picture)

    def conclude(self, result: Result) -> list[Result]:
        """The frames that are ready now, with their tracks as `candidates`."""
        estimates = self._tracker.tracks.estimates()
        if not self._look_ahead:
            return [self._filled(result, estimates)]
        self._look_ahead.hold(result, self._picture, estimates)
        ready = self._before_cut + self._look_ahead.release()
        self._before_cut = []
        return [self._filled(*each) for each in ready]

    def finish(self) -> list[Result]:
        """The frames that are still held back."""
        held = self._look_ahead.release(everything=True) if self._look_ahead else []
        return [self._filled(*each) for each in held]

    @property
    def _picture(self) -> Picture:
        assert self._tracker.picture, "advance comes first"
        return self._tracker.picture

    def _update(self, found: Detections) -> None:
        self._is_exact = found.exact
        self._tracker.update(found, self._interest.threshold.conf)

    def _change_scene(self, picture: Picture) -> bool:
        """Starts afresh at a cut, or goes back to the last scene after a flash. Returns whether it did either."""
        last = self._last_scene
        if last and last.picture and picture.time - last.picture.time > _FLASH_SECONDS:
            last = self._last_scene = None
        if last and last.picture and not is_cut(last.picture, picture):
            self._tracker = last
            self._last_scene = None
        elif self._tracker.picture and is_cut(self._tracker.picture, picture):
            self._last_scene = last or copy.copy(self._tracker)
            self._tracker.forget()
        else:
            return False
        self._awaited = None
        if self._look_ahead:
            self._before_cut = self._look_ahead.cut(picture.time)
        return True

    def _filled(self, result: Result, estimates: Estimates) -> Result:
        xyxy = to_xyxy(estimates.box).clip(0, np.float32(size_of(result.frame.image) * 2))
        is_in_view = (xyxy[:, :2] < xyxy[:, 2:]).all(1)
        rows = np.flatnonzero(is_in_view & (estimates.tracker_id > 0))
        rows = rows[np.argsort(-estimates.confidence[rows], kind="stable")]
        result.candidates = Detections(
            xyxy[rows],
            estimates.confidence[rows],
            estimates.class_id[rows],
            self._interest.labels,
            exact=self._is_exact,
            tracker_id=estimates.tracker_id[rows],
        )
        return result
