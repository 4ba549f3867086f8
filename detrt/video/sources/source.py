"""One source: what kind its address names, and how it is read."""

import logging
import os
import re
import threading
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

from detrt.core.canvas import Size
from detrt.core.detections import size_of
from detrt.core.errors import DetrtError
from detrt.core.files import require_file
from detrt.cuda.machine import has_nvidia_gpu, is_jetson
from detrt.video.capture import gstreamer
from detrt.video.capture.devices import lasting_name
from detrt.video.capture.job import CaptureJob
from detrt.video.capture.passwords import has_secret, split_url
from detrt.video.capture.process import CapturedFrame, capture
from detrt.video.capture.settings import SourceSettings
from detrt.video.frame import Frame
from detrt.video.sources.images import decode_still
from detrt.video.sources.losses import DamagedError, warn_once
from detrt.video.sources.media import MediaKind, media_kind
from detrt.video.sources.video import video_frames

log = logging.getLogger(__name__)

Kind = Literal["image", "video", "camera", "csi", "stream", "pipeline"]

_SCHEMES = ("rtsp", "rtsps", "http", "https")
_PIPELINE = re.compile(r"\s*([a-z][a-z0-9_]*)(?:\s.*!|!)\s*[a-z].*", re.DOTALL)
_DEFAULT_SETTINGS = SourceSettings()
LAST_CAMERA = 1023


def _slug(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text).strip("._")[:60] or "source"


def is_camera_index(text: str) -> bool:
    """Whether `text` is a number that means a camera. If a file has that name too, the camera must be attached."""
    if not (text.isascii() and text.isdecimal()):
        return False
    if not os.path.exists(text):  # noqa: PTH110 (Path's raises on a long name)
        return True
    if attached := Path(f"/dev/video{text}").exists():
        warn_once(f"{text} is taken for the camera. For the folder or file of that name, write ./{text}")
    return attached


@dataclass(frozen=True)
class Source:
    """An image, a video file, or a live source: a camera, a stream or a GStreamer pipeline."""

    name: str  # safe to show
    kind: Kind
    address: str = field(repr=False)  # may hold a password
    slug: str  # stands for it in the names of files
    settings: SourceSettings = _DEFAULT_SETTINGS

    @classmethod
    def parse(cls, text: str, settings: SourceSettings = _DEFAULT_SETTINGS, name: str | None = None) -> "Source":
        """`name` replaces the one that is derived from `text`."""
        source = cls._parse_live(text)
        if source is None:
            require_file(Path(text))
            return cls.of_file(text, settings, name)
        if name:
            source = replace(source, name=name, slug=_slug(name))
        return replace(source, settings=settings)

    @classmethod
    def _parse_live(cls, text: str) -> "Source | None":
        """None if `text` can only be a file's name."""
        exists = os.path.exists(text)  # noqa: PTH110 (Path's raises on a long pipeline)
        if is_camera_index(text):
            if int(text) > LAST_CAMERA:
                raise DetrtError(f"{text} is too high for a camera's index. For a port, write --web-address {text}.")
            return cls(text, "camera", lasting_name(f"/dev/video{int(text)}"), slug=f"camera{text}")
        if text.startswith(("/dev/video", "/dev/v4l/")) or (exists and Path(text).is_char_device()):
            return cls(text, "camera", lasting_name(text), slug=_slug(Path(text).name))
        if re.match(r"\s*\w+://", text):
            return cls._parse_url(text.strip())
        if exists:
            if Path(text).is_dir():
                raise DetrtError(f"{text} is a folder. Name one file in it.")
            return None
        if pipeline := _PIPELINE.fullmatch(text):
            first_element = pipeline[1]
            return cls(first_element, "pipeline", text, slug=first_element)
        if has_secret(text):
            raise DetrtError("A source with a password is no URL or pipeline. Write rtsp://user:password@host/path.")
        return None

    @classmethod
    def _parse_url(cls, url: str) -> "Source":
        shown, address = split_url(url)
        if sensor := re.fullmatch(r"csi://(\d+)", address):
            return cls(shown, "csi", sensor[1], slug=f"csi{sensor[1]}")
        scheme, _, place = shown.partition("://")
        if scheme not in _SCHEMES:
            known = ", ".join(f"{each}://" for each in _SCHEMES)
            raise DetrtError(f"Cannot read {shown}. Use {known} or csi://0.")
        return cls(shown, "stream", address, slug=_slug(place))

    @classmethod
    def of_file(
        cls, path: str, settings: SourceSettings, name: str | None = None, kind: MediaKind | None = None
    ) -> "Source":
        """A file of no known kind is offered to FFmpeg, as a video."""
        slug = _slug(name) if name else Path(path).stem
        return cls(name or path, kind or media_kind(path) or "video", path, slug, settings)

    @property
    def live(self) -> bool:
        return self.kind not in ("image", "video")

    def frames(self, stop: threading.Event | None = None) -> Generator[Frame, None, None]:
        """A live source's come from one connection, until it fails with a DetrtError or `stop` is set."""
        if not self.live:
            require_file(Path(self.address))
        if self.kind == "image":
            path = Path(self.address)
            still = decode_still(path.read_bytes(), path)
            yield Frame(self.settings.adjust(still.image), self.name, 0, 0.0)
            if still.damage:
                raise DamagedError(still.damage)
        elif self.kind == "video":
            yield from video_frames(self.address, self.name, self.settings)
        else:
            yield from self._live_frames(stop or threading.Event())

    def frame_size(self) -> Size:
        """That of its first frame."""
        with closing(self.frames()) as frames:
            return size_of(next(frames).image)

    def jobs(self) -> list[CaptureJob]:
        """The ways to read a live source, best first."""
        settings = self.settings
        if self.kind == "camera":
            return [CaptureJob("v4l2", self.address, settings)]
        if self.kind == "csi":
            return [CaptureJob("gstreamer", gstreamer.argus(int(self.address), settings), settings)]
        if self.kind == "pipeline":
            return [CaptureJob("gstreamer", gstreamer.completed(self.address), settings)]
        software = CaptureJob("ffmpeg", self.address, settings)
        if settings.hardware and self.address.startswith("rtsp"):
            if is_jetson():
                return [CaptureJob("gstreamer", gstreamer.jetson_rtsp(self.address), settings), software]
            if has_nvidia_gpu():
                return [CaptureJob("nvdec", self.address, settings), software]
        return [software]

    def _live_frames(self, stop: threading.Event) -> Generator[Frame, None, None]:
        """From the first of `jobs` that gives a frame.

        If only the fallback does, the camera may have come back between the two attempts. So both get a second turn,
        before the hardware decoder is given up.
        """
        jobs = self.jobs()
        problems: list[DetrtError] = []
        start: float | None = None
        for attempt, job in enumerate(jobs):
            is_first_fallback = attempt == 1
            try:
                with closing(capture(replace(job, name=self.name), stop)) as frames:
                    for frame in frames:
                        if is_first_fallback:
                            jobs.extend(self.jobs())  # the second turn
                            break
                        if start is None:
                            start = frame.captured
                            if problems:
                                log.warning("The hardware decoder failed, so the CPU decodes %s.", self.name)
                                log.debug("%s", problems[0])
                        yield self._timed(frame, start)
                    else:
                        return
            except DetrtError as error:
                if start is not None:
                    raise DetrtError(f"Lost camera {self.name}. {error}") from None
                problems.append(error)
        raise DetrtError(f"Cannot open camera {self.name}. {problems[-1]}")

    def _timed(self, frame: CapturedFrame, start: float) -> Frame:
        age = time.monotonic() - frame.captured
        utc = datetime.fromtimestamp(time.time() - age, timezone.utc)
        return Frame(frame.image, self.name, frame.number, frame.captured - start, frame.rate, utc, frame.captured)
