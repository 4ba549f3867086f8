"""H.264 in fragments of a second, each of which plays without the file's end."""

from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cv2

from detrt.canvas import Size
from detrt.detections import Image, size_of
from detrt.errors import DetrtError
from detrt.files import atomic
from detrt.runtime.capture.settings import fit_within
from detrt.runtime.outputs.formats import Format
from detrt.runtime.results import Result
from detrt.runtime.sources import Source

TAGS = {"comment": "detrt"}  # the metadata that marks an MP4 as one that detrt wrote

_TICK = Fraction(1, 90_000)
_KEY_SECONDS, _FRAGMENT_SECONDS = 5, 1
# With no trailer, the muxer keeps no index of the fragments, which would grow for as long as the recording.
_MUXER = {
    "movflags": "empty_moov+default_base_moof+skip_trailer",
    "frag_duration": str(_FRAGMENT_SECONDS * 10**6),
    "flush_packets": "1",
}
# Without B-frames, frames are stored in the order shown and uneven timing survives.
_ENCODER = {"bf": "0", "colorspace": "smpte170m", "preset": "veryfast", "crf": "20"}
_LIVE_ENCODER = {"preset": "superfast", "crf": "23", "tune": "zerolatency"}  # holds back no frame for a kill to lose


def _filling(image: Image, size: Size) -> Image:
    """An odd side gains a pixel, as 4:2:0 colour needs. After a change of resolution, black fills the rest."""
    border = cv2.BORDER_REPLICATE
    if not (0 <= size[0] - image.shape[1] <= 1 and 0 <= size[1] - image.shape[0] <= 1):
        image, border = fit_within(image, size), cv2.BORDER_CONSTANT
    right, bottom = size[0] - image.shape[1], size[1] - image.shape[0]
    return cv2.copyMakeBorder(image, 0, bottom, 0, right, border) if right or bottom else image


class Mp4(Format):
    """Timed by the frames' own timestamps, so that dropped frames do not speed it up."""

    drawn = True

    def __init__(self, append: Callable[[bytes], None]) -> None:
        super().__init__(append)
        self._container: Any = None
        self._muxed: list[bytes] = []
        self._tick, self._keyed = -1, 0.0

    def _open(self, result: Result) -> None:
        import av

        sink = SimpleNamespace(write=lambda data, muxed=self._muxed: muxed.append(bytes(data)))
        self._container = av.open(sink, "w", format="mp4", options=_MUXER)
        self._container.metadata.update(TAGS)
        options = _ENCODER | _LIVE_ENCODER if result.status.live else _ENCODER
        self._stream = self._container.add_stream(
            "libx264", Fraction(result.frame.rate).limit_denominator(1001), options
        )
        (width, height), encoder = size_of(result.frame.image), self._stream.codec_context
        self._size, self._start = (width + width % 2, height + height % 2), result.frame.time
        encoder.width, encoder.height, encoder.time_base = *self._size, _TICK

    def write(self, result: Result, source: Source) -> None:
        import av

        if self._container is None:
            self._open(result)
        image = _filling(result.picture(), self._size)
        picture = av.VideoFrame.from_ndarray(cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420), format="yuv420p")
        moment, picture.time_base = result.frame.time - self._start, _TICK
        picture.pts = self._tick = max(round(moment / _TICK), self._tick + 1)
        if moment >= self._keyed + _KEY_SECONDS:  # x264 counts frames, and a slow detector gives it few
            picture.pict_type, self._keyed = av.video.frame.PictureType.I, moment
        self._encode(picture)
        self._picture = picture

    def flush(self) -> None:
        """Only a later frame ends a fragment, so the last one is shown once more."""
        self._picture.pts = self._tick = self._tick + round(_FRAGMENT_SECONDS / _TICK)
        self._encode(self._picture)

    def finish(self) -> None:
        if self._container is not None:
            self._encode(None)

    def _encode(self, picture: Any) -> None:
        import av

        try:
            self._container.mux(self._stream.encode(picture))
            if picture is None:
                self._container.close()
        except av.FFmpegError as error:
            size = f"{self._size[0]}x{self._size[1]}"
            raise DetrtError(f"Cannot encode {size} video ({error.strerror}). Shrink it with --resolution.") from error
        data = b"".join(self._muxed)
        self._muxed.clear()
        self.append(data)


def defragment(path: Path) -> None:
    """Rewrites a finished file with its index first, which lets a player on the web seek at once."""
    import av

    with (
        atomic(path) as draft,
        av.open(f"file:{path}") as fragments,
        av.open(f"file:{draft}", "w", format="mp4", options={"movflags": "+faststart"}) as whole,
    ):
        whole.metadata.update(TAGS)
        stream = whole.add_stream_from_template(
            fragments.streams.video[0], opaque=True
        )  # or an encoder writes the header
        for packet in fragments.demux():
            if packet.size:
                packet.stream = stream
                whole.mux(packet)
