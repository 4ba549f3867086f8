"""Drives sources through a detector to outputs."""

import logging
import math
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from detrt.api.arguments import CONF_FOR_SCORING, DetectorOptions, RunArguments
from detrt.api.detector import Detector
from detrt.core.background import in_background
from detrt.core.canvas import Size
from detrt.core.detections import size_of
from detrt.core.errors import DetrtError
from detrt.core.progress import Pace
from detrt.datasets.coco_ids import IdsFromLabels, IdsFromNames
from detrt.families.names import classify
from detrt.outputs.files import Stdout
from detrt.outputs.formats import CocoIds, Text
from detrt.outputs.lanes import Lane
from detrt.outputs.names import Protected
from detrt.outputs.plan import plan_outputs, wants_coco_results
from detrt.outputs.window import WindowClosedError, Windows, wants_window
from detrt.runtime.pipeline import Result
from detrt.video.capture.settings import SourceSettings
from detrt.video.feeds import Feeds
from detrt.video.options import SourceOptions
from detrt.video.sources import Source, find_sources
from detrt.video.status import Status

if TYPE_CHECKING:
    from detrt.outputs.web.board import Board

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 5
_SECONDS_BETWEEN_LIVE_REPORTS = 60
_SECONDS_TO_FINISH = 5  # for outputs, when the run is stopped
_SECONDS_FOR_OTHER_CAMERAS = 10  # to show their frame size, once one source has
_ANY_LANDSCAPE = 1333, 800


def _sizes_to_fit(sources: Sequence[Source], wait: bool) -> list[Size]:
    """The frame sizes that a named model needs canvases for: each camera's, and the first file's."""
    images = {source.name for source in sources if source.kind == "image"}
    sizes: dict[Status, Size] = {}
    deadline = math.inf
    with Feeds(sources, wait=wait, quiet=True) as feeds:
        while (taken := feeds.take()) is not None:
            for frame, status in taken:
                width, height = size_of(frame.image)
                if frame.source in images:  # their sizes vary, so they share one canvas for each orientation
                    width, height = _ANY_LANDSCAPE if width >= height else _ANY_LANDSCAPE[::-1]
                sizes.setdefault(status, (width, height))
                deadline = min(deadline, time.monotonic() + _SECONDS_FOR_OTHER_CAMERAS)
            all_answered = all(status in sizes or status.problem for status in feeds.statuses if status.live)
            if sizes and (all_answered or time.monotonic() > deadline):
                return [sizes.get(status, _ANY_LANDSCAPE) for status in feeds.statuses]
    feeds.raise_failures()
    return []


def _delivered(
    batches: Iterable[list[Result]], feeds: Feeds, lanes: Sequence[Lane], board: "Board | None", watched: bool
) -> Generator[list[Result], None, None]:
    """Hands each batch to the outputs, and passes it on. A live run ends only when nobody is left to get it."""
    pace = Pace(_SECONDS_BETWEEN_LIVE_REPORTS if feeds.live else _SECONDS_BETWEEN_REPORTS)
    try:
        for batch in batches:
            for result in batch:
                for lane in lanes:
                    lane.put(result)
                if board:
                    board.post(result)
            if feeds.live and feeds.files_taken:  # beside cameras, nothing is taken ahead of its delivery
                for lane in lanes:
                    if not lane.output.live:
                        lane.end(complete=True)
            errors = [lane.error for lane in lanes if lane.error]
            if errors and not (feeds.live and (watched or len(errors) < len(lanes))):
                raise errors[0]
            if pace.due():
                _report(feeds, pace.elapsed, "  %d frames in %.0f s")
            yield batch
    finally:
        _report(feeds, pace.elapsed, "%d frames in %.1f s.")


def _report(feeds: Feeds, seconds: float, of_files: str) -> None:
    for status in feeds.statuses:
        if status.live and status.frames:
            log.info("%s", status)
        elif status.frames > 1:
            log.info(of_files, status.frames, seconds)


def _finish(lanes: Sequence[Lane], complete: bool, stopped: bool, early: bool) -> None:
    """A run that ends `early` waits only briefly for a live output, or for whoever reads stdout."""
    for lane in lanes:
        lane.end(complete, cut_short=stopped)
    deadline = time.monotonic() + _SECONDS_TO_FINISH
    for lane in lanes:
        lane.join(deadline if early and (lane.output.live or isinstance(lane.output, Stdout)) else None)


def _coco_ids(sources: Sequence[Source], targets: Sequence[str], labels: Path | None) -> CocoIds | None:
    if wants_coco_results(targets):
        return IdsFromLabels(sources, labels) if labels else IdsFromNames(sources)
    if labels:
        raise DetrtError("--ids gives the ids for COCO results, and no output is one. Add -o results.json.")
    return None


def run(arguments: RunArguments) -> None:
    """All of `detrt run`. Ctrl-C finishes the outputs and is then raised again."""
    model = str(arguments.model)
    ids = Path(arguments.ids) if arguments.ids else None
    wait = arguments.wait
    web = arguments.web_address or ("127.0.0.1:8080" if arguments.web else None)
    if "://" in model:
        raise DetrtError("The first argument is a URL, but must be the model: detrt run MODEL SOURCE...")
    sources = find_sources(arguments.sources, SourceSettings(**arguments.given(SourceOptions)))
    feeds = Feeds(sources, wait=wait)
    files = [source.address for source in sources if not source.live]
    inputs = [Path(name) for name in (model, f"{model}.json", ids, *files) if name]
    output_names = list(map(str, arguments.outputs))
    coco_ids = _coco_ids(sources, output_names, ids)
    options = arguments.given(DetectorOptions)
    if ids:
        options.setdefault("conf", CONF_FOR_SCORING)
    outputs = plan_outputs(
        output_names, sources, Protected(inputs, arguments.overwrite), arguments.segment, feeds.failures, coco_ids
    )
    windows = Windows(sources, feeds.statuses) if wants_window(arguments.show, idle=not (outputs or web)) else None
    lanes = [Lane(output, feeds.live) for output in outputs or ([] if web or windows else [Stdout(sources, Text)])]
    feeds.files_may_go = lambda: all(lane.has_room() for lane in lanes if lane.takes_files)
    board, complete, stopped, interrupted = None, False, True, False
    with ExitStack() as stack:
        stack.callback(lambda: _finish(lanes, complete, stopped, early=feeds.live or interrupted or not complete))
        if web:
            from detrt.outputs.web.board import Board
            from detrt.outputs.web.server import serving

            board = Board(feeds.statuses, lanes)
            stack.enter_context(serving(board, web))
        like = None if classify(model)[0] == "ready" else _sizes_to_fit(sources, wait)
        detector = stack.enter_context(Detector(model, classes=arguments.classes, like=like, **options))
        if coco_ids:
            coco_ids.learn_classes(detector.labels)
        if board:
            board.model, board.conf = Path(model).name, detector.conf
        results = stack.enter_context(closing(detector.results(feeds)))
        batches = _delivered(results, feeds, lanes, board, watched=bool(web or windows))
        if windows:
            stack.callback(windows.close)
            if feeds.live:  # windows need the main thread
                batches = in_background(batches, depth=len(feeds.statuses), drop=True)
        stack.enter_context(closing(batches))
        try:
            with suppress(WindowClosedError):
                for batch in batches:
                    if windows:
                        windows.show(batch)
                stopped = False
            complete = True
        except KeyboardInterrupt:
            complete = interrupted = True
    for lane in lanes:
        if lane.error:
            raise lane.error
    if interrupted:
        raise KeyboardInterrupt
    feeds.raise_failures()
