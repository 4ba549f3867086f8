"""Reads all sources at once: a thread for each live one, and one that takes the files in turn."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

from detrt.core.detections import size_of
from detrt.core.errors import DetrtError
from detrt.video.frame import Frame
from detrt.video.sources import Source
from detrt.video.sources.losses import DamagedError
from detrt.video.status import Status

log = logging.getLogger(__name__)

FIRST_PAUSE = 0.5  # seconds before a reconnection; each failure doubles it
LONGEST_PAUSE = 10.0
_STEADY_SECONDS = 10  # a connection that lasts this long starts the pauses afresh
_IDLE_SECONDS = 0.1
_JOIN_SECONDS = 3
_NAMES_SHOWN = 5


@dataclass(eq=False)
class _Feed:
    """The frames that wait to be taken: of one live source, or of all files."""

    status: Status
    ready: deque[Frame] = field(default_factory=deque)
    last_taken: int = -1  # a frame's index
    # A live source's frame numbers and times run on across connections.
    next_index: int = 0
    first_captured: float | None = None


class Feeds:
    """A live source keeps its newest frame and reconnects for ever. Files wait to be taken.

    If no source can be opened at the start, `take` raises, unless `wait`. `quiet` leaves bad files unreported.
    """

    def __init__(self, sources: Sequence[Source], wait: bool = False, quiet: bool = False) -> None:
        self.sources = {source.name: source for source in sources}
        self.live = any(source.live for source in sources)
        self.failures: dict[str, str] = {}  # of files that could not be read to their end, by name
        self.files_may_go: Callable[[], bool] = lambda: True  # holds files back beside live sources
        self.holds_file_frame = False  # set it while a file's frame waits for the detector beside live sources
        self._damage: dict[str, str] = {}  # of files that were read to their end, but have holes
        self._files = [source for source in sources if not source.live]
        self._wait = wait
        self._quiet = quiet
        self._batch_size = 1
        self._changed = threading.Condition()
        self._stop = threading.Event()
        self._crash: BaseException | None = None  # what ended a reading thread
        self._has_connected = False

        self._turns: deque[_Feed] = deque()  # the one that has waited longest is first
        self._threads: list[threading.Thread] = []
        for source in sources:
            if source.live:
                self._add_feed(Status(source.name, live=True), partial(self._read_live, source))
        if self._files:
            name = self._files[0].name if len(self._files) == 1 else f"{len(self._files)} files"
            self._add_feed(Status(name, live=False), self._read_files)
        self.statuses = [feed.status for feed in self._turns]

    def _add_feed(self, status: Status, read: Callable[[_Feed], None]) -> None:
        feed = _Feed(status)
        self._turns.append(feed)
        self._threads.append(threading.Thread(target=self._run, args=(read, feed), name="detrt-feed", daemon=True))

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

    def take(self, batch_size: int = 1) -> list[tuple[Frame, Status]] | None:
        """Up to `batch_size` frames, shared fairly. Empty if none came for a moment; None after the last."""
        with self._changed:
            self._batch_size = batch_size
            self._changed.notify_all()
            is_ready = self._changed.wait_for(self._batch_is_ready, _IDLE_SECONDS)
            if self._crash:
                raise self._crash
            if not is_ready:
                return []
            taken: list[tuple[Frame, Status]] = []
            while len(taken) < batch_size:
                feed = next(filter(self._has_frame, self._turns), None)
                if feed is None:
                    break
                taken.append((self._take_from(feed), feed.status))
            self._changed.notify_all()
            return taken if taken or self.live else None

    @property
    def files_taken(self) -> bool:
        """Whether `take` has given the last frame of the last file, and that is no longer held."""
        if self.holds_file_frame:
            return False
        with self._changed:
            return all(feed.status.state == "ended" and not feed.ready for feed in self._turns if not feed.status.live)

    def raise_failures(self) -> None:
        """Raises if any file could not be read in full."""
        problems = self.failures | self._damage
        if not problems:
            return
        if len(self._files) == 1:
            raise DetrtError(*problems.values())
        names = list(problems)
        listed = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
        how = " in full" if self._damage else ""
        raise DetrtError(f"{len(names)} of {len(self._files)} files could not be read{how}: {listed}")

    def _has_frame(self, feed: _Feed) -> bool:
        if not feed.ready:
            return False
        is_file_beside_cameras = self.live and not feed.status.live
        if not is_file_beside_cameras:
            return True
        return self.files_may_go() and not self.holds_file_frame

    def _batch_is_ready(self) -> bool:
        """Files fill a batch, unless they have ended. A live frame waits for no other."""
        if self._crash:
            return True
        if self.live:
            return any(map(self._has_frame, self._turns))
        files = self._turns[0]
        return len(files.ready) >= self._batch_size or files.status.state == "ended"

    def _take_from(self, feed: _Feed) -> Frame:
        self._turns.remove(feed)
        self._turns.append(feed)
        frame = feed.ready.popleft()
        status = feed.status
        if status.live:
            frame = replace(frame, dropped=frame.index - feed.last_taken - 1)
            feed.last_taken = frame.index
        status.age = frame.age
        status.dropped += frame.dropped
        status.waiting_since = None
        return frame

    def _run(self, read: Callable[[_Feed], None], feed: _Feed) -> None:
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
                self._read_file(source, feed)
            except (DetrtError, OSError) as error:
                problems = self._damage if isinstance(error, DamagedError) else self.failures
                problems[source.name] = str(error)
                run_goes_on = len(self._files) > 1 or self.live
                if run_goes_on and not self._quiet:
                    log.warning("%s", error)
            if self._stop.is_set():
                return

    def _read_file(self, source: Source, feed: _Feed) -> None:
        with closing(source.frames()) as frames:
            for frame in frames:
                with self._changed:
                    feed.ready.append(frame)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: len(feed.ready) <= self._batch_size or self._stop.is_set())
                if self._stop.is_set():
                    return

    def _read_live(self, source: Source, feed: _Feed) -> None:
        pause = FIRST_PAUSE
        while not self._stop.is_set():
            seconds_connected = self._read_connection(source, feed)
            if seconds_connected > _STEADY_SECONDS:
                pause = FIRST_PAUSE
            self._stop.wait(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _read_connection(self, source: Source, feed: _Feed) -> float:
        """Returns how many seconds it lasted."""
        status = feed.status
        first_index = feed.next_index
        seconds = 0.0
        try:
            for frame in source.frames(self._stop):
                if status.state != "connected":
                    self._report_connection(status, frame, again=feed.first_captured is not None)
                seconds = frame.time
                self._offer_newest(feed, frame, first_index + frame.index)
        except (DetrtError, OSError) as error:
            self._report_loss(status, str(error))
        return seconds

    def _offer_newest(self, feed: _Feed, frame: Frame, index: int) -> None:
        if feed.first_captured is None:
            feed.first_captured = frame.captured
        feed.next_index = index + 1
        seconds = frame.captured - feed.first_captured
        frame = replace(frame, index=index, time=seconds, connection=feed.status.reconnections)
        with self._changed:
            feed.ready = deque([frame])
            feed.status.waiting_since = feed.status.waiting_since or frame.captured
            self._changed.notify_all()

    def _report_connection(self, status: Status, frame: Frame, again: bool) -> None:
        self._has_connected = True
        if again:
            status.reconnections += 1
        status.connect()
        log.info("%s %s: %dx%d.", "Reconnected to" if again else "Connected to", status.name, *size_of(frame.image))

    def _report_loss(self, status: Status, problem: str) -> None:
        with self._changed:
            is_news = problem != status.problem
            status.state = "disconnected"
            status.problem = problem
            nothing_opened = not self._has_connected and all(other.problem for other in self.statuses)
            if nothing_opened and not self._wait:
                raise DetrtError(problem)
        if is_news:  # a camera that is down for a week says so once
            log.warning("%s (trying again until it is back)", problem)
