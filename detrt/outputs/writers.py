"""Gives each output a thread and a queue, so that a slow or failed one does not hold up live detection."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from detrt.core.errors import DetrtError
from detrt.outputs.base import Output
from detrt.runtime.pipeline import Result
from detrt.video.status import Status

log = logging.getLogger(__name__)

RETRY_SECONDS = 10.0
_MAX_QUEUED_PICTURES = 8
_MAX_QUEUED_RECORDS = 1024  # results with no pixels
_SECONDS_BETWEEN_WARNINGS = 600
_SILENT_SECONDS = 1.5  # with no frame from a lost camera, after which its output is flushed


def _without_pixels(result: Result) -> Result:
    """The frame keeps its size, and its memory can be freed."""
    blank = np.broadcast_to(np.uint8(0), result.frame.image.shape)
    return replace(result, frame=replace(result.frame, image=blank))


class OutputWriter:
    """Writes one output from a queue, in a thread of its own.

    In a `live` run, a full queue skips live frames and a failed output is tried again. Otherwise `put` waits.
    """

    def __init__(self, output: Output, live: bool) -> None:
        self.output = output
        self.takes_files = not all(source.live for source in output.sources.values())
        self.skipped = 0  # frames
        self.problem = ""  # why it is not writing
        self.error: BaseException | None = None  # what ended it for good
        self._live = live
        self._queue: deque[Result] = deque()
        self._capacity = _MAX_QUEUED_PICTURES if output.drawn else _MAX_QUEUED_RECORDS
        self._changed = threading.Condition()
        self._ending = False
        self._complete = False
        self._cut_short = False
        self._retry_at = 0.0
        self._warn_at = 0.0
        self._thread = threading.Thread(target=self._run, name="detrt-output", daemon=True)
        self._thread.start()

    def has_room(self) -> bool:
        """A failed output always has, so that nothing waits for it."""
        return len(self._queue) < self._capacity or self.error is not None

    def put(self, result: Result) -> None:
        """Queues `result`, if it is from one of the output's sources."""
        if result.frame.source not in self.output.sources:
            return
        if not self.output.drawn:
            result = _without_pixels(result)
        with self._changed:
            if not self._live:
                self._changed.wait_for(self.has_room)
            is_too_late = result.status.live and not self.has_room()
            if self.error is None and not is_too_late:
                self._queue.append(result)
                self._changed.notify_all()
                return
            self.skipped += 1
        if self.error is None and time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            log.warning("%s cannot keep up, so it skips frames. Lower --fps or --resolution.", self.output.name)

    def end(self, complete: bool, cut_short: bool = False) -> None:
        """Tells it to write what is queued, and close the output. Only the first call counts."""
        with self._changed:
            if not self._ending:
                self._ending = True
                self._complete = complete
                self._cut_short = cut_short
            self._changed.notify_all()

    def join(self, deadline: float | None) -> None:
        """Waits for it to end, at most until `deadline` on the monotonic clock, and warns of frames that it lacks."""
        self._thread.join(None if deadline is None else max(deadline - time.monotonic(), 0))
        if self._thread.is_alive():
            log.warning("%s is stuck, and lacks its last frames.", self.output.name)
        elif self.skipped:
            log.warning("%s lacks %d frames.", self.output.name, self.skipped)

    def _run(self) -> None:
        try:
            while result := self._next():
                self._attempt(partial(self.output.write, result))
                if result.status.live and self._camera_is_lost(result.status):
                    self._attempt(self.output.flush)
            self.output.cut_short = self._cut_short
            self.output.close(self._complete)
        except BaseException as error:
            self._note_failure(error)
            with self._changed:
                self.error = DetrtError(self.problem) if _can_be_mended(error) else error
                self._changed.notify_all()

    def _has_work(self) -> bool:
        return bool(self._queue) or self._ending

    def _next(self) -> Result | None:
        """None at the end."""
        with self._changed:
            self._changed.wait_for(self._has_work)
            self._changed.notify_all()
            return self._queue.popleft() if self._queue else None

    def _camera_is_lost(self, status: Status) -> bool:
        """Waits until there is more to do, or until the camera has been disconnected for a while."""
        with self._changed:
            while not self._changed.wait_for(self._has_work, _SILENT_SECONDS):
                if status.state == "disconnected":
                    return True
        return False

    def _attempt(self, write: Callable[[], None]) -> None:
        """After a live output has failed, frames are skipped until it is time to try again."""
        if time.monotonic() < self._retry_at:
            self._skip()
            return
        try:
            write()
        except (OSError, DetrtError) as error:
            is_retried = self._live and self.output.live and _can_be_mended(error)
            if not is_retried:
                raise
            self._note_failure(error)
            self._retry_at = time.monotonic() + RETRY_SECONDS
            self._skip()
            return
        if self.problem and time.monotonic() > self._retry_at + RETRY_SECONDS:  # a header alone proves little
            self.problem = ""
            log.info("%s is being written again.", self.output.name)

    def _skip(self) -> None:
        with self._changed:
            self.skipped += 1

    def _note_failure(self, error: BaseException) -> None:
        with suppress(Exception):
            self.output.close(complete=False)
        problem = str(error) or repr(error)
        if isinstance(error, OSError):
            cure = "Its reader has gone" if isinstance(error, BrokenPipeError) else "Check the disk and its free space"
            problem = f"Cannot write {self.output.name}: {error.strerror}. {cure}."
        is_news = problem != self.problem
        self.problem = problem
        if self._live and is_news:
            log.warning("%s", problem)


def _can_be_mended(error: BaseException) -> bool:
    """As a full disk can be. A bug cannot, nor can a pipe whose reader has gone."""
    return isinstance(error, OSError | DetrtError) and not isinstance(error, BrokenPipeError)
