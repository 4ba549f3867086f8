"""Video files and animations: every frame, in order, as a player shows it."""

import itertools
from collections import Counter
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from detrt.core.detections import require_size
from detrt.core.errors import DetrtError
from detrt.video.capture.settings import SourceSettings, Thinner
from detrt.video.decoding.containers import is_cover, main_stream, open_input
from detrt.video.decoding.display import Display
from detrt.video.decoding.interlacing import deinterlaced
from detrt.video.frame import Frame
from detrt.video.sources.clips import Clip, clips_of
from detrt.video.sources.file_decoder import FileDecoder
from detrt.video.sources.images import animation, picture_kind, refuse_raw
from detrt.video.sources.losses import DamagedError, warn_once

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".ogv", ".mxf"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".dv", ".dav"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".y4m"),
}

_TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")  # FFmpeg would play these as a terminal shows them
_PACKETS_TO_TELL_STILLS = 300


def _has_video(container: Any) -> bool:
    moving = [stream for stream in container.streams.video if stream.codec_context and not is_cover(stream)]
    return bool(moving) and container.format.name not in _TEXT_FORMATS


def holds_video(path: str) -> bool:
    import av

    with suppress(av.FFmpegError), open_input(f"file:{path}") as container:
        return _has_video(container) and main_stream(container).codec_context.width > 0
    return False


def video_seconds(path: str) -> float:
    """As the file states it; 0 if it does not. Reading its frames says what is wrong with a bad one."""
    import av

    seconds = 0.0
    with suppress(av.FFmpegError, OSError):
        for clip in clips_of(path):
            with clip.open() as container:
                seconds += (container.duration or 0) / av.time_base
    return seconds


def _still_streams(clip: Clip) -> set[int]:
    """Cover art is not always marked as such."""
    import av

    packets: Counter[int] = Counter()
    with clip.open() as container:
        with suppress(av.FFmpegError):
            for packet in itertools.islice(container.demux(container.streams.video), _PACKETS_TO_TELL_STILLS):
                if packet.size:
                    packets[packet.stream.index] += 1
        return {stream.index for stream in container.streams.video if packets[stream.index] < 2}


def _choose_stream(container: Any, clip: Clip) -> Any:
    if not _has_video(container):
        raise DetrtError(f"{clip.name} holds no video.")
    streams = container.streams.video
    if len(streams) == 1:
        return streams[0]
    stills = _still_streams(clip)
    chosen = main_stream(container, stills)
    others = [
        f"stream {stream.index}" + (" (a still picture)" if stream.index in stills else "")
        for stream in streams
        if stream.index != chosen.index
    ]
    warn_once(
        f"{clip.path} has {len(streams)} video streams. "
        f"Reading stream {chosen.index}, and leaving out {', '.join(others)}. "
        "To read another, copy it out: ffmpeg -i FILE -map 0:NUMBER -c copy other.mkv"
    )
    return chosen


def _animation_frames(path: str, name: str, settings: SourceSettings) -> Generator[Frame, None, None]:
    thinner = Thinner(settings.fps)
    moment = 0.0
    for index, (image, seconds) in enumerate(animation(Path(path))):
        if thinner.keeps(moment):
            rate = settings.thinned_rate(1 / seconds)
            yield Frame(settings.adjust(image), name, index, moment, rate)
        moment += seconds


class _ClipReader:
    """Reads a file's clips in turn. Their frames' indices and times run on from one to the next."""

    def __init__(self, name: str, settings: SourceSettings) -> None:
        self._name = name
        self._settings = settings
        self._thinner = Thinner(settings.fps)
        self._next_index = 0
        self._next_time = 0.0

    def frames(self, clip: Clip) -> Generator[Frame, None, None]:
        import av

        try:
            with clip.open() as container:
                yield from self._decoded(container, clip)
        except av.FFmpegError as error:
            raise DetrtError(
                f"{clip.name} is not a video or image that can be read ({error.strerror}). "
                "Check that it plays elsewhere."
            ) from error

    def _decoded(self, container: Any, clip: Clip) -> Generator[Frame, None, None]:
        stream = _choose_stream(container, clip)
        require_size((stream.codec_context.width, stream.codec_context.height), clip.name)
        decoder = FileDecoder(container, stream, clip)
        display = Display(stream)
        rate = self._settings.thinned_rate(decoder.clock.rate)
        start = self._next_time
        tagged = (((start + moment, display.follow(frame)), frame) for moment, frame in decoder.frames())
        for index, (tag, frame) in enumerate(deinterlaced(tagged), self._next_index):
            moment, properties = tag
            self._next_index = index + 1
            self._next_time = moment + 1 / decoder.clock.rate
            if self._thinner.keeps(moment):
                image = np.ascontiguousarray(self._settings.adjust(display.show(frame, properties)))
                yield Frame(image, self._name, index, moment, rate)
        decoder.require_whole()


def video_frames(path: str, name: str, settings: SourceSettings) -> Generator[Frame, None, None]:
    """After the last frame, raises a DetrtError if the file was cut short, or a DamagedError if it has holes."""
    refuse_raw(path)
    if Path(path).suffix.lower() not in VIDEO_SUFFIXES and picture_kind(Path(path)):
        yield from _animation_frames(path, name, settings)
        return
    reader = _ClipReader(name, settings)
    problems: list[DetrtError] = []
    for clip in clips_of(path):
        try:
            yield from reader.frames(clip)
        except DetrtError as error:  # it costs none of the later clips
            problems.append(error)
    if len(problems) == 1:
        raise problems[0]
    if problems:
        only_holes = all(isinstance(problem, DamagedError) for problem in problems)
        kind = DamagedError if only_holes else DetrtError
        raise kind(f"{problems[0]} {len(problems) - 1} more of its clips cannot be read in full.")
