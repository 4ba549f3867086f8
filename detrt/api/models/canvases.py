"""The canvases of a model that is run by name: one back end for each, chosen by the frame's size."""

import logging
import threading
from collections.abc import Callable, Sequence

from detrt.core.canvas import ResizeRule, Size
from detrt.core.errors import DetrtError
from detrt.runtime.backend import Backend

log = logging.getLogger(__name__)


def _is_landscape(size: Size) -> bool:
    return size[0] >= size[1]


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
        self._last: tuple[Size, Backend] | None = None  # a frame size, and the back end that fits it
        self.backends: list[Backend] = []
        try:
            for canvas in covering_canvases(rule, like) or [rule.canvas_for()]:
                self._add(canvas)
        except BaseException:
            self.close()
            raise

    def backend_for(self, frame: Size, live: bool) -> Backend:
        """A new canvas takes minutes. Cameras cannot wait, so their frames are shrunk until it is ready."""
        if self._last and self._last[0] == frame:
            return self._last[1]
        long, short = self._rule.canvas_for()
        general = (long, short) if _is_landscape(frame) else (short, long)  # holds every frame of this orientation
        for backend in self.backends:
            canvas = backend.manifest.canvas
            if canvas == general or self._rule.fitted(frame, canvas) == self._rule.scaled(frame):
                self._last = frame, backend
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
