"""The per-frame pipeline with tracking.

feeds -> the detector, on frames that are known ahead to need it -> each source's follower -> the stages -> results
                                    the detector, on frames that a schedule asks for <-+
"""

import itertools
import statistics
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass

from detrt.core.detections import Detections, Image
from detrt.core.errors import DetrtError
from detrt.core.manifest import Manifest
from detrt.runtime.backend import Pending
from detrt.runtime.pipeline import Pipeline, Result, Stage
from detrt.tracking.follower import Follower, Interest
from detrt.tracking.options import TrackingOptions
from detrt.tracking.schedule import AutoSchedule, FixedSchedule, Schedule
from detrt.tracking.worker import DetectorWorker
from detrt.video.feeds import Feeds
from detrt.video.sources import Source
from detrt.video.status import Status

_FRAMES_AHEAD = 8  # are decoded while the detector works
_STALLED_FRAMES = 5  # a camera that has sent nothing for so many frame periods holds up no other


class _Stride(Stage):
    """Lets every so many frames of a source through to the detector, or none."""

    def __init__(self, stride: int | None) -> None:
        self._stride = stride
        self._counter = itertools.count()

    def before_detector(self, result: Result) -> None:
        result.detected = self._stride is not None and next(self._counter) % self._stride == 0


@dataclass
class _Followed:
    """One file, or one connection to a live source."""

    name: tuple[str, int]  # the source's, and the number of its connection
    follower: Follower
    stages: Sequence[Stage]
    late: "Future[Detections] | None" = None  # of the frame that the detector's thread has
    stalls_at: float = 0.0  # on the monotonic clock

    def take_late(self) -> Detections:
        assert self.late
        found = self.late.result()
        self.late = None
        return found

    def through_stages(self, results: list[Result]) -> list[Result]:
        for result in results:
            for stage in self.stages:
                stage.after_detector(result)
        return results


class TrackingPipeline:
    """Like `Pipeline`, but the stages get each frame's tracks in place of its detections, and only `after_detector`.

    `inspect` is given the detector's own output.
    """

    def __init__(
        self,
        feeds: Feeds,
        manifest: Manifest,
        submit: Callable[[Sequence[Image]], Pending],
        stages_for: Callable[[Source], Sequence[Stage]],
        inspect: Callable[[Detections], None],
        options: TrackingOptions,
        interest: Interest,
    ) -> None:
        if manifest.panoptic:
            raise DetrtError(
                "A panoptic model's masks cannot be tracked. Leave out --track and --every, or use a model for boxes."
            )
        self._feeds = feeds
        self._batch_size = manifest.batch
        self._stages_for = stages_for
        self._inspect = inspect
        self._options = options
        self._interest = interest
        self._frames = Pipeline(feeds, manifest, submit, lambda source: [_Stride(self._known_stride())])
        self._worker = DetectorWorker(submit, manifest.batch)
        self._ids = itertools.count(1)  # shared, so that no two objects of a run have the same
        self._followed: dict[Status, _Followed] = {}
        self._waiting: list[Result] = []  # a file's frames, behind one that the detector's thread has

    def results(self) -> Generator[list[Result], None, None]:
        """Each source's frames in order. A list is empty while no frame comes, or while frames are held back."""
        ahead = max(_FRAMES_AHEAD // self._batch_size, 1)
        with closing(self._worker), closing(self._frames.results(ahead)) as batches:
            for batch in batches:
                ready = []
                for result in batch:
                    ready += self._follow(result)
                yield ready + self._follow_waiting_file()
            for followed in self._followed.values():
                yield followed.through_stages(followed.follower.finish())

    def _known_stride(self) -> int | None:
        """None where a frame's need of the detector is known only once the frames before it are tracked."""
        every = self._options.every
        if every is None:
            return 1
        return None if every == "auto" or self._feeds.live else every

    def _follow(self, result: Result) -> list[Result]:
        """Takes a source's next frame, and returns those that are ready."""
        if self._waiting and not result.status.live:
            self._waiting.append(result)
            return []
        name = result.frame.source, result.frame.connection
        followed = self._followed.get(result.status)
        ready = []
        if followed is None or followed.name != name:
            if followed:
                ready = followed.through_stages(followed.follower.finish())
            followed = self._followed[result.status] = self._begin(name, result.frame.rate)

        if followed.late and followed.late.done():
            found = followed.take_late()
            self._inspect(found)
            followed.follower.correct_late(found)
        followed.follower.advance(result)
        followed.stalls_at = time.monotonic() + _STALLED_FRAMES / result.frame.rate

        if result.detected:  # ahead of time
            return ready + self._conclude(followed, result, result.candidates)
        if followed.late or self._known_stride() or not self._wants_detector(followed):
            return ready + self._conclude(followed, result)
        return ready + self._detect(followed, result)

    def _detect(self, followed: _Followed, result: Result) -> list[Result]:
        """A file's frame waits for its detections, and a camera's goes on without them."""
        image = result.frame.image
        if not self._feeds.live:
            (found,) = self._worker.detect([image])
            return self._conclude(followed, result, found)
        if not result.status.live:
            followed.late = self._worker.start(image, is_live=False)
            self._waiting.append(result)
            self._feeds.holds_file_frame = True
            return []
        period = 1 / result.frame.rate
        if self._worker.delay(self._count_rivals(followed)) < period:  # else its next frame loses nothing by waiting
            followed.late = self._worker.start(image, is_live=True)
            followed.follower.await_detections()
            result.detected = True
        return self._conclude(followed, result)

    def _follow_waiting_file(self) -> list[Result]:
        """Beside cameras, a file goes on once the detector has done its frame."""
        if not self._waiting:
            return []
        first, *others = self._waiting
        followed = self._followed[first.status]
        if not (followed.late and followed.late.done()):
            return []
        self._waiting = []
        self._feeds.holds_file_frame = False
        ready = self._conclude(followed, first, followed.take_late())
        for result in others:
            ready += self._follow(result)
        return ready

    def _conclude(self, followed: _Followed, result: Result, found: Detections | None = None) -> list[Result]:
        if found is not None:
            result.detected = True
            self._inspect(found)
            followed.follower.correct(found)
        return followed.through_stages(followed.follower.conclude(result))

    def _begin(self, name: tuple[str, int], rate: float) -> _Followed:
        looks_ahead = self._options.look_ahead and not self._feeds.live
        every = self._options.every
        if every == "auto":
            schedule: Schedule = AutoSchedule(rate, looks_ahead, self._interest.classes)
        else:
            schedule = FixedSchedule(every or 1)
        follower = Follower(self._interest, self._ids, schedule, looks_ahead)
        return _Followed(name, follower, self._stages_for(self._feeds.sources[name[0]]))

    def _wants_detector(self, followed: _Followed) -> bool:
        follower = followed.follower
        if follower.schedule.is_due:
            return True
        return self._options.every == "auto" and self._worker.seconds <= statistics.median(follower.carrying_seconds)

    def _count_rivals(self, followed: _Followed) -> int:
        """The cameras that need the detector more."""
        now = time.monotonic()
        need = max(followed.follower.schedule.need, 1)
        cameras = [other for status, other in self._followed.items() if status.live and now < other.stalls_at]
        return sum(other.follower.schedule.need > need for other in cameras)
