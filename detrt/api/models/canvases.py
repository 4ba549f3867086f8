"""The canvases of a model that is run by name: one back end for each, chosen by the frame's size."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence

from detrt.core.canvas import ResizeRule, Size
from detrt.core.detections import size_of
from detrt.core.errors import DetrtError
from detrt.runtime.backend import Backend
from detrt.video.feeds import Feeds
from detrt.video.sources import Frame, Source
from detrt.video.status import Status

log = logging.getLogger(__name__)

_SECONDS_FOR_OTHER_CAMERAS = 10  # to show their frame size, once one source has
_ANY_LANDSCAPE = 1333, 800
_ANY_PORTRAIT = 800, 1333


def _is_landscape(size: Size) -> bool:
    return size[0] >= size[1]


def _size_to_fit(frame: Frame, source: Source) -> Size:
    size = size_of(frame.image)
    if source.kind != "image":
        return size
    return _ANY_LANDSCAPE if _is_landscape(size) else _ANY_PORTRAIT  # images vary, so they share these two canvases


def frame_sizes(sources: Sequence[Source], wait: bool) -> list[Size]:
    """The frame sizes that a named model needs canvases for: each camera's, and the first file's."""
    sizes: dict[Status, Size] = {}
    deadline = math.inf
    with Feeds(sources, wait=wait, quiet=True) as feeds:
        while (taken := feeds.take()) is not None:
            for frame, status in taken:
                sizes.setdefault(status, _size_to_fit(frame, feeds.sources[frame.source]))
                deadline = min(deadline, time.monotonic() + _SECONDS_FOR_OTHER_CAMERAS)
            all_answered = all(status in sizes or status.problem for status in feeds.statuses if status.live)
            if sizes and (all_answered or time.monotonic() > deadline):
                return [sizes.get(status, _ANY_LANDSCAPE) for status in feeds.statuses]
    feeds.raise_failures()
    return []


def covering_canvases(rule: ResizeRule, frames: Sequence[Size]) -> list[Size]:
    """For each orientation among `frames`, the smallest canvas that holds them all."""
    canvases: dict[bool, Size] = {}
    for frame in frames:
        width, height = rule.canvas_for(frame)
        widest, tallest = canvases.get(_is_landscape(frame), (0, 0))
        canvases[_is_landscape(frame)] = max(width, widest), max(height, tallest)
    return list(dict.fromkeys(canvases.values()))


class Canvases:
    """Starts with the canvases for frames `like` these, and adds others so that no frame is shrunk."""

    def __init__(self, rule: ResizeRule, like: Sequence[Size], open_canvas: Callable[[Size], Backend]) -> None:
        self._rule = rule
        self._open_canvas = open_canvas
        self._lock = threading.Lock()
        self._closed = False
        self._started: set[Size] = set()  # the canvases that were begun in the background
        self._last_frame: Size | None = None  # whose back end is `_last_backend`
        self._last_backend: Backend
        self.backends: list[Backend] = []
        try:
            for canvas in covering_canvases(rule, like) or [rule.canvas_for()]:
                self._add(canvas)
        except BaseException:
            self.close()
            raise

    def backend_for(self, frame: Size, live: bool) -> Backend:
        """A new canvas takes minutes. Cameras cannot wait, so their frames are shrunk until it is ready."""
        if frame == self._last_frame:
            return self._last_backend
        long, short = self._rule.canvas_for()
        general = (long, short) if _is_landscape(frame) else (short, long)  # holds every frame of this orientation
        for backend in self.backends:
            canvas = backend.manifest.canvas
            if canvas == general or self._rule.fitted(frame, canvas) == self._rule.scaled(frame):
                self._last_frame = frame
                self._last_backend = backend
                return backend
        if not live:
            self._add(general)
            return self.backends[-1]
        if general not in self._started:
            self._started.add(general)
            log.warning("%dx%d frames need another canvas. They are shrunk while it is made.", *frame)
            threading.Thread(target=self._add_or_warn, args=(general,), name="detrt-canvas", daemon=True).start()
        return max(self.backends, key=lambda backend: self._rule.fitted(frame, backend.manifest.canvas))

    def _add(self, canvas: Size) -> None:
        backend = self._open_canvas(canvas)
        with self._lock:
            if self._closed:
                backend.close()
            else:
                self.backends.append(backend)

    def _add_or_warn(self, canvas: Size) -> None:
        try:
            self._add(canvas)
        except (DetrtError, OSError) as error:
            log.warning("The %dx%d canvas could not be made, so its frames stay shrunk. %s", *canvas, error)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self.backends:
                self.backends.pop().close()
