"""Holds a file's latest frames back, so that what the detector finds later can correct them."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detrt.runtime.pipeline import Result
from detrt.tracking.flow import carry_back
from detrt.tracking.picture import Picture
from detrt.tracking.tracks import Estimates, Tracks

MAX_SECONDS = 2.0
MAX_BYTES = 256 << 20  # of frames
MAX_FRAMES = 120


@dataclass
class _Past(Estimates):
    """The estimates of all the frames that are held."""

    number: NDArray[np.int64]  # of the frame
    time: NDArray[np.float64]


@dataclass(frozen=True)
class _HeldFrame:
    number: int
    result: Result
    picture: Picture


class LookAhead:
    def __init__(self, nothing: Estimates) -> None:
        self._frames: deque[_HeldFrame] = deque()
        self._past = _Past(**vars(nothing), number=np.zeros(0, np.int64), time=np.zeros(0))
        self._count = 0
        self._last_detection = 0.0  # its time

    def cut(self, time: float) -> list[tuple[Result, Estimates]]:
        """Releases every frame, since those from `time` on are of another scene."""
        self._last_detection = time
        return self.release(everything=True)

    def hold(self, result: Result, picture: Picture, estimates: Estimates) -> None:
        frame = _HeldFrame(self._count, result, picture)
        self._count += 1
        self._frames.append(frame)
        self._add(frame, estimates)

    def release(self, everything: bool = False) -> list[tuple[Result, Estimates]]:
        """The frames that may be held no longer, with their corrected estimates."""
        released: list[tuple[Result, Estimates]] = []
        while self._frames and (everything or self._is_full()):
            frame = self._frames.popleft()
            own = self._past.number == frame.number
            released.append((frame.result, self._past[own]))
            self._past = self._past[~own]
        return released

    def correct(self, picture: Picture, before: Tracks, after: Tracks) -> None:
        """Takes the tracks just before and just after the detections of `picture`, which is not held yet."""
        if len(before):
            self._correct_known(picture.time, before, after)
        is_new = ~np.isin(after.key, before.key)
        self._extend_new(picture, after[is_new].estimates())
        self._last_detection = picture.time

    def _is_full(self) -> bool:
        oldest = self._frames[0]
        return (
            len(self._frames) > MAX_FRAMES
            or len(self._frames) * oldest.result.frame.image.nbytes > MAX_BYTES
            or self._frames[-1].picture.time - oldest.picture.time > MAX_SECONDS
        )

    def _add(self, frame: _HeldFrame, estimates: Estimates) -> None:
        number = np.full(len(estimates), frame.number)
        time = np.full(len(estimates), frame.picture.time)
        self._past += _Past(**vars(estimates), number=number, time=time)

    def _progress(self, time: Any, now: float) -> Any:
        """From 0 at the last detection, and before it, to 1 at this one. It takes one time or an array."""
        since = time - self._last_detection
        return np.clip(since / max(now - self._last_detection, 1e-6), 0, 1)

    def _correct_known(self, now: float, before: Tracks, after: Tracks) -> None:
        past = self._past
        has_ended = ~np.isin(past.key, after.key)
        past.confidence[has_ended] *= 1 - self._progress(past.time[has_ended], now)

        rows = np.flatnonzero(~has_ended)
        old = np.searchsorted(before.key, past.key[rows])
        new = np.searchsorted(after.key, past.key[rows])
        past.tracker_id[rows] = after.tracker_id[new]
        past.class_id[rows] = after.class_id[new]

        # Rauch, Tung and Striebel's smoother: a frame takes the share of the correction that its variance explains.
        gain = past.variance[rows] / before.variance[old]
        past.box[rows] += gain * (after.box[new] - before.box[old])
        past.box[rows, 2:] = np.maximum(past.box[rows, 2:], 1)
        past.variance[rows] = gain * after.variance[new]

        confidence = past.confidence[rows]
        confidence += self._progress(past.time[rows], now) * (after.confidence[new] - confidence)
        is_back = (after.misses[new] == 0) & before.is_lost[old]
        was_hidden = is_back & (past.time[rows] > before.seen[old])
        bridged = np.minimum(before.score[old], after.score[new])
        past.confidence[rows] = np.where(was_hidden, bridged, confidence)

    def _extend_new(self, picture: Picture, new: Estimates) -> None:
        """An object came into view some time since the last detection, so it is carried halfway back to that."""
        later = picture
        score = new.confidence
        for frame in reversed(self._frames):
            progress = float(self._progress(frame.picture.time, picture.time))
            if progress < 0.5 or not len(new):
                return
            boxes, followed = carry_back(later, frame.picture, new.box)
            new.box = boxes
            new.confidence = score * progress
            new = new[followed]
            score = score[followed]
            self._add(frame, new)
            later = frame.picture
