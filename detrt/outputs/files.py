"""Outputs that write files, and the one that writes to stdout."""

import logging
import os
import sys
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import cv2

from detrt.core.errors import DetrtError
from detrt.core.files import atomic, publish
from detrt.core.progress import Pace
from detrt.outputs.base import Output
from detrt.outputs.formats import CocoIds, CocoResults, Format
from detrt.outputs.mp4 import Mp4, defragment
from detrt.outputs.names import Names, claim
from detrt.outputs.overlay import annotated
from detrt.outputs.ownership import marked
from detrt.runtime.pipeline import Result
from detrt.video.sources import Frame, Source

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SYNCS = 5  # what a power cut can cost
_LONGEST_GAP = 3600  # seconds; an MP4 cannot hold one frame for long


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


class _GrowingFile:
    """A new file that never ends in half of what was appended, even on a full disk."""

    def __init__(self, wanted: Path) -> None:
        wanted.parent.mkdir(parents=True, exist_ok=True)
        self.path = claim(wanted)
        self.size = 0
        self.appends = 0
        self.failed = False
        self._sync = Pace(_SECONDS_BETWEEN_SYNCS)
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)

    def append(self, data: bytes) -> None:
        if self.failed or not data:
            return
        try:
            _write_all(self._descriptor, data)
            if self._sync.due():
                os.fsync(self._descriptor)
        except OSError:
            self.failed = True
            os.ftruncate(self._descriptor, self.size)
            raise
        self.size += len(data)
        self.appends += 1

    def close(self) -> None:
        with suppress(OSError):
            os.fsync(self._descriptor)
        os.close(self._descriptor)


@dataclass
class _OpenRecording:
    """The file that a `Recording` is writing."""

    file: _GrowingFile
    format: Format
    final_path: Path
    first_time: float  # of its frames, in seconds
    last_time: float
    sources: set[str] = field(default_factory=set)  # their names

    @property
    def is_empty(self) -> bool:
        headers = 1 if isinstance(self.format, Mp4) else 0
        return self.file.appends <= headers


class Recording(Output):
    """One file at a time, for each source or segment.

    A live one is written under its own name, which is never that of an older file. Any other is written as
    name.partial.suffix, and takes its name once it is whole.
    """

    def __init__(
        self,
        names: Names,
        sources: Sequence[Source],
        kind: type[Format],
        segment: float | None,
        unread: Container[str],
        ids: CocoIds | None,
    ) -> None:
        """`unread` comes to hold the names of the files that could not be read. COCO results need `ids`."""
        super().__init__(str(names.template), sources)
        if "source" in names.placeholders and len(sources) == 1:
            self.name = self.name.replace("{source}", sources[0].slug)
        self.drawn = kind.drawn
        self._names = names
        self._kind = kind
        self._segment = segment
        self._unread = unread
        self._new_format: Callable[..., Format] = partial(CocoResults, ids=ids) if kind is CocoResults and ids else kind
        self._current: _OpenRecording | None = None

    def write(self, result: Result) -> None:
        frame = result.frame
        source = self.sources[frame.source]
        now = frame.captured if self.live else frame.time
        if self._current and self._needs_new_file(self._current, source, now):
            self.close(complete=True)
        if self._current is None:
            self._current = self._open(source, frame, now)
        current = self._current
        current.sources.add(source.name)
        current.last_time = now
        was_empty = current.is_empty
        current.format.write(result, source)
        if self.live and was_empty and not current.is_empty:
            log.info("Recording to %s", current.file.path)

    def flush(self) -> None:
        if self._current:
            self._current.format.flush()

    def close(self, complete: bool) -> None:
        current = self._current
        if current is None:
            return
        self._current = None
        has_whole_source = any(name not in self._unread for name in current.sources)
        part_would_replace_whole = self.cut_short and not self.live and current.final_path.exists()
        complete = complete and has_whole_source and not part_would_replace_whole
        try:
            current.format.finish()
        except BaseException:
            complete = False
            raise
        finally:
            current.file.close()
            self._put_away(current, complete and not current.file.failed)

    def _needs_new_file(self, current: _OpenRecording, source: Source, now: float) -> bool:
        is_other_source = "source" in self._names.placeholders and source.name not in current.sources
        segment_is_over = self._segment is not None and now >= current.first_time + self._segment - 1e-6
        gap_is_too_long = self.live and self.drawn and now > current.last_time + _LONGEST_GAP
        return is_other_source or segment_is_over or gap_is_too_long

    def _open(self, source: Source, frame: Frame, now: float) -> _OpenRecording:
        path = self._names.path_for(source, frame)
        file = _GrowingFile(path if self.live else path.with_stem(f"{path.stem}.partial"))
        return _OpenRecording(file, self._new_format(file.append), path, first_time=now, last_time=now)

    def _put_away(self, recording: _OpenRecording, complete: bool) -> None:
        """Deletes a file that holds nothing, and gives a whole one its final name."""
        path = recording.file.path
        if recording.is_empty and not complete:
            path.unlink(missing_ok=True)
            return
        if self.live:  # it has that name already
            return
        if not complete:
            log.info("Kept what was done in %s", path)
            return
        if self._kind is Mp4:
            with suppress(OSError):  # with no room for a copy, the fragments will do
                defragment(path)
        self._names.protected.require_free(recording.final_path, live=False)  # it may have appeared during the run
        publish(path, recording.final_path)
        log.info("Wrote %s", recording.final_path)


def _opencv_suffix(suffix: str) -> str:
    return ".jpg" if suffix.lower() == ".jfif" else suffix


def can_encode(suffix: str) -> bool:
    """Whether `ImageFiles` can write such an image. For GIF, AVIF and APNG, that depends on OpenCV's build."""
    return cv2.haveImageWriter(f"image{_opencv_suffix(suffix)}")


class ImageFiles(Output):
    """One image for each frame."""

    def __init__(self, names: Names, sources: Sequence[Source]) -> None:
        super().__init__(str(names.template), sources)
        self._names = names
        self._count = 0
        self._last = Path()

    def write(self, result: Result) -> None:
        source = self.sources[result.frame.source]
        path = self._names.path_for(source, result.frame)
        encoded, data = cv2.imencode(_opencv_suffix(path.suffix), annotated(result))
        if not encoded:
            raise DetrtError(f"Cannot encode {path} at this size. Write a .png instead.")
        path.parent.mkdir(parents=True, exist_ok=True)
        if source.live:
            path = claim(path)
        try:
            with atomic(path) as draft:
                draft.write_bytes(marked(data.tobytes()))
        except OSError:
            if source.live:
                path.unlink(missing_ok=True)
            raise
        self._count += 1
        self._last = path

    def close(self, complete: bool) -> None:
        if self._count:
            log.info("Wrote %s", self._last if self._count == 1 else f"{self._count} images, up to {self._last}")
        self._count = 0


class Stdout(Output):
    """Unbuffered: a reader gets each frame at once, and one that stalls leaves nothing to flush at exit."""

    drawn = False

    def __init__(self, sources: Sequence[Source], kind: type[Format]) -> None:
        super().__init__("stdout", sources)
        self._format = kind(lambda data: _write_all(sys.stdout.fileno(), data))

    def write(self, result: Result) -> None:
        self._format.write(result, self.sources[result.frame.source])
