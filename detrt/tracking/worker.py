"""The detector, for frames that are chosen one at a time: at once for a file, and in a thread for live sources."""

import math
import queue
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from detrt.core.detections import Detections, Image
from detrt.runtime.backend import Pending

_Job = tuple[Image, "Future[Detections]"]
_JOIN_SECONDS = 30


class DetectorWorker:
    def __init__(self, submit: Callable[[Sequence[Image]], Pending], batch_size: int) -> None:
        self._submit = submit
        self._batch_size = batch_size
        self._durations: deque[float] = deque(maxlen=9)  # of the latest batches
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._unfinished: list[Future[Detections]] = []
        self._began: float | None = None  # the batch in hand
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

    def start(self, image: Image) -> "Future[Detections]":
        if not self._thread:
            self._thread = threading.Thread(target=self._work, name="detrt-detector", daemon=True)
            self._thread.start()
        future: Future[Detections] = Future()
        self._unfinished.append(future)
        self._jobs.put((image.copy(), future))  # whoever gets the frame meanwhile may draw on it
        return future

    def delay(self, rivals: int) -> float:
        """How many seconds a frame would wait for the detector, if the frames of so many `rivals` went first."""
        self._unfinished = [future for future in self._unfinished if not future.done()]
        waiting = sum(not future.running() for future in self._unfinished)
        batches_before = (waiting + rivals) // self._batch_size
        delay = batches_before * self.seconds if batches_before else 0.0
        if (began := self._began) is not None:
            delay += max(began + self.seconds - time.perf_counter(), 0)
        return delay

    def close(self) -> None:
        for future in self._unfinished:
            future.cancel()
        self._jobs.put(None)
        if self._thread:
            self._thread.join(_JOIN_SECONDS)

    def _work(self) -> None:
        while True:
            jobs = [self._jobs.get()]
            while len(jobs) < self._batch_size and not self._jobs.empty():
                jobs.append(self._jobs.get())
            self._began = time.perf_counter()
            self._run([job for job in jobs if job and job[1].set_running_or_notify_cancel()])
            self._began = None
            if jobs[-1] is None:
                return

    def _run(self, jobs: Sequence[_Job]) -> None:
        if not jobs:
            return
        images, futures = zip(*jobs, strict=True)
        try:
            found = self.detect(images)
        except BaseException as error:
            for future in futures:
                future.set_exception(error)
            return
        for future, each in zip(futures, found, strict=True):
            future.set_result(each)
