"""Reads all sources at once: a thread for each live one, and one that takes the files in turn."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

from detrt.core.errors import DetrtError
from detrt.video.sources import Frame, Source
from detrt.video.sources.losses import DamagedError
from detrt.video.status import Status

log = logging.getLogger(__name__)

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 10.0  # seconds before a reconnection; each failure doubles it
_STEADY_SECONDS = 10  # a connection that lasts this long starts the pauses afresh
_IDLE_SECONDS = 0.1
_JOIN_SECONDS = 3


@dataclass(eq=False)
class _Feed:
    status: Status
    ready: deque[Frame] = field(default_factory=deque)
    last_taken: int = -1


class Feeds:
    """A live source keeps its newest frame and reconnects for ever. Files wait to be taken.

    If no source can be opened at the start, `take` raises, unless `wait`. `quiet` leaves bad files unreported.
    """

    def __init__(self, sources: Sequence[Source], wait: bool = False, quiet: bool = False) -> None:
        self._wait, self._quiet, self._batch = wait, quiet, 1
        self.live = any(source.live for source in sources)
        self.failures: dict[str, str] = {}  # of files that could not be read to their end, by name
        self._damage: dict[str, str] = {}  # of those that could, but with holes
        self.files_may_go: Callable[[], bool] = lambda: True  # holds files back beside live sources
        self._files = [source for source in sources if not source.live]
        self._changed, self._stop = threading.Condition(), threading.Event()
        self._crash: BaseException | None = None
        self._opened = False
        readers = {_Feed(Status(s.name, True)): partial(self._watch, s) for s in sources if s.live}
        if self._files:
            name = self._files[0].name if len(self._files) == 1 else f"{len(self._files)} files"
            readers[_Feed(Status(name, False))] = partial(self._read_files)
        self._turns = deque(readers)  # who has waited longest is first
        self.statuses = [feed.status for feed in readers]
        self._threads = [
            threading.Thread(target=self._guard, args=(read, feed), name="detrt-feed", daemon=True)
            for feed, read in readers.items()
        ]

    def __enter__(self) -> "Feeds":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._stop.set()
            self._changed.notify_all()
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def take(self, batch: int = 1) -> list[tuple[Frame, Status]] | None:
        """Up to `batch` frames, shared fairly. Empty if none came for a moment; None after the last."""
        with self._changed:
            self._batch = batch
            self._changed.notify_all()
            due = self._changed.wait_for(self._due, _IDLE_SECONDS)
            if self._crash:
                raise self._crash
            taken: list[tuple[Frame, Status]] = []
            while due and len(taken) < batch and (feed := next(filter(self._offers, self._turns), None)):
                taken.append((self._take_from(feed), feed.status))
            self._changed.notify_all()
            return None if due and not taken and not self.live else taken

    @property
    def files_taken(self) -> bool:
        """Whether `take` has given the last frame of the last file."""
        with self._changed:
            return all(f.status.state == "ended" and not f.ready for f in self._turns if not f.status.live)

    def raise_failures(self) -> None:
        problems = self.failures | self._damage
        if len(self._files) == 1 and problems:
            raise DetrtError(*problems.values())
        if names := list(problems):
            listed = ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
            how = " in full" if self._damage else ""
            raise DetrtError(f"{len(names)} of {len(self._files)} files could not be read{how}: {listed}")

    def _offers(self, feed: _Feed) -> bool:
        return bool(feed.ready) and (feed.status.live or not self.live or self.files_may_go())

    def _due(self) -> bool:
        if self._crash or self.live:
            return bool(self._crash) or any(map(self._offers, self._turns))
        return len(self._turns[0].ready) >= self._batch or self.statuses[0].state == "ended"

    def _take_from(self, feed: _Feed) -> Frame:
        self._turns.remove(feed)
        self._turns.append(feed)
        frame, status = feed.ready.popleft(), feed.status
        if status.live:
            frame, feed.last_taken = replace(frame, dropped=frame.index - feed.last_taken - 1), frame.index
        status.age, status.dropped, status.waiting_since = frame.age, status.dropped + frame.dropped, None
        return frame

    def _guard(self, read: Callable[[_Feed], None], feed: _Feed) -> None:
        try:
            read(feed)
        except BaseException as error:
            self._crash = error
        with self._changed:
            feed.status.state = "ended"
            self._changed.notify_all()

    def _read_files(self, feed: _Feed) -> None:
        feed.status.connect()
        for source in self._files:
            try:
                with closing(source.frames()) as frames:
                    for frame in frames:
                        with self._changed:
                            feed.ready.append(frame)
                            self._changed.notify_all()
                            self._changed.wait_for(lambda: len(feed.ready) <= self._batch or self._stop.is_set())
                        if self._stop.is_set():
                            return
            except (DetrtError, OSError) as error:
                problems = self._damage if isinstance(error, DamagedError) else self.failures
                problems[source.name] = str(error)
                if (len(self._files) > 1 or self.live) and not self._quiet:
                    log.warning("%s", error)

    def _watch(self, source: Source, feed: _Feed) -> None:
        """Frame numbers and times run on across connections."""
        status, pause, count, start = feed.status, FIRST_PAUSE, 0, None
        while not self._stop.is_set():
            earlier, lasted = count, 0.0
            try:
                for frame in source.frames(self._stop):
                    if status.state != "connected":
                        self._report_connection(status, frame, again=start is not None)
                    start = frame.captured if start is None else start
                    lasted, count = frame.time, earlier + frame.index + 1
                    with self._changed:
                        feed.ready = deque([replace(frame, index=count - 1, time=frame.captured - start)])
                        status.waiting_since = status.waiting_since or frame.captured
                        self._changed.notify_all()
            except (DetrtError, OSError) as error:
                self._report_loss(status, str(error))
            pause = FIRST_PAUSE if lasted > _STEADY_SECONDS else pause
            self._stop.wait(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _report_connection(self, status: Status, frame: Frame, again: bool) -> None:
        self._opened = True
        status.reconnections += again
        status.connect()
        height, width = frame.image.shape[:2]
        log.info("%s %s: %dx%d.", "Reconnected to" if again else "Connected to", status.name, width, height)

    def _report_loss(self, status: Status, problem: str) -> None:
        with self._changed:
            known, status.state, status.problem = status.problem, "disconnected", problem
            if not (self._opened or self._wait) and all(other.problem for other in self.statuses):
                raise DetrtError(problem)
        if problem != known:  # a camera that is down for a week says so once
            log.warning("%s (trying again until it is back)", problem)
