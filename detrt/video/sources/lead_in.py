"""Counts the frames that a recording loses because it starts in the middle of a stream."""

from typing import Any

from detrt.video.sources.losses import warn_once

_FRAMES_TO_WAIT = 32  # by then, every packet that is shown before the first frame has been read


class LeadIn:
    """The packets before the first key frame, and those after it that refer to frames before it.

    An open GOP has a few of the latter, and intra refresh a whole cycle.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self.before_key_frame = 0  # packets
        self.reached_key_frame = False
        self._key_frame_pts: int | None = None  # of the first
        self.lost = 0  # frames; known after `report`
        self._display_times: list[int] = []  # of the first packets
        self._last_dts: int | None = None
        self._collecting = True
        self._first_frame_pts: int | None = None
        self._frames = 0
        self._reported = False

    def add_packet(self, packet: Any) -> None:
        if packet.is_keyframe and not self.reached_key_frame:
            self.reached_key_frame = True
            self._key_frame_pts = packet.pts
        if not self.reached_key_frame:
            self.before_key_frame += 1
        if not self._collecting:
            return
        if packet.dts is not None:
            if self._last_dts is not None and packet.dts < self._last_dts:  # another clip was joined on
                self._collecting = False
                return
            self._last_dts = packet.dts
        if packet.pts is not None and not packet.is_discard:
            self._display_times.append(packet.pts)

    def add_frame(self, frame: Any) -> None:
        if not self._frames:
            self._first_frame_pts = frame.pts
        self._frames += 1
        if self._frames == _FRAMES_TO_WAIT:
            self.report()

    def includes(self, frame: Any) -> bool:
        """Whether it comes before the first key frame. The decoder then makes up what it refers to."""
        if not self.reached_key_frame:
            return True
        if frame.pts is None or self._key_frame_pts is None:
            return False
        return self._frames <= self.before_key_frame and bool(frame.pts < self._key_frame_pts)

    def report(self) -> None:
        """Warns, if there is a lead-in. Only the first call counts."""
        if self._reported:
            return
        self._reported = True
        self._collecting = False
        if self._first_frame_pts is None:
            self.lost = self.before_key_frame
        else:
            self.lost = len([pts for pts in self._display_times if pts < self._first_frame_pts])
        where = "between key frames" if self.before_key_frame else "in the middle of a stream"
        start = f"{self._name} starts {where}, so its first"
        if self.lost:
            warn_once(f"{start} {self.lost} frame(s) cannot be decoded, and are left out.")
        elif self.before_key_frame:
            warn_once(f"{start} {self.before_key_frame} frame(s) may be garbled.")
