"""Finds the frames that FFmpeg steps over without a word, where a stretch of a Matroska file is unreadable."""

from typing import Any

_MAX_OVERHEAD = 256  # bytes between two blocks of a whole file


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
            lost = max(round((moment - self._latest) * self._rate) - 1, 0)
        self._latest = max(self._latest, moment)
        self._skipped_bytes = False
        return lost
