"""The per-frame pipeline: each frame goes from the feeds through a list of stages, with the detector in the middle.

feeds -> each stage's before_detector -> the detector, in batches -> each stage's after_detector -> results
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detrt.core.background import in_background
from detrt.core.detections import Detections, Image
from detrt.core.manifest import Manifest
from detrt.runtime.backend import Pending
from detrt.video.feeds import Feeds
from detrt.video.frame import Frame
from detrt.video.sources import Source
from detrt.video.status import Status

_MOST_BATCH_BYTES = 128 << 20  # of frames, past which a batch waits for no more


@dataclass(eq=False)
class Result:
    """One frame and what is known of it. The stages fill it in, and the outputs read it."""

    frame: Frame
    found: Detections  # what the user gets
    candidates: Detections  # whatever their confidence
    status: Status
    fps: float = 0.0
    latency: float = 0.0  # seconds
    detected: bool = True  # a stage clears this before the detector, and the frame then skips it
    trails: Sequence[NDArray[np.int32]] = ()  # with --trails, the recent path of each of `found`: [K, 2]


class Stage:
    """One step of the pipeline. Each of its two methods is given a source's frames in order.

    A file's frames are submitted ahead: `before_detector` is then called from another thread, some batches
    before `after_detector`.
    """

    def before_detector(self, result: Result) -> None:
        """`result` has no detections yet."""

    def after_detector(self, result: Result) -> None:
        """The detector's output is in `result.candidates`, which is empty if the frame skipped it."""


@dataclass(eq=False)
class _SourceStages:
    """The stages of one file, or of one connection to a live source."""

    source: str
    connection: int
    stages: Sequence[Stage]


@dataclass(eq=False)
class _StartedBatch:
    results: list[Result]
    stages: list[Sequence[Stage]]  # for each result
    pending: Pending | None  # None if no frame needs the detector

    @property
    def images(self) -> list[Image]:
        """Those for the detector."""
        return [result.frame.image for result in self.results if result.detected]


class Pipeline:
    """Runs `feeds` through the stages and the detector, to which `submit` gives a batch.

    `stages_for` is called for each file and for each connection to a live source. The state of a stage that it
    makes anew is thus that source's alone, and starts afresh after a reconnection.
    """

    def __init__(
        self,
        feeds: Feeds,
        manifest: Manifest,
        submit: Callable[[Sequence[Image]], Pending],
        stages_for: Callable[[Source], Sequence[Stage]],
    ) -> None:
        self._feeds = feeds
        self._batch_size = manifest.batch
        self._no_detections = Detections.from_records([], manifest.labels)
        self._submit = submit
        self._stages_for = stages_for
        self._current: dict[Status, _SourceStages] = {}  # files come in turn and share a status, so this stays small

    def results(self, ahead: int = 1) -> Generator[list[Result], None, None]:
        """One list for each batch, and an empty one now and then while no frame comes.

        Files are submitted `ahead` by so many batches, which keeps a GPU busy. Live frames would only grow old in
        its queue, so each is taken when its result is asked for.
        """
        batches = self._started_batches()
        if not self._feeds.live:
            batches = in_background(batches, depth=ahead)
        with self._feeds, closing(batches):
            for batch in batches:
                yield self._finish(batch)

    def _started_batches(self) -> Generator[_StartedBatch, None, None]:
        while (taken := self._feeds.take(self._batch_size)) is not None:
            batch = _StartedBatch([], [], None)
            self._add(batch, taken)
            while (room := self._room_in(batch)) and (taken := self._feeds.take(room)):
                self._add(batch, taken)
            if images := batch.images:
                batch.pending = self._submit(images)
            yield batch

    def _add(self, batch: _StartedBatch, taken: Sequence[tuple[Frame, Status]]) -> None:
        for frame, status in taken:
            result = Result(frame, self._no_detections, self._no_detections, status)
            stages = self._stages_of(frame, status)
            for stage in stages:
                stage.before_detector(result)
            batch.results.append(result)
            batch.stages.append(stages)

    def _room_in(self, batch: _StartedBatch) -> int:
        """A part-filled batch costs as much as a full one, so a file's is filled up where frames skip the detector."""
        held = sum(result.frame.image.nbytes for result in batch.results)
        if self._feeds.live or not batch.images or held > _MOST_BATCH_BYTES:
            return 0
        return self._batch_size - len(batch.images)

    def _finish(self, batch: _StartedBatch) -> list[Result]:
        detections = iter(batch.pending() if batch.pending else ())
        for result, stages in zip(batch.results, batch.stages, strict=True):
            if result.detected:
                result.candidates = next(detections)
            for stage in stages:
                stage.after_detector(result)
        return batch.results

    def _stages_of(self, frame: Frame, status: Status) -> Sequence[Stage]:
        current = self._current.get(status)
        if current is None or current.source != frame.source or current.connection != frame.connection:
            stages = self._stages_for(self._feeds.sources[frame.source])
            current = _SourceStages(frame.source, frame.connection, stages)
            self._current[status] = current
        return current.stages
