"""H.264 encoders: the machine's own where it has one, and x264. None makes B-frames, so uneven timing survives."""

import io
import re
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from detrt.core.canvas import Size
from detrt.core.detections import Image
from detrt.cuda.machine import has_nvidia_gpu, is_jetson
from detrt.video.capture.gstreamer import headless_environment

TICK = Fraction(1, 90_000)

# OpenCV's I420 has BT.601's matrix. Left unsaid, a player would take BT.709's for a large picture.
_COLOURS = {"colorspace": 6, "color_primaries": 1, "color_trc": 1, "color_range": 1}

_JETSON_DEVICES = Path("/dev/v4l2-nvenc"), Path("/dev/nvhost-msenc")  # an Orin Nano has no encoder
_JETSON_SECONDS = 5  # for a frame, after which the encoder counts as broken
_JETSON_BITS_PER_PIXEL = 0.12
_JETSON_KEY_INTERVAL = 30  # frames
_IDR_SLICE = re.compile(b"\0\0\1[\x25\x45\x65]")


@dataclass(frozen=True)
class VideoSpec:
    """What is to be encoded."""

    size: Size  # both sides even
    rate: Fraction  # nominal
    live: bool  # the encoder then holds no frame back, so a kill loses none

    @property
    def ticks_per_frame(self) -> int:
        return round(1 / (self.rate * TICK))


class Encoder(Protocol):
    """Writes one stream into the container that it was made with. Fails with an FFmpegError or an OSError."""

    def encode(self, i420: Image, tick: int, key: bool) -> None: ...

    def finish(self) -> None: ...


@dataclass(frozen=True)
class CodecSettings:
    name: str  # FFmpeg's
    options: dict[str, str]
    live_options: dict[str, str]


X264 = CodecSettings(
    "libx264",
    {"bf": "0", "preset": "veryfast", "crf": "20"},
    {"preset": "superfast", "crf": "23", "tune": "zerolatency"},
)
NVENC = CodecSettings(
    "h264_nvenc",
    {"bf": "0", "preset": "p4", "rc": "vbr", "cq": "23", "b": "0", "forced-idr": "1"},
    {"cq": "26", "tune": "ll", "delay": "0", "zerolatency": "1"},
)


def _tag_colours(stream: Any) -> None:
    for name, value in _COLOURS.items():
        setattr(stream.codec_context, name, value)


class FfmpegEncoder:
    """x264 or NVENC, through PyAV."""

    def __init__(self, settings: CodecSettings, container: Any, spec: VideoSpec) -> None:
        options = settings.options | settings.live_options if spec.live else dict(settings.options)
        self._container = container
        self._stream = container.add_stream(settings.name, spec.rate, options)
        self._duration = spec.ticks_per_frame
        codec = self._stream.codec_context
        codec.width, codec.height = spec.size
        codec.time_base = TICK
        _tag_colours(self._stream)

    def encode(self, i420: Image, tick: int, key: bool) -> None:
        import av

        picture = av.VideoFrame.from_ndarray(i420, format="yuv420p")
        picture.pts = tick
        picture.time_base = TICK
        if key:
            picture.pict_type = av.video.frame.PictureType.I
        self._mux(picture)

    def finish(self) -> None:
        self._mux(None)

    def _mux(self, picture: Any) -> None:
        for packet in self._stream.encode(picture):
            packet.duration = self._duration  # with none, players pass over the last frame
            self._container.mux(packet)


def jetson_pipeline(spec: VideoSpec, descriptor: int) -> str:
    """Takes bare I420 frames from `descriptor`, and answers each with its H.264, as a MIME part."""
    width, height = spec.size
    rate = f"{spec.rate.numerator}/{spec.rate.denominator}"
    bitrate = round(_JETSON_BITS_PER_PIXEL * width * height * spec.rate)
    elements = [
        f"fdsrc fd={descriptor} blocksize={1 << 18}",
        f"rawvideoparse format=i420 width={width} height={height} framerate={rate}",
        "nvvidconv",
        "video/x-raw(memory:NVMM),format=NV12",
        f"nvv4l2h264enc bitrate={bitrate} iframeinterval={_JETSON_KEY_INTERVAL} idrinterval={_JETSON_KEY_INTERVAL}",
        "video/x-h264,stream-format=byte-stream",
        "multipartmux",
        f"fdsink fd={descriptor} sync=false",
    ]
    return " ! ".join(elements)


class JetsonEncoder:
    """FFmpeg cannot reach a Jetson's encoder, so GStreamer does, in a process that ends when its socket closes."""

    def __init__(self, container: Any, spec: VideoSpec) -> None:
        self._container = container
        self._stream: Any = None
        self._duration = spec.ticks_per_frame
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(_JETSON_SECONDS)
        self._answers = self._channel.makefile("rb")
        with theirs:
            self._child = subprocess.Popen(
                ["gst-launch-1.0", "--quiet", *jetson_pipeline(spec, theirs.fileno()).split()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=headless_environment(),
                start_new_session=True,  # Ctrl-C is for us
            )

    def encode(self, i420: Image, tick: int, key: bool) -> None:
        """A key frame cannot be asked for, so they come by count."""
        import av

        try:
            self._channel.sendall(i420.data)
            data = self._next_part()
        except OSError:
            self.finish()
            raise
        if self._stream is None:
            with av.open(io.BytesIO(data), format="h264") as first:
                self._stream = self._container.add_stream_from_template(first.streams.video[0], opaque=True)
            _tag_colours(self._stream)
        packet = av.Packet(data)
        packet.stream = self._stream
        packet.time_base = TICK
        packet.pts = tick
        packet.dts = tick
        packet.duration = self._duration
        packet.is_keyframe = bool(_IDR_SLICE.search(data))
        self._container.mux(packet)

    def _next_part(self) -> bytes:
        while line := self._answers.readline():
            if line.startswith(b"Content-Length:"):
                length = int(line.partition(b":")[2])
                self._answers.readline()
                data = self._answers.read(length)
                if len(data) == length:
                    return data
        raise OSError("GStreamer's encoder ended")

    def finish(self) -> None:
        self._answers.close()
        self._channel.close()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(1)
        self._child.kill()


EncoderMaker = Callable[[Any, VideoSpec], Encoder]


class HardwareEncoder(NamedTuple):
    name: str
    make: EncoderMaker


def hardware_encoder(spec: VideoSpec) -> HardwareEncoder | None:
    """The encoder that this machine may have. Only a frame can show that it works."""
    import av

    if is_jetson():
        packed = spec.size[0] % 8 == 0  # GStreamer expects the rows of other widths to be padded
        present = any(device.exists() for device in _JETSON_DEVICES)
        return HardwareEncoder("nvv4l2h264enc", JetsonEncoder) if present and packed else None
    if has_nvidia_gpu() and NVENC.name in av.codecs_available:
        return HardwareEncoder(NVENC.name, partial(FfmpegEncoder, NVENC))
    return None
