"""Outputs that write files, and the one that writes to stdout."""

import logging
import os
import sys
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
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
from detrt.video.sources import Source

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
        self.path, self.size, self.appends = claim(wanted), 0, 0
        self.failed, self._sync = False, Pace(_SECONDS_BETWEEN_SYNCS)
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
        self.size, self.appends = self.size + len(data), self.appends + 1

    def close(self) -> None:
        with suppress(OSError):
            os.fsync(self._descriptor)
        os.close(self._descriptor)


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
        self.drawn, self._names, self._kind, self._segment, self._unread = kind.drawn, names, kind, segment, unread
        self._new_format: Callable[..., Format] = partial(CocoResults, ids=ids) if kind is CocoResults and ids else kind
        self._file: _GrowingFile | None = None
        self._held: dict[str, Source] = {}  # the sources in the open file
        self._began = self._last = 0.0

    def write(self, result: Result) -> None:
        frame, source = result.frame, self.sources[result.frame.source]
        now = frame.captured if self.live else frame.time
        another = "source" in self._names.placeholders and source.name not in self._held
        full = self._segment is not None and now >= self._began + self._segment - 1e-6
        if another or full or (self.live and self.drawn and now > self._last + _LONGEST_GAP):
            self.close(True)
        if self._file is None:
            self._path = self._names.path_for(source, frame)
            self._file = _GrowingFile(self._path if self.live else self._path.with_stem(f"{self._path.stem}.partial"))
            self._format, self._held, self._began = self._new_format(self._file.append), {}, now
        self._held[source.name], self._last = source, now
        was_empty = self._is_empty(self._file)
        self._format.write(result, source)
        if self.live and was_empty and not self._is_empty(self._file):
            log.info("Recording to %s", self._file.path)

    def flush(self) -> None:
        if self._file:
            self._format.flush()

    def _is_empty(self, file: _GrowingFile) -> bool:
        return file.appends <= (1 if self._kind is Mp4 else 0)  # a video's first is only its header

    def close(self, complete: bool) -> None:
        file, self._file = self._file, None
        if file is None:
            return
        complete = complete and not all(name in self._unread for name in self._held)
        if self.cut_short and not self.live and self._path.exists():  # a part never replaces a whole
            complete = False
        try:
            self._format.finish()
        except BaseException:
            complete = False
            raise
        finally:
            file.close()
            self._put_away(file, complete and not file.failed)

    def _put_away(self, file: _GrowingFile, complete: bool) -> None:
        if self._is_empty(file) and not complete:
            file.path.unlink(missing_ok=True)
        elif not self.live and complete:
            if self._kind is Mp4:
                with suppress(OSError):  # with no room for a copy, the fragments will do
                    defragment(file.path)
            self._names.protected.require_free(self._path, live=False)  # it may have appeared during the run
            publish(file.path, self._path)
            log.info("Wrote %s", self._path)
        elif not self.live:
            log.info("Kept what was done in %s", file.path)


class Images(Output):
    """One image for each frame."""

    def __init__(self, names: Names, sources: Sequence[Source]) -> None:
        super().__init__(str(names.template), sources)
        self._names, self._count, self._last = names, 0, Path()

    def write(self, result: Result) -> None:
        source = self.sources[result.frame.source]
        path = self._names.path_for(source, result.frame)
        encoded, data = cv2.imencode(path.suffix, annotated(result))
        if not encoded:
            raise DetrtError(f"Cannot encode {path} at this size. Write a .png instead.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path = claim(path) if source.live else path
        try:
            with atomic(path) as draft:
                draft.write_bytes(marked(data.tobytes()))
        except OSError:
            if source.live:
                path.unlink(missing_ok=True)
            raise
        self._count, self._last = self._count + 1, path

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
