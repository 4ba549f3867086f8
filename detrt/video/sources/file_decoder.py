"""Decodes a video file's stream past any damage, and says what was lost."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from detrt.core.errors import DetrtError
from detrt.video.sources.clips import Clip
from detrt.video.sources.clock import Clock
from detrt.video.sources.gaps import gap_finder
from detrt.video.sources.lead_in import LeadIn
from detrt.video.sources.losses import DamagedError, warn_once

_MAX_UNREADABLE_IN_A_ROW = 1000
_MAX_KEPT_PACKETS = 600
_UNKNOWN_AVI_LENGTH = 1 << 30  # what a writer states when it cannot go back
# Unless it is interlaced. In other codecs, a packet may hold a hidden frame or none.
_CODECS_WITH_A_FRAME_PER_PACKET = ("h264", "hevc", "mpeg1video", "mpeg2video")


class FileDecoder:
    """One pass over a clip's stream, which goes on after damage and keeps count of it."""

    def __init__(self, container: Any, stream: Any, clip: Clip) -> None:
        self._container = container
        self._stream = stream
        self._clip = clip
        self._name = clip.name
        self.clock = Clock(stream)
        stream.codec_context.thread_type = "AUTO"
        self._lead_in = LeadIn(clip.name)
        self._gaps = gap_finder(stream, self.clock.rate, clip.path)

        self._kept: deque[Any] = deque(maxlen=_MAX_KEPT_PACKETS)  # packets, from the last decoded key frame's on
        self._whole_packets = 0
        self._shown_packets = 0  # those that no edit list hides
        self._expected_frames = 0  # from the first key frame on
        self._latest_time = 0.0  # in any stream

        self._frames = 0
        self._last_pts: int | None = None
        self._last_time = 0.0
        self._interlaced = False

        self._errors = 0
        self._concealed_frames = 0  # in which the decoder covered up a hole
        self._first_damage_time: float | None = None

    def frames(self) -> Iterator[tuple[float, Any]]:
        """Each frame's time in seconds, and the frame."""
        for packet in self._packets():
            for frame in self._decode(packet):
                self._count_frame(frame)
                yield self._last_time, frame

    def require_whole(self) -> None:
        """Call it after the last frame. Raises if the file is cut short or damaged, and warns of other losses."""
        if not self._frames:
            raise DetrtError(f"{self._name} holds no frames that can be decoded. Check that it plays elsewhere.")
        self._lead_in.report()
        if missing := self._seconds_cut_off():
            raise DetrtError(f"{self._name} is truncated: it ends {missing:.1f} s early, after {self._frames} frames.")
        skipped = self._skipped_in_avi()
        if self._first_damage_time is not None or skipped:
            lost = max(self._errors, self._expected_frames - self._frames) + skipped
            where = "" if self._first_damage_time is None else f", first near {self._first_damage_time:.1f} s"
            raise DamagedError(
                f"{self._name} is damaged{where}: {lost} frame(s) are left out, and {self._concealed_frames} "
                f"of the {self._frames} that were read have holes. Copy it again if you can."
            )
        if shortfall := self._unexplained_shortfall():
            warn_once(f"{self._name} has {shortfall} frame(s) that refer to missing ones, and are left out.")

    def _packets(self) -> Iterator[Any]:
        """Those of our stream. The last is empty, and drains the decoder."""
        import av

        unreadable = 0
        while unreadable < _MAX_UNREADABLE_IN_A_ROW:
            try:
                for packet in self._container.demux():
                    unreadable = 0
                    self._follow_container(packet)
                    if packet.stream.index != self._stream.index:
                        continue
                    packet = self._clip.shown(packet)
                    if packet.size:
                        self._count_packet(packet)
                    yield packet
                return
            except av.InvalidDataError:
                self._note_damage(errors=0 if unreadable else 1)  # a stretch counts once
                unreadable += 1
        raise DetrtError(f"{self._name} is damaged after frame {self._frames}. Check that it plays elsewhere.")

    def _follow_container(self, packet: Any) -> None:
        """Is given the packets of every stream."""
        if packet.pts is not None:
            end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
            self._latest_time = max(self._latest_time, end)
        lost = self._gaps.frames_lost_before(packet) if self._gaps else 0
        if lost:
            self._expected_frames += lost
            self._note_damage(errors=lost)

    def _count_packet(self, packet: Any) -> None:
        if self.clock.counts_frames:  # then nothing else tells the packets apart
            packet.pts = self._shown_packets
        self._kept.append(packet)
        self._lead_in.add_packet(packet)
        if not packet.is_corrupt:
            self._whole_packets += 1
        if not packet.is_discard:
            self._shown_packets += 1
            if self._lead_in.reached_key_frame:
                self._expected_frames += 1

    def _decode(self, packet: Any) -> Iterator[Any]:
        import av

        try:
            yield from packet.decode()
        except av.FFmpegError:
            in_lead_in = self._lead_in.before_key_frame and not self._frames
            if not in_lead_in:
                self._note_damage(errors=1)
        is_drained = not packet.size
        if is_drained and self._frames < self._expected_frames:
            yield from self._last_frames()

    def _last_frames(self) -> Iterator[Any]:
        """An error as the decoder's threads are drained loses all that they hold, so the end is decoded again."""
        import av

        with self._clip.open() as container:
            decoder = container.streams[self._stream.index].codec_context
            decoder.thread_type = "SLICE"
            is_new = not self._frames
            for packet in [*self._kept, None]:
                try:
                    frames = decoder.decode(packet)
                except av.FFmpegError:
                    if not self._lead_in.before_key_frame:
                        self._note_damage(errors=0 if self._errors else 1)  # the first pass may have counted it
                    continue
                for frame in frames:
                    if is_new:
                        yield frame
                    is_new = is_new or frame.pts == self._last_pts

    def _count_frame(self, frame: Any) -> None:
        if frame.key_frame:
            self._forget_packets_before(frame)
        self._lead_in.add_frame(frame)
        self._frames += 1
        self._last_pts = frame.pts
        self._last_time = self.clock.time_of(frame)
        self._interlaced |= frame.interlaced_frame
        if frame.is_corrupt and not self._lead_in.includes(frame):
            self._concealed_frames += 1
            self._note_damage(errors=0)

    def _forget_packets_before(self, key_frame: Any) -> None:
        position = next((index for index, packet in enumerate(self._kept) if packet.pts == key_frame.pts), 0)
        for _ in range(position):
            self._kept.popleft()

    def _note_damage(self, errors: int) -> None:
        self._errors += errors
        if self._first_damage_time is None:
            self._first_damage_time = self._last_time

    def _seconds_cut_off(self) -> float:
        """A file that was cut short often just ends. Only these formats state their length reliably."""
        import av

        stream = self._stream
        format_name = self._container.format.name
        period = 1 / self.clock.rate
        missing = (self._container.duration or 0) / av.time_base - self._latest_time
        if "mp4" in format_name:  # one that was trimmed on purpose also lacks packets, but lasts as long as it says
            is_cut = self._whole_packets < stream.frames and missing > period / 2
        elif format_name == "avi":  # FFmpeg scales the duration down if the file is smaller than its header says
            missing = float(stream.frames * stream.time_base) - self._last_time - period
            is_cut = (stream.duration or 0) < stream.frames < _UNKNOWN_AVI_LENGTH and missing > period / 2
        else:
            is_cut = "matroska" in format_name and missing > 0.5 + 2 * period
        return missing if is_cut else 0.0

    def _skipped_in_avi(self) -> int:
        """The frames that its index lists and FFmpeg did not find. PyAV 14 does not give the index."""
        if self._container.format.name != "avi":
            return 0
        listed = len(getattr(self._stream, "index_entries", ()))
        return max(listed - self._lead_in.before_key_frame - self._expected_frames, 0)

    def _unexplained_shortfall(self) -> int:
        """The frames that the decoder dropped with no error, other than at the start."""
        if self._interlaced or self._stream.codec_context.name not in _CODECS_WITH_A_FRAME_PER_PACKET:
            return 0
        return max(self._shown_packets - self._lead_in.lost - self._frames, 0)
