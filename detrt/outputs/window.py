"""--show: a window for each live source, and one for the files. Only the main thread may use it."""

import os
import subprocess
import sys
from collections.abc import Sequence

import cv2

from detrt.core.bootstrap import python_command
from detrt.core.detections import Image, size_of
from detrt.core.errors import DetrtError
from detrt.outputs import overlay
from detrt.runtime.pipeline import Result
from detrt.video.sources import Source
from detrt.video.status import Status

_SECONDS_TO_PROBE = 20
_PROBE = (
    "import cv2, os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); cv2.namedWindow('probe'); os._exit(0)"
)
_ESCAPE = 27
_LARGEST_WIDTH = 1600  # of a new window
_LARGEST_HEIGHT = 900


class WindowClosedError(Exception):
    """The user ended the run from a window."""


def _display_problem() -> str | None:
    """Qt aborts the process that cannot reach its display, so another process tries first."""
    display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if sys.platform == "linux" and not display:
        return "DISPLAY is not set"
    try:
        probe = subprocess.run(python_command(_PROBE), capture_output=True, timeout=_SECONDS_TO_PROBE)
    except subprocess.TimeoutExpired:
        return f"display {display} does not answer"
    if b"not implemented" in probe.stderr:
        return "this OpenCV has no windows (replace opencv-python-headless with opencv-python)"
    return f"no window can be opened on display {display}" if probe.returncode else None


def wants_window(asked: bool, idle: bool) -> bool:
    """A run that is `idle`, with no other output, gets one if a person seems to be watching."""
    if not asked:
        return idle and sys.stdout.isatty() and not _display_problem()
    if problem := _display_problem():
        raise DetrtError(f"--show needs a display, and {problem}. Watch with --web, or write a file with -o.")
    return True


def _was_closed(title: str) -> bool:
    try:  # Qt answers 0 for a closed window. GTK knows no visibility, but forgets the window's mode.
        is_hidden = cv2.getWindowProperty(title, cv2.WND_PROP_VISIBLE) == 0
        return is_hidden or cv2.getWindowProperty(title, cv2.WND_PROP_AUTOSIZE) < 0
    except cv2.error:
        return True


class Windows:
    """Closing one, q or Esc ends the run. An image stays until a key is pressed."""

    def __init__(self, sources: Sequence[Source], statuses: Sequence[Status]) -> None:
        self._stills = {source.name for source in sources if source.kind == "image"}
        self._titles = {status: f"detrt: {status.name}" if len(statuses) > 1 else "detrt" for status in statuses}
        self._open: set[str] = set()
        self._current: dict[Status, Result] = {}

    def show(self, results: Sequence[Result]) -> None:
        """Call it often, with no results if there are none: it also handles the windows' events."""
        for result in results:
            still = result.frame.source in self._stills
            self._display(result.status, overlay.annotated(result, timed=not still))
            self._current[result.status] = result
            while still and self._wait_for_key(50) < 0:
                pass
        disconnected = [status for status in self._current if status.state == "disconnected"]
        for status in disconnected:
            dimmed = self._current.pop(status).frame.image // 3
            self._display(status, overlay.caption(dimmed, "disconnected"))
        if self._open:
            self._wait_for_key(1)

    def _display(self, status: Status, image: Image) -> None:
        title = self._titles[status]
        if title not in self._open:
            cv2.namedWindow(title, cv2.WINDOW_NORMAL | cv2.WINDOW_GUI_NORMAL)
            width, height = size_of(image)
            shrink = min(_LARGEST_WIDTH / width, _LARGEST_HEIGHT / height, 1)
            cv2.resizeWindow(title, round(width * shrink), round(height * shrink))
            self._open.add(title)
        cv2.imshow(title, image)

    def _wait_for_key(self, milliseconds: int) -> int:
        key = cv2.waitKey(milliseconds)
        if key in (ord("q"), _ESCAPE) or any(map(_was_closed, self._open)):
            raise WindowClosedError
        return key

    def close(self) -> None:
        if self._open:
            cv2.destroyAllWindows()
