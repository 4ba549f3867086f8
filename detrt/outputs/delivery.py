"""Hands a run's results to its outputs, its web page and its windows, and finishes them however the run ends."""

import logging
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from enum import Enum, auto
from typing import TYPE_CHECKING

from detrt.core.background import in_background
from detrt.core.progress import Pace
from detrt.outputs.base import Output
from detrt.outputs.files import Stdout
from detrt.outputs.formats import Text
from detrt.outputs.trails import Trails
from detrt.outputs.window import WindowClosedError, Windows, wants_window
from detrt.outputs.writers import OutputWriter
from detrt.runtime.pipeline import Result
from detrt.video.feeds import Feeds

if TYPE_CHECKING:
    from detrt.outputs.web.dashboard import Dashboard

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 5
_SECONDS_BETWEEN_LIVE_REPORTS = 60
_SECONDS_TO_FINISH = 5  # for a live output or for stdout, when the run is stopped


class _Ending(Enum):
    SOURCES_ENDED = auto()
    WINDOW_CLOSED = auto()
    INTERRUPTED = auto()
    FAILED = auto()


class Delivery:
    """Everything that takes results. With no output, page or window, they are printed as text.

    Leaving its `with` block finishes the outputs, and then raises an output's error or the user's Ctrl-C.
    """

    def __init__(
        self, feeds: Feeds, outputs: Sequence[Output], show: bool, web_address: str | None, trails: bool = False
    ) -> None:
        sources = list(feeds.sources.values())
        self._feeds = feeds
        self._web_address = web_address
        self._trails = Trails() if trails else None
        self._windows: Windows | None = None
        if wants_window(show, idle=not (outputs or web_address)):
            self._windows = Windows(sources, feeds.statuses)
        self._has_viewers = bool(web_address or self._windows)
        if not outputs and not self._has_viewers:
            outputs = [Stdout(sources, Text)]
        self._writers = [OutputWriter(output, feeds.live) for output in outputs]
        self._dashboard: Dashboard | None = None
        self._ending = _Ending.FAILED  # until `deliver` knows better
        feeds.files_may_go = self._has_room_for_files

    def __enter__(self) -> "Delivery":
        with ExitStack() as stack:
            stack.callback(self._finish_outputs)
            if self._web_address:
                from detrt.outputs.web.dashboard import Dashboard
                from detrt.outputs.web.server import serving

                self._dashboard = Dashboard(self._feeds.statuses, self._writers)
                stack.enter_context(serving(self._dashboard, self._web_address))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        self._cleanup.close()
        if error_type:
            return
        for writer in self._writers:
            if writer.error:
                raise writer.error
        if self._ending is _Ending.INTERRUPTED:
            raise KeyboardInterrupt

    def name_model(self, name: str, conf: float) -> None:
        """For the web page, which is served before the model has loaded."""
        if self._dashboard:
            self._dashboard.model = name
            self._dashboard.conf = conf

    def deliver(self, results: Generator[list[Result], None, None]) -> None:
        """Returns when the sources end or the user stops the run. Call it from the main thread, as windows need."""
        with ExitStack() as stack:
            stack.enter_context(closing(results))
            batches = self._written(results)
            if self._windows:
                stack.callback(self._windows.close)
                if self._feeds.live:  # a slow window then holds up no output
                    batches = in_background(batches, depth=len(self._feeds.statuses), drop=True)
            stack.enter_context(closing(batches))
            self._ending = self._show(batches)

    def _show(self, batches: Iterable[list[Result]]) -> _Ending:
        try:
            for batch in batches:
                if self._windows:
                    self._windows.show(batch)
        except WindowClosedError:
            return _Ending.WINDOW_CLOSED
        except KeyboardInterrupt:
            return _Ending.INTERRUPTED
        return _Ending.SOURCES_ENDED

    def _written(self, batches: Iterable[list[Result]]) -> Generator[list[Result], None, None]:
        """Hands each batch to the outputs and the page, and passes it on."""
        pace = Pace(_SECONDS_BETWEEN_LIVE_REPORTS if self._feeds.live else _SECONDS_BETWEEN_REPORTS)
        try:
            for batch in batches:
                for result in batch:
                    if self._trails:
                        self._trails.add_to(result)
                    for writer in self._writers:
                        writer.put(result)
                    if self._dashboard:
                        self._dashboard.post(result)
                if self._feeds.live and self._feeds.files_taken:  # beside cameras, no frame is taken ahead
                    self._end_outputs_of_files()
                self._raise_fatal_error()
                if pace.due():
                    self._report("  %d frames in %.0f s", pace.elapsed)
                yield batch
        finally:
            self._report("%d frames in %.1f s.", pace.elapsed)

    def _has_room_for_files(self) -> bool:
        return all(writer.has_room() for writer in self._writers if writer.takes_files)

    def _end_outputs_of_files(self) -> None:
        for writer in self._writers:
            if not writer.output.live:
                writer.end(complete=True)

    def _raise_fatal_error(self) -> None:
        """A failed output ends a run of files. A live run goes on while anything is left to take its results."""
        errors = [writer.error for writer in self._writers if writer.error]
        if not errors:
            return
        has_takers = self._has_viewers or len(errors) < len(self._writers)
        if not (self._feeds.live and has_takers):
            raise errors[0]

    def _report(self, message_for_files: str, seconds: float) -> None:
        for status in self._feeds.statuses:
            if status.live and status.frames:
                log.info("%s", status)
            elif status.frames > 1:
                log.info(message_for_files, status.frames, seconds)

    def _finish_outputs(self) -> None:
        complete = self._ending is not _Ending.FAILED
        cut_short = self._ending is not _Ending.SOURCES_ENDED
        for writer in self._writers:
            writer.end(complete, cut_short)
        in_a_hurry = self._feeds.live or self._ending in (_Ending.INTERRUPTED, _Ending.FAILED)
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        for writer in self._writers:
            may_be_abandoned = writer.output.live or isinstance(writer.output, Stdout)
            writer.join(deadline if in_a_hurry and may_be_abandoned else None)
