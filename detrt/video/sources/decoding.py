"""Decodes a video file's stream past any damage, and says what was lost."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from detrt.core.errors import DetrtError
from detrt.video.capture.ffmpeg import open_input
from detrt.video.sources.clock import Clock
from detrt.video.sources.gaps import MatroskaGaps
from detrt.video.sources.losses import DamagedError, warn_once

_MAX_UNREADABLE_IN_A_ROW = 1000
_MAX_KEPT_PACKETS = 600
_UNKNOWN_AVI_LENGTH = 1 << 30  # what a writer states when it cannot go back


def _may_hide_gaps(container: Any, stream: Any) -> bool:
    """Transparency lies between the packets, and would look like a leap."""
    return "matroska" in container.format.name and "alpha_mode" not in map(str.lower, stream.metadata)


class Decoding:
    """One pass over a file's stream, which goes on after damage and keeps count of it."""

    def __init__(self, container: Any, stream: Any, path: str) -> None:
        self._container = container
        self._stream = stream
        self._path = path
        self.clock = Clock(stream)
        stream.codec_context.thread_type = "AUTO"
        self._kept: deque[Any] = deque(maxlen=_MAX_KEPT_PACKETS)  # from that of the last key frame to come out
        self._last_pts: int | None = None
        self._frames = 0
        self._moment = 0.0  # of the last frame
        self._whole_packets = 0
        self._reached = 0.0  # the latest time in any stream
        self._lead_in = 0  # packets before the first key frame
        self._keyed = False
        self._expected = 0  # packets that should each give a frame
        self._errors = 0
        self._gaps = MatroskaGaps(stream.index, self.clock.rate) if _may_hide_gaps(container, stream) else None
        self._patched = 0  # frames in which the decoder covered up a hole
        self._first_damage: float | None = None

    def frames(self) -> Iterator[tuple[float, Any]]:
        """Each with its time."""
        for packet in self._packets():
            for frame in self._decode(packet):
                if not self._frames and self._lead_in and frame.key_frame:
                    warn_once(f"{self._path} starts {self._lead_in} frame(s) before its first key frame; left out.")
                if frame.key_frame:
                    self._forget_packets_before(frame)
                self._frames += 1
                self._last_pts = frame.pts
                self._moment = self.clock.time_of(frame)
                if frame.is_corrupt:
                    self._note_damage(patched=1)
                yield self._moment, frame

    def _decode(self, packet: Any) -> Iterator[Any]:
        import av

        try:
            yield from packet.decode()
        except av.FFmpegError:
            if self._frames or not self._lead_in:
                self._note_damage(errors=1)
        if not packet.size and self._frames < self._expected:
            yield from self._last_frames()

    def _forget_packets_before(self, key_frame: Any) -> None:
        for _ in range(next((at for at, kept in enumerate(self._kept) if kept.pts == key_frame.pts), 0)):
            self._kept.popleft()

    def _last_frames(self) -> Iterator[Any]:
        """An error as the decoder's threads are emptied loses all that they hold, so the end is decoded again."""
        import av

        with open_input(f"file:{self._path}") as container:
            decoder = container.streams[self._stream.index].codec_context
            decoder.thread_type = "SLICE"
            is_new = not self._frames
            for packet in [*self._kept, None]:
                try:
                    frames = decoder.decode(packet)
                except av.FFmpegError:
                    if self._keyed and not self._lead_in:
                        self._note_damage(errors=int(not self._errors))
                    continue
                for frame in frames:
                    if is_new:
                        yield frame
                    is_new = is_new or frame.pts == self._last_pts

    def _packets(self) -> Iterator[Any]:
        import av

        unreadable = 0
        while unreadable < _MAX_UNREADABLE_IN_A_ROW:
            try:
                for packet in self._container.demux():
                    unreadable = 0
                    if packet.pts is not None:
                        end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                        self._reached = max(self._reached, end)
                    if self._gaps and (lost := self._gaps.frames_lost_before(packet)):
                        self._expected += lost
                        self._note_damage(errors=lost)
                    if packet.stream.index == self._stream.index:
                        self._count(packet)
                        yield packet
                return
            except av.InvalidDataError:
                self._note_damage(errors=int(not unreadable))
                unreadable += 1
        raise DetrtError(f"{self._path} is damaged after frame {self._frames}. Check that it plays elsewhere.")

    def _count(self, packet: Any) -> None:
        if packet.size:
            if self.clock.counts_frames:  # then nothing else tells the packets apart
                packet.pts = self._expected
            self._kept.append(packet)
            self._whole_packets += not packet.is_corrupt
            self._keyed |= packet.is_keyframe
            self._lead_in += not self._keyed
            self._expected += self._keyed and not packet.is_discard

    def _note_damage(self, errors: int = 0, patched: int = 0) -> None:
        self._errors += errors
        self._patched += patched
        if self._first_damage is None:
            self._first_damage = self._moment

    def _seconds_cut_off(self) -> float:
        """A file that was cut short often just ends. Only these formats state their length reliably."""
        import av

        stream, name, period = self._stream, self._container.format.name, 1 / self.clock.rate
        missing = (self._container.duration or 0) / av.time_base - self._reached
        if "mp4" in name:  # one that was trimmed on purpose also lacks packets, but lasts as long as it says
            cut = self._whole_packets < stream.frames and missing > period / 2
        elif name == "avi":  # FFmpeg scales the duration down if the file is smaller than its header says
            missing = float(stream.frames * stream.time_base) - self._moment - period
            cut = (stream.duration or 0) < stream.frames < _UNKNOWN_AVI_LENGTH and missing > period / 2
        else:
            cut = "matroska" in name and missing > 0.5 + 2 * period
        return missing if cut else 0.0

    def _skipped_in_avi(self) -> int:
        """The frames that its index lists and FFmpeg did not find. PyAV 14 does not give the index."""
        listed = getattr(self._stream, "index_entries", ()) if self._container.format.name == "avi" else ()
        return max(len(listed) - self._lead_in - self._expected, 0)

    def require_whole(self) -> None:
        if not self._frames:
            raise DetrtError(f"{self._path} holds no frames that can be decoded. Check that it plays elsewhere.")
        if missing := self._seconds_cut_off():
            raise DetrtError(f"{self._path} is truncated: it ends {missing:.1f} s early, after {self._frames} frames.")
        skipped = self._skipped_in_avi()
        if self._first_damage is not None or skipped:
            lost = max(self._errors, self._expected - self._frames) + skipped
            where = "" if self._first_damage is None else f", first near {self._first_damage:.1f} s"
            raise DamagedError(
                f"{self._path} is damaged{where}: {lost} frame(s) are left out, "
                f"and {self._patched} of the {self._frames} that were read have holes. Copy it again if you can."
            )
