"""Draws frames evenly in how much happens, and not in time, so that an empty hour does not drown a busy minute."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from detrt.core.canvas import Size
from detrt.core.detections import Image, size_of
from detrt.core.errors import DetrtError
from detrt.core.progress import Pace
from detrt.datasets.sampling import FrameFilter, SourcesByKind, evenly, frames_that_decode, in_equal_shares, readable
from detrt.distillation.options import MIN_FRAMES
from detrt.video.sources import Source
from detrt.video.sources.video import video_seconds

log = logging.getLogger(__name__)

LOOKS_PER_FRAME = 8  # so many are looked at for each that is wanted
LEAST_RATE = 2.0  # but at least so many a second
JPEG_QUALITY = 97

_CELLS = (96, 96)
_LEAST_CHANGE = 8  # in a cell's levels
_RESTLESSNESS = 3  # a change must also be so many times the cell's usual one
_MEMORY = 100  # frames, of what is usual
_IDLE = 0.005  # what a frame adds to the clock if nothing changes. One small moving object adds about 3
_SECONDS_BETWEEN_REPORTS = 10


@dataclass(frozen=True)
class Shot:
    """A frame that was drawn from a source."""

    path: Path
    size: Size


def _thumbnail(image: Image) -> Image:
    step = max(min(size_of(image)) // (3 * _CELLS[1]), 1)
    return cv2.resize(image[::step, ::step], _CELLS, interpolation=cv2.INTER_AREA)


class _ChangeClock:
    """Runs with the change between frames. Cells that always change, such as leaves or a time stamp, count little."""

    def __init__(self) -> None:
        self.time = 0.0
        self._last: NDArray[np.float32] | None = None
        self._usual = np.zeros(_CELLS[::-1], np.float32)

    def advance(self, thumbnail: Image) -> None:
        cells = thumbnail.astype(np.float32)
        if self._last is not None:
            change = np.abs(cells - self._last).max(2)
            changed = np.count_nonzero(change > _LEAST_CHANGE + _RESTLESSNESS * self._usual)
            self.time += math.sqrt(changed) + _IDLE
            self._usual += (change - self._usual) / _MEMORY
        self._last = cells


def _varied(images: Iterable[Image], wanted: int, paths: Iterator[Path], distinct: FrameFilter) -> list[Shot]:
    """Saves up to twice as many frames as are `wanted`, one for each tick of the clock. The ticks grow as needed."""
    clock = _ChangeClock()
    tick = _IDLE / 2
    saved: dict[int, Shot] = {}  # by the number of their tick
    for image in images:
        thumbnail = _thumbnail(image)
        clock.advance(thumbnail)
        number = int(clock.time / tick)
        if number not in saved and distinct.passes(thumbnail):
            saved[number] = Shot(next(paths), size_of(image))
            saved[number].path.write_bytes(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1])
        while len(saved) > 2 * wanted:
            tick *= 2
            fewer: dict[int, Shot] = {}
            for number, shot in saved.items():
                if fewer.setdefault(number // 2, shot) is not shot:
                    shot.path.unlink()
            saved = fewer
    return list(saved.values())


def _images_of(source: Source, wanted: int, duration: float | None, optional: bool) -> Iterator[Image]:
    watched = duration if source.live else None
    log.info("Reading %s%s.", source.name, f" for {watched:g} s" if watched else "")
    if seconds := watched or video_seconds(source.address):
        rate = max(LOOKS_PER_FRAME * wanted / seconds, LEAST_RATE)
    else:
        rate = math.inf
    if not source.live and seconds:  # the other frames need not be converted
        source = replace(source, settings=replace(source.settings, fps=rate))
    due = 0.0
    pace = Pace(_SECONDS_BETWEEN_REPORTS)
    with closing(frames_that_decode(source, optional)) as frames:
        for frame in frames:
            if watched and frame.time >= watched:
                return
            if not source.live or frame.time >= due:
                due = frame.time + 1 / rate
                yield frame.image
            if pace.due():
                log.info("  %.0f s read", frame.time)


class Footage:
    """The videos, folders and cameras that a student learns from."""

    def __init__(self, names: Sequence[str | Path], limit: int, duration: float | None) -> None:
        for name in names:
            if str(name).lower().endswith(".json"):
                raise DetrtError(f"{name} is no source of frames. Give its images' folder, or use detrt finetune.")
        self._sources = SourcesByKind.of(names, limit, stills=False)
        self._sources.require_an_end(duration)
        self._limit = limit
        self._duration = duration

    @property
    def names(self) -> tuple[str, ...]:
        """With no paths and no passwords."""
        folders = [paths[0].resolve().parent.name for paths in self._sources.image_groups if paths]
        streams = [source.name if source.live else Path(source.name).name for source in self._sources.streams]
        return tuple(dict.fromkeys(folders + streams))

    @property
    def watching_seconds(self) -> float:
        return sum(self._duration or 0 for source in self._sources.streams if source.live)

    def draw(self, folder: Path) -> list[list[Shot]]:
        """Saves distinct frames in `folder`, and returns each source's in order."""
        groups = [paths for paths in self._sources.image_groups if paths]
        share = math.ceil(self._limit / max(len(groups) + len(self._sources.streams), 1))
        sources: list[Iterable[Image]] = [
            (image for _, image in readable(evenly(paths, LOOKS_PER_FRAME * share))) for paths in groups
        ]
        for stream in self._sources.streams:
            optional = stream.address in self._sources.videos_in_folders
            sources.append(_images_of(stream, share, self._duration, optional))

        paths = (folder / f"{number:06}.jpg" for number in count())
        distinct = FrameFilter()
        drawn = in_equal_shares([_varied(images, share, paths, distinct) for images in sources], self._limit)
        total = sum(map(len, drawn))
        distinct.require(total, MIN_FRAMES, "Give footage in which the objects come and go.")
        log.info("Drew %d frames%s.", total, distinct.note)
        return drawn
