"""Finds the frames that FFmpeg steps over without a word, where a stretch of a file is unreadable."""

from typing import Any

from detrt.video.sources.asf import has_broken_packet

_MAX_OVERHEAD = 256  # bytes between two blocks of a whole file


def _frames_between(earlier: float, later: float, rate: float) -> int:
    return max(round((later - earlier) * rate) - 1, 0)


class MatroskaGaps:
    """A gap is a jump in the file together with one in time. Either alone is found in whole files."""

    def __init__(self, stream_index: int, rate: float) -> None:
        self._stream_index = stream_index
        self._rate = rate
        self._block: int | None = None  # the position of the last block
        self._end = 0  # and of its end
        self._skipped_bytes = False  # since our stream's last packet
        self._latest: float | None = None  # the latest time in our stream

    def frames_lost_before(self, packet: Any) -> int:
        """Call it for each packet of every stream. The count is at the nominal rate."""
        if packet.pos is None or packet.pts is None:
            return 0
        if packet.pos != self._block:  # laced packets share a block
            if self._block is not None and packet.pos > self._end + _MAX_OVERHEAD:
                self._skipped_bytes = True
            self._block = packet.pos
            self._end = packet.pos
        self._end += packet.size
        if packet.stream.index != self._stream_index:
            return 0
        moment = float(packet.pts * packet.time_base)
        lost = 0
        if self._latest is None:
            self._latest = moment
        elif self._skipped_bytes:
            lost = _frames_between(self._latest, moment, self._rate)
        self._latest = max(self._latest, moment)
        self._skipped_bytes = False
        return lost


class AsfGaps:
    """A gap is a jump in time across a broken data packet. Screen recordings have many jumps, and no such packet."""

    def __init__(self, stream_index: int, rate: float, path: str) -> None:
        self._stream_index = stream_index
        self._rate = rate
        self._path = path
        self._position = 0  # of our stream's last packet
        self._latest: float | None = None  # the latest time in our stream

    def frames_lost_before(self, packet: Any) -> int:
        """Call it for each packet of every stream. The count is at the nominal rate."""
        if packet.stream.index != self._stream_index or packet.pos is None or packet.dts is None:
            return 0
        moment = float(packet.dts * packet.time_base)
        if self._latest is None:
            self._latest = moment
        elif moment < self._latest:  # a hole took its time
            moment = self._latest + 1 / self._rate
        missing = _frames_between(self._latest, moment, self._rate)
        is_gap = missing > 0 and has_broken_packet(self._path, self._position, packet.pos)
        self._latest = moment
        self._position = packet.pos
        return missing if is_gap else 0


def gap_finder(stream: Any, rate: float, path: str) -> MatroskaGaps | AsfGaps | None:
    """The one for the stream's container, if that can hide gaps."""
    format_name = stream.container.format.name
    if format_name == "asf":
        return AsfGaps(stream.index, rate, path)
    has_transparency = "alpha_mode" in map(str.lower, stream.metadata)  # it lies between the packets, like a gap
    if "matroska" in format_name and not has_transparency:
        return MatroskaGaps(stream.index, rate)
    return None
