"""When each frame of a video file is shown."""

import math
from typing import Any

from detrt.video.frame import DEFAULT_RATE

# Flags of FFmpeg's formats.
_NO_TIMESTAMPS = 0x80
_DISCONTINUOUS = 0x200

_LONGEST_PAUSE = 10.0  # seconds; in a format whose clock may jump, a longer one is a jump
_LEAST_STEP = 0.001


class _Timestamps:
    """One kind of timestamp, in seconds from the first frame's."""

    def __init__(self) -> None:
        self.now: float | None = None  # None if this frame has none
        self.faults = 0  # how often they failed to rise
        self._origin: float | None = None
        self._last = -math.inf

    def read(self, stamp: float | None, expected: float) -> None:
        self.now = None
        if stamp is not None:
            if self._origin is None:
                self._origin = stamp - expected
            self.now = stamp - self._origin
            if self.now <= self._last:
                self.faults += 1
            self._last = self.now

    def restart(self, moment: float) -> None:
        """Makes this frame's time `moment`, and the later ones follow from it."""
        if self.now is not None and self._origin is not None:
            self._origin += self.now - moment
            self.now = moment
            self._last = moment


class Clock:
    """Gives times that start at 0 and always rise. They keep a file's uneven steps, but not its clock's jumps."""

    def __init__(self, stream: Any) -> None:
        container_format = stream.container.format
        self.counts_frames = bool(container_format.flags & _NO_TIMESTAMPS)  # a bare bitstream
        self._may_jump = bool(container_format.flags & _DISCONTINUOUS)
        self._is_avi = container_format.name == "avi"  # it stores no display times
        # For these two, the average is FFmpeg's default or counts empty frames.
        stated = stream.guessed_rate if self.counts_frames or self._is_avi else stream.average_rate
        self.rate = float(stated or stream.guessed_rate or DEFAULT_RATE)
        self._tick = float(stream.time_base)
        self._display = _Timestamps()
        self._decoding = _Timestamps()
        self._last: float | None = None

    def time_of(self, frame: Any) -> float:
        """Call it for each frame, in order."""
        period = 1 / self.rate
        expected = 0.0 if self._last is None else self._last + period
        self._display.read(self._seconds(frame.pts), expected)
        self._decoding.read(self._seconds(frame.dts), expected)
        # A bitstream with B-frames that was copied into a container has its display times out of order.
        scrambled = self._is_avi or self._display.faults > self._decoding.faults
        stamps = self._decoding if scrambled and self._decoding.now is not None else self._display
        moment = stamps.now
        is_made_up = self._is_avi and stamps is self._display
        if moment is None or is_made_up:
            moment = expected
        elif self._last is not None:
            step = moment - self._last
            went_back = step < -1.5 * period
            jumped_ahead = self._may_jump and step > _LONGEST_PAUSE + period
            if went_back or jumped_ahead:
                stamps.restart(expected)
                moment = expected
            moment = max(moment, self._last + min(_LEAST_STEP, period / 2))
        self._last = moment
        return moment

    def _seconds(self, stamp: int | None) -> float | None:
        return None if stamp is None or self.counts_frames else stamp * self._tick
