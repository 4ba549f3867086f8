"""Draws distinct frames, evenly, from folders, videos and cameras. Only their file names stay in memory."""

import hashlib
import logging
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
    path: Path
    name: str  # for people
    size: Size
    digest: str  # of the pixels


def paths_of(samples: Iterable[Sample]) -> list[Path]:
    return [sample.path for sample in samples]


def evenly(items: Sequence[T], limit: int) -> list[T]:
    count = min(limit, len(items))
    return [items[i * len(items) // count] for i in range(count)]


def digest_of(image: Image) -> str:
    return hashlib.sha256(image.tobytes()).hexdigest()


def readable(paths: Iterable[Path]) -> Iterator[tuple[Path, Image]]:
    """Names the others in a warning."""
    for path in paths:
        try:
            yield path, read_image(path)
        except (DetrtError, OSError) as error:
            log.warning("Left out: %s", error)


class _Sieve:
    def __init__(self) -> None:
        self.blank = self.duplicate = self.unreadable = 0
        self._seen = np.empty((0, 3 * _THUMBNAIL[0] * _THUMBNAIL[1]), np.int16)

    def passing(self, files: Sequence[tuple[Path, str]]) -> Iterator[Sample]:
        names = dict(files)
        self.unreadable += len(names)
        for path, image in readable(names):
            self.unreadable -= 1
            thumbnail = cv2.resize(image, _THUMBNAIL, interpolation=cv2.INTER_AREA).astype(np.int16)
            if np.ptp(thumbnail, (0, 1)).max() <= _SAME:
                self.blank += 1
            elif (np.abs(self._seen - thumbnail.ravel()).max(1) <= _SAME).any():
                self.duplicate += 1
            else:
                self._seen = np.vstack([self._seen, thumbnail.ravel()])
                yield Sample(path, names[path], size_of(image), digest_of(image))

    def __str__(self) -> str:
        counts = {"blank": self.blank, "duplicate": self.duplicate, "unreadable": self.unreadable}
        return ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)


def frames_that_decode(source: Source, optional: bool = False) -> Generator[Frame, None, None]:
    """A damaged video still gives the rest of its frames. One that is `optional` may give none."""
    try:
        yield from source.frames()
    except DetrtError as error:
        if not (optional or isinstance(error, DamagedError)):
            raise
        log.warning("%s", error)


def _spool(source: Source, wanted: int, duration: float | None, folder: Path, optional: bool) -> list[tuple[Path, str]]:
    """Saves between `wanted` and twice as many evenly spaced frames, without knowing how many will come."""
    kept: list[tuple[Path, str]] = []
    stride, pace = 0, Pace(_SECONDS_BETWEEN_REPORTS)
    log.info("Reading %s%s.", source.name, f" for {duration:g} s" if duration else "")
    if not source.live and (seconds := video_seconds(source.address)):  # the others need not be converted
        source = replace(source, settings=replace(source.settings, fps=1.9 * wanted / seconds))
    with closing(frames_that_decode(source, optional)) as frames:
        for number, frame in enumerate(frames):
            if duration and frame.time >= duration:
                break
            stride = stride or max(int((duration or 0) * frame.rate / wanted), 1)
            if number % stride == 0:
                kept.append((folder / f"{number}.png", f"{source.name} at {frame.time:.2f} s"))
                kept[-1][0].write_bytes(cv2.imencode(".png", frame.image)[1])
            if len(kept) > 2 * wanted:
                for path, _ in kept[1::2]:
                    path.unlink()
                kept, stride = kept[::2], 2 * stride
            if pace.due():
                log.info("  %.0f s read", frame.time)
    return kept


@contextmanager
def sampled(
    names: Sequence[str | Path],
    limit: int = SamplingOptions.frames,
    duration: float | None = None,
    at_least: int = 1,
    stills: bool = False,
) -> Iterator[list[list[Sample]]]:
    """Each source's frames, in order. Sources get equal shares of `limit`; loose images count as one source,
    as do those of a folder, and each video is one. With `stills`, every name is of one image, even an animated one.
    """
    if not at_least <= limit <= MAX_FRAMES:
        raise DetrtError(f"--frames is {limit}. Choose {at_least} to {MAX_FRAMES}.")
    if labels := next((name for name in names if str(name).lower().endswith(".json")), None):
        raise DetrtError(f"{labels} is no source of frames. Give its images' folder, and the labels with --data.")
    folders = [media_in(Path(name)) for name in names if Path(name).is_dir()]
    groups = [[path for path, kind in folder.items() if kind == "image"] for folder in folders]
    clips = [str(path) for folder in folders for path, kind in folder.items() if kind == "video"]
    sources = [Source.parse(str(name)) for name in names if not Path(name).is_dir()]
    if stills:
        sources = [replace(source, kind="image") for source in sources]
    groups += filter(None, [[Path(source.address) for source in sources if source.kind == "image"]])
    moving = [source for source in sources if source.kind != "image"]
    moving += [Source.of_file(clip, SourceSettings(), kind="video") for clip in evenly(clips, limit)]
    if duration is None and (live := next((source for source in moving if source.live), None)):
        raise DetrtError(f"The camera {live.name} never ends. Say how long to watch it: --duration 60.")

    with scratch_folder() as spool:
        files = [[(path, str(path)) for path in evenly(group, 2 * limit)] for group in groups]
        share = -(-limit // max(len(moving), 1))
        for source in moving:
            folder = Path(tempfile.mkdtemp(dir=spool))
            files.append(_spool(source, share, duration if source.live else None, folder, source.address in clips))
        sieve = _Sieve()
        samples = [list(sieve.passing(each)) for each in files]
        for done, each in enumerate(sorted(samples, key=len)):  # what a small source leaves goes to the others
            each[:] = evenly(each, limit // (len(samples) - done))
            limit -= len(each)
        count, dropped = sum(map(len, samples)), f" (left out: {sieve})" if str(sieve) else ""
        if count < at_least:
            raise DetrtError(
                f"The data has {count} usable frame(s){dropped}, and this needs at least {at_least}. "
                "Give varied frames like those that the model will see."
            )
        log.info("Using %d frames%s.", count, dropped)
        yield [each for each in samples if each]
