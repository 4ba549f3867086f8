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
_PICTURES, _RECORDS = 8, 1024  # how many may wait
_SECONDS_BETWEEN_WARNINGS = 600
_SILENT_SECONDS = 1.5


class OutputWriter:
    """In a `live` run, a full queue skips live frames and a failed output is tried again. Else `put` waits."""

    def __init__(self, output: Output, live: bool) -> None:
        self.output, self._live = output, live
        self.takes_files = not all(source.live for source in output.sources.values())
        self.skipped = 0
        self.problem = ""  # why it is not writing
        self.error: BaseException | None = None  # what ended it for good
        self._queue: deque[Result] = deque()
        self._changed = threading.Condition()
        self._complete: bool | None = None  # set when it is told to end
        self._cut_short = False
        self._retry_at = self._warn_at = 0.0
        self._thread = threading.Thread(target=self._run, name="detrt-output", daemon=True)
        self._thread.start()

    def has_room(self) -> bool:
        return len(self._queue) < (_PICTURES if self.output.drawn else _RECORDS) or self.error is not None

    def put(self, result: Result) -> None:
        if result.frame.source not in self.output.sources:
            return
        if not self.output.drawn:  # keeps the size, and lets the pixels go
            blank = np.broadcast_to(np.uint8(0), result.frame.image.shape)
            result = replace(result, frame=replace(result.frame, image=blank))
        with self._changed:
            self._changed.wait_for(lambda: self._live or self.has_room())
            if self.error is None and (self.has_room() or not result.status.live):
                self._queue.append(result)
                self._changed.notify_all()
                return
            self.skipped += 1
        if self.error is None and time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            log.warning("%s cannot keep up, so it skips frames. Lower --fps or --resolution.", self.output.name)

    def end(self, complete: bool, cut_short: bool = False) -> None:
        """Tells it to write what is queued, and close. Only the first call counts."""
        with self._changed:
            if self._complete is None:
                self._complete, self._cut_short = complete, cut_short
            self._changed.notify_all()

    def join(self, deadline: float | None) -> None:
        self._thread.join(None if deadline is None else max(deadline - time.monotonic(), 0))
        if self._thread.is_alive():
            log.warning("%s is stuck, and lacks its last frames.", self.output.name)
        elif self.skipped:
            log.warning("%s lacks %d frames.", self.output.name, self.skipped)

    def _next(self) -> Result | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._complete is not None)
            self._changed.notify_all()
            return self._queue.popleft() if self._queue else None

    def _falls_silent(self, status: Status) -> bool:
        """Waits for more to do, or else until the camera has been gone for a while."""
        with self._changed:
            while not self._changed.wait_for(lambda: self._queue or self._complete is not None, _SILENT_SECONDS):
                if status.state == "disconnected":
                    return True
        return False

    def _run(self) -> None:
        try:
            while result := self._next():
                self._write(partial(self.output.write, result))
                if result.status.live and self._falls_silent(result.status):
                    self._write(self.output.flush)
            self.output.cut_short = self._cut_short
            self.output.close(bool(self._complete))
        except BaseException as error:
            self._fail(error)
            expected = isinstance(error, OSError | DetrtError) and not isinstance(error, BrokenPipeError)
            with self._changed:
                self.error = DetrtError(self.problem) if expected else error
                self._changed.notify_all()

    def _write(self, write: Callable[[], None]) -> None:
        if time.monotonic() >= self._retry_at:
            try:
                write()
                if self.problem and time.monotonic() > self._retry_at + RETRY_SECONDS:  # a header alone proves little
                    self.problem = ""
                    log.info("%s is being written again.", self.output.name)
                return
            except (OSError, DetrtError) as error:
                if not (self._live and self.output.live) or isinstance(error, BrokenPipeError):
                    raise
                self._fail(error)
                self._retry_at = time.monotonic() + RETRY_SECONDS
        with self._changed:
            self.skipped += 1

    def _fail(self, error: BaseException) -> None:
        with suppress(Exception):
            self.output.close(False)
        known, self.problem = self.problem, str(error) or repr(error)
        if isinstance(error, OSError):
            cure = "Its reader has gone" if isinstance(error, BrokenPipeError) else "Check the disk and its free space"
            self.problem = f"Cannot write {self.output.name}: {error.strerror}. {cure}."
        if self._live and self.problem != known:
            log.warning("%s", self.problem)
