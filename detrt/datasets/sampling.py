"""Draws distinct frames, evenly, from folders, videos and cameras. Only their file names stay in memory."""

import hashlib
import logging
import math
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from detrt.core.cache import scratch_folder
from detrt.core.canvas import Size
from detrt.core.detections import Image, size_of
from detrt.core.errors import DetrtError
from detrt.core.progress import Pace
from detrt.datasets.options import MAX_FRAMES, SamplingOptions
from detrt.video.capture.settings import SourceSettings
from detrt.video.sources import Frame, Source, read_image
from detrt.video.sources.losses import DamagedError
from detrt.video.sources.media import media_in
from detrt.video.sources.video import video_seconds

log = logging.getLogger(__name__)

T = TypeVar("T")

_THUMBNAIL = (32, 32)
_SAME = 3  # levels by which thumbnails may differ, between places if blank and between frames if duplicates
_SECONDS_BETWEEN_REPORTS = 10


@dataclass(frozen=True)
class Sample:
    """A frame that was drawn from a source."""

    path: Path
    name: str  # for people
    size: Size
    digest: str  # of the pixels


def paths_of(samples: Iterable[Sample]) -> list[Path]:
    return [sample.path for sample in samples]


def evenly(items: Sequence[T], limit: int) -> list[T]:
    """At most `limit` of the items, evenly spaced."""
    count = min(limit, len(items))
    return [items[i * len(items) // count] for i in range(count)]


def digest_of(image: Image) -> str:
    return hashlib.sha256(image.tobytes()).hexdigest()


def readable(paths: Iterable[Path]) -> Iterator[tuple[Path, Image]]:
    """The images that can be read. The others are named in a warning."""
    for path in paths:
        try:
            yield path, read_image(path)
        except (DetrtError, OSError) as error:
            log.warning("Left out: %s", error)


NamedFiles = dict[Path, str]  # image files, with their names for people


class FrameFilter:
    """Leaves out blank and unreadable frames, and those that look like one that it has passed."""

    def __init__(self) -> None:
        self._left_out = {"blank": 0, "duplicate": 0, "unreadable": 0}
        self._thumbnails = np.empty((0, 3 * _THUMBNAIL[0] * _THUMBNAIL[1]), np.int16)

    def passes(self, image: Image) -> bool:
        thumbnail = cv2.resize(image, _THUMBNAIL, interpolation=cv2.INTER_AREA).astype(np.int16)
        if np.ptp(thumbnail, (0, 1)).max() <= _SAME:
            self._left_out["blank"] += 1
            return False
        distances = np.abs(self._thumbnails - thumbnail.ravel()).max(1)
        if (distances <= _SAME).any():
            self._left_out["duplicate"] += 1
            return False
        self._thumbnails = np.vstack([self._thumbnails, thumbnail.ravel()])
        return True

    def require(self, count: int, at_least: int, cure: str) -> None:
        """Refuses a `count` of usable frames that is too low."""
        if count < at_least:
            needs = f"this needs at least {at_least}"
            raise DetrtError(f"The data has {count} usable frame(s){self.note}, and {needs}. {cure}")

    def usable(self, files: NamedFiles) -> list[Sample]:
        samples = []
        unread = len(files)
        for path, image in readable(files):
            unread -= 1
            if self.passes(image):
                samples.append(Sample(path, files[path], size_of(image), digest_of(image)))
        self._left_out["unreadable"] += unread
        return samples

    @property
    def note(self) -> str:
        """What was left out, in brackets after a space; or nothing."""
        counts = ", ".join(f"{count} {kind}" for kind, count in self._left_out.items() if count)
        return f" (left out: {counts})" if counts else ""


def frames_that_decode(source: Source, optional: bool = False) -> Generator[Frame, None, None]:
    """A damaged video still gives the rest of its frames. One that is `optional` may give none."""
    try:
        yield from source.frames()
    except DetrtError as error:
        if not (optional or isinstance(error, DamagedError)):
            raise
        log.warning("%s", error)


@dataclass(frozen=True)
class SourcesByKind:
    image_groups: list[list[Path]]  # the images of each folder, and then the loose ones
    streams: list[Source]  # videos and cameras
    videos_in_folders: list[str]  # the addresses of those that were not named themselves

    @classmethod
    def of(cls, names: Sequence[str | Path], limit: int, stills: bool) -> "SourcesByKind":
        folders = [media_in(Path(name)) for name in names if Path(name).is_dir()]
        image_groups = [[path for path, kind in folder.items() if kind == "image"] for folder in folders]
        videos = [str(path) for folder in folders for path, kind in folder.items() if kind == "video"]

        named = [Source.parse(str(name)) for name in names if not Path(name).is_dir()]
        if stills:
            named = [replace(source, kind="image") for source in named]
        loose_images = [Path(source.address) for source in named if source.kind == "image"]
        if loose_images:
            image_groups.append(loose_images)

        streams = [source for source in named if source.kind != "image"]
        streams += [Source.of_file(video, SourceSettings(), kind="video") for video in evenly(videos, limit)]
        return cls(image_groups, streams, videos)

    def require_an_end(self, duration: float | None) -> None:
        for stream in self.streams:
            if stream.live and duration is None:
                raise DetrtError(f"The camera {stream.name} never ends. Say how long to watch it: --duration 60.")


def _save_frames(source: Source, wanted: int, duration: float | None, folder: Path, optional: bool) -> NamedFiles:
    """Saves between `wanted` and twice as many evenly spaced frames, without knowing how many will come."""
    log.info("Reading %s%s.", source.name, f" for {duration:g} s" if duration else "")
    seconds = None if source.live else video_seconds(source.address)
    if seconds:  # the frames that are not wanted need not be converted
        source = replace(source, settings=replace(source.settings, fps=1.9 * wanted / seconds))

    saved: NamedFiles = {}
    stride = 1
    pace = Pace(_SECONDS_BETWEEN_REPORTS)
    with closing(frames_that_decode(source, optional)) as frames:
        for number, frame in enumerate(frames):
            if duration and frame.time >= duration:
                break
            if duration and number == 0:
                stride = max(int(duration * frame.rate / wanted), 1)
            if number % stride == 0:
                path = folder / f"{number}.png"
                path.write_bytes(cv2.imencode(".png", frame.image)[1])
                saved[path] = f"{source.name} at {frame.time:.2f} s"
            if len(saved) > 2 * wanted:
                for path in list(saved)[1::2]:
                    path.unlink()
                    del saved[path]
                stride *= 2
            if pace.due():
                log.info("  %.0f s read", frame.time)
    return saved


def in_equal_shares(sources: Sequence[list[T]], limit: int) -> list[list[T]]:
    """At most `limit` samples in all. What a small source leaves of its share goes to the others."""
    shares = list(sources)
    smallest_first = sorted(range(len(sources)), key=lambda index: len(sources[index]))
    for done, index in enumerate(smallest_first):
        sources_left = len(sources) - done
        shares[index] = evenly(sources[index], limit // sources_left)
        limit -= len(shares[index])
    return [share for share in shares if share]


@contextmanager
def sampled(
    names: Sequence[str | Path],
    limit: int = SamplingOptions.frames,
    duration: float | None = None,
    at_least: int = 1,
    stills: bool = False,
) -> Iterator[list[list[Sample]]]:
    """Each source's frames, in order. Those of videos and cameras exist until the block ends.

    Sources get equal shares of `limit`. Loose images count as one source, as do those of a folder, and each video is
    one. With `stills`, every name is of one image, even an animated one.
    """
    if not at_least <= limit <= MAX_FRAMES:
        raise DetrtError(f"--frames is {limit}. Choose {at_least} to {MAX_FRAMES}.")
    for name in names:
        if str(name).lower().endswith(".json"):
            raise DetrtError(f"{name} is no source of frames. Give its images' folder, and the labels with --data.")
    sources = SourcesByKind.of(names, limit, stills)
    sources.require_an_end(duration)

    with scratch_folder() as scratch:
        files = [{path: str(path) for path in evenly(group, 2 * limit)} for group in sources.image_groups]
        for stream in sources.streams:
            share = math.ceil(limit / len(sources.streams))
            folder = Path(tempfile.mkdtemp(dir=scratch))
            optional = stream.address in sources.videos_in_folders
            files.append(_save_frames(stream, share, duration if stream.live else None, folder, optional))

        frame_filter = FrameFilter()
        samples = in_equal_shares([frame_filter.usable(each) for each in files], limit)
        count = sum(map(len, samples))
        frame_filter.require(count, at_least, "Give varied frames like those that the model will see.")
        log.info("Using %d frames%s.", count, frame_filter.note)
        yield samples
