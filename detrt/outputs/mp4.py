"""H.264 in fragments of a second, each of which plays without the file's end."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cv2
import numpy as np

from detrt.core.canvas import Size
from detrt.core.detections import Image, size_of
from detrt.core.errors import DetrtError
from detrt.core.files import atomic
from detrt.outputs.encoders import TICK, X264, Encoder, EncoderMaker, FfmpegEncoder, VideoSpec, hardware_encoder
from detrt.outputs.formats import Format
from detrt.outputs.overlay import annotated
from detrt.runtime.pipeline import Result
from detrt.video.capture.settings import fit_within
from detrt.video.sources import Frame, Source

log = logging.getLogger(__name__)

TAGS = {"comment": "detrt"}  # the metadata that marks an MP4 as one that detrt wrote

_LONGEST_FRAME = round(3600 / TICK)  # a frame's length must fit 32 bits
_KEY_SECONDS = 5  # between key frames, at most
_FRAGMENT_SECONDS = 1
# With no trailer, the muxer keeps no index of the fragments, which would grow for as long as the recording.
_MUXER = {
    "movflags": "empty_moov+default_base_moof+skip_trailer",
    "frag_duration": str(_FRAGMENT_SECONDS * 10**6),
    "flush_packets": "1",
}

_unreliable: set[str] = set()  # hardware encoders that hung, or failed within a file


def _padded_to(image: Image, size: Size) -> Image:
    """An odd side gains a pixel, as 4:2:0 colour needs. After a change of resolution, black fills the rest."""
    width, height = size
    border = cv2.BORDER_REPLICATE
    has_that_resolution = width - image.shape[1] in (0, 1) and height - image.shape[0] in (0, 1)
    if not has_that_resolution:
        image = fit_within(image, size)
        border = cv2.BORDER_CONSTANT
    right = width - image.shape[1]
    bottom = height - image.shape[0]
    return cv2.copyMakeBorder(image, 0, bottom, 0, right, border) if right or bottom else image


class Mp4(Format):
    """Timed by the frames' own timestamps, so that dropped frames do not speed it up."""

    drawn = True

    def __init__(self, append: Callable[[bytes], None]) -> None:
        super().__init__(append)
        self._container: Any = None
        self._muxed: list[bytes] = []
        self.hardware = ""  # the encoder's name, unless it is x264
        self._tick = 0  # of the last frame
        self._key_time = 0.0  # of the last key frame that was asked for

    def write(self, result: Result, source: Source) -> None:
        self.add(annotated(result), result.frame, result.status.live, source.settings.hardware)

    def add(self, image: Image, frame: Frame, live: bool, hardware: bool) -> None:
        """Shows `image` at the time of `frame`."""
        if self._container is None:
            width, height = size_of(image)
            self._size = width + width % 2, height + height % 2
            self._start = frame.time
        self._picture = cv2.cvtColor(_padded_to(image, self._size), cv2.COLOR_BGR2YUV_I420)
        if self._container is None:
            spec = VideoSpec(self._size, Fraction(frame.rate).limit_denominator(1001), live)
            self._begin(spec, hardware)
            return
        moment = frame.time - self._start
        key = moment >= self._key_time + _KEY_SECONDS  # encoders count frames, and a slow detector gives them few
        if key:
            self._key_time = moment
        ticks = max(round(moment / TICK) - self._tick, 1)
        if ticks > _LONGEST_FRAME:  # the rest of the pause is cut out
            self._start += float((ticks - _LONGEST_FRAME) * TICK)
            ticks = _LONGEST_FRAME
        self._show(ticks, key)

    def flush(self) -> None:
        """Only a later frame ends a fragment, so the last one is shown once more."""
        self._show(round(_FRAGMENT_SECONDS / TICK), key=False)

    def finish(self) -> None:
        if self._container is not None:
            with self._encoding(), self._container:
                self._encoder.finish()

    def _begin(self, spec: VideoSpec, hardware: bool) -> None:
        """Gives the first frame to the hardware, and if that refuses it, to x264."""
        import av

        candidate = hardware_encoder(spec) if hardware else None
        if candidate and candidate.name not in _unreliable:
            try:
                self._open(candidate.make, spec)
            except (av.FFmpegError, OSError, ValueError) as error:
                log.debug("%s does not take this video, so x264 encodes it: %s", candidate.name, error)
                if isinstance(error, TimeoutError):
                    _unreliable.add(candidate.name)
            else:
                self.hardware = candidate.name
                self._append_muxed()
                return
        with self._encoding():
            self._open(partial(FfmpegEncoder, X264), spec)

    def _open(self, make_encoder: EncoderMaker, spec: VideoSpec) -> None:
        import av

        muxed: list[bytes] = []
        sink = SimpleNamespace(write=lambda data: muxed.append(bytes(data)))
        container = av.open(sink, "w", format="mp4", options=_MUXER)
        container.metadata.update(TAGS)
        with ExitStack() as on_failure:  # PyAV 14 crashes if it is left to the garbage collector
            on_failure.callback(container.close)
            self._encoder: Encoder = make_encoder(container, spec)
            self._encoder.encode(self._picture, 0, key=True)
            on_failure.pop_all()
        self._container = container
        self._muxed = muxed

    def _show(self, ticks_later: int, key: bool) -> None:
        self._tick += ticks_later
        with self._encoding():
            self._encoder.encode(self._picture, self._tick, key)

    @contextmanager
    def _encoding(self) -> Iterator[None]:
        """Explains the encoder's errors, and appends what it made."""
        import av

        try:
            yield
        except (av.FFmpegError, OSError) as error:
            cause = error.strerror or error
            if self.hardware:
                _unreliable.add(self.hardware)
                raise DetrtError(f"{self.hardware} failed ({cause}). --no-hardware encodes on the CPU.") from error
            size = f"{self._size[0]}x{self._size[1]}"
            raise DetrtError(f"Cannot encode {size} video ({cause}). Shrink it with --resolution.") from error
        self._append_muxed()

    def _append_muxed(self) -> None:
        data = b"".join(self._muxed)
        self._muxed.clear()
        self.append(data)


def working_hardware() -> str:
    """The name of the hardware encoder, if there is one and it takes a frame."""
    video = Mp4(lambda data: None)
    black = np.zeros((480, 640, 3), np.uint8)
    video.add(black, Frame(black, "", 0, 0.0), live=True, hardware=True)
    video.finish()
    return video.hardware


def defragment(path: Path) -> None:
    """Rewrites a finished file with its index first, which lets a player on the web seek at once."""
    import av

    with (
        atomic(path) as draft,
        av.open(f"file:{path}") as fragments,
        av.open(f"file:{draft}", "w", format="mp4", options={"movflags": "+faststart"}) as whole,
    ):
        whole.metadata.update(TAGS)
        recorded = fragments.streams.video[0]
        stream = whole.add_stream_from_template(recorded, opaque=True)  # or an encoder writes the header
        second = round(1 / recorded.time_base)
        for packet in fragments.demux():
            if packet.size:
                # PyAV 14 reads no durations from fragments, and a last frame that has none is never shown.
                packet.duration = packet.duration or min(max(recorded.duration - packet.pts, 1), second)
                packet.stream = stream
                whole.mux(packet)
