"""--trails: the recent path of each track, for the overlay and the web page."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from detrt.runtime.pipeline import Result
from detrt.video.status import Status

_SECONDS = 2.0
_MOST_POINTS = 128  # of one trail, which cuts it short beyond 64 FPS
_NO_STEPS = np.zeros((0, 3))


@dataclass
class _SourceTrails:
    """Those of one file, or of one connection to a live source."""

    source: str
    connection: int
    steps: dict[int, NDArray[np.float64]] = field(default_factory=dict)  # by tracker id, [K, 3]: time, x, y

    def forget_before(self, time: float) -> None:
        self.steps = {id_: steps[steps[:, 0] >= time] for id_, steps in self.steps.items() if steps[-1, 0] >= time}

    def extend(self, tracker_id: int, time: float, x: float, y: float) -> NDArray[np.int32]:
        """Returns that track's points, the oldest first."""
        steps = np.vstack([self.steps.get(tracker_id, _NO_STEPS), (time, x, y)])[-_MOST_POINTS:]
        self.steps[tracker_id] = steps
        return steps[:, 1:].round().astype(np.int32)


class Trails:
    """Follows the middle of each box's bottom edge. It must be given every result, since an output may skip some."""

    def __init__(self) -> None:
        self._current: dict[Status, _SourceTrails] = {}  # files come in turn and share a status

    def add_to(self, result: Result) -> None:
        """Fills `result.trails`."""
        found = result.found
        if found.tracker_id is None:
            return
        now = result.frame.time
        trails = self._trails_of(result)
        trails.forget_before(now - _SECONDS)
        tracks = zip(found.tracker_id.tolist(), found.xyxy.tolist(), strict=True)
        result.trails = [
            trails.extend(id_, now, (left + right) / 2, bottom) for id_, (left, _, right, bottom) in tracks
        ]

    def _trails_of(self, result: Result) -> _SourceTrails:
        frame = result.frame
        current = self._current.get(result.status)
        if current is None or current.source != frame.source or current.connection != frame.connection:
            current = _SourceTrails(frame.source, frame.connection)
            self._current[result.status] = current
        return current
