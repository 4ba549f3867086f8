"""The detector, for frames that are chosen one at a time: at once for a file, and in a thread for live sources."""

import math
import queue
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from detrt.core.detections import Detections, Image
from detrt.runtime.backend import Pending

_JOIN_SECONDS = 30


@dataclass(frozen=True, eq=False)
class _Job:
    image: Image
    is_live: bool
    future: "Future[Detections]" = field(default_factory=Future)


class DetectorWorker:
    def __init__(self, submit: Callable[[Sequence[Image]], Pending], batch_size: int) -> None:
        self._submit = submit
        self._batch_size = batch_size
        self._durations: deque[float] = deque(maxlen=9)  # of the latest batches
        self._queue: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._unfinished: list[_Job] = []
        self._began = 0.0  # the batch in hand
        self._thread: threading.Thread | None = None

    @property
    def seconds(self) -> float:
        """How long a batch takes. Until one has run, it is infinite."""
        durations = self._durations.copy()
        return statistics.median_low(durations) if durations else math.inf

    def detect(self, images: Sequence[Image]) -> list[Detections]:
        began = time.perf_counter()
        found = self._submit(images)()
        self._durations.append(time.perf_counter() - began)
        return found

    def start(self, image: Image, is_live: bool) -> "Future[Detections]":
        if not self._thread:
            self._thread = threading.Thread(target=self._work, name="detrt-detector", daemon=True)
            self._thread.start()
        job = _Job(image.copy(), is_live)  # whoever gets the frame meanwhile may draw on it
        self._unfinished = [each for each in self._unfinished if not each.future.done()] + [job]
        self._queue.put(job)
        return job.future

    def delay(self, rivals: int) -> float:
        """How many seconds a camera's frame would wait, if those of so many `rivals` went first.

        A file's frame does not count, since it always has a next one: cameras queue behind it, and so take turns.
        """
        futures = [job.future for job in self._unfinished if job.is_live and not job.future.done()]
        running = sum(future.running() for future in futures)
        batches_before = (len(futures) - running + rivals) // self._batch_size
        delay = batches_before * self.seconds if batches_before else 0.0
        if running:
            delay += max(self._began + self.seconds - time.perf_counter(), 0)
        return delay

    def close(self) -> None:
        for job in self._unfinished:
            job.future.cancel()
        self._queue.put(None)
        if self._thread:
            self._thread.join(_JOIN_SECONDS)

    def _work(self) -> None:
        while True:
            jobs = [self._queue.get()]
            while len(jobs) < self._batch_size and not self._queue.empty():
                jobs.append(self._queue.get())
            self._began = time.perf_counter()
            if wanted := [job for job in jobs if job and job.future.set_running_or_notify_cancel()]:
                self._run(wanted)
            if jobs[-1] is None:
                return

    def _run(self, jobs: Sequence[_Job]) -> None:
        try:
            found = self.detect([job.image for job in jobs])
        except BaseException as error:
            for job in jobs:
                job.future.set_exception(error)
            return
        for job, each in zip(jobs, found, strict=True):
            job.future.set_result(each)
