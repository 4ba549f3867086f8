"""One back end under the stopwatch. It runs in short rounds, so that several can take turns."""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from detrt.core.detections import Detections, Image
from detrt.evaluation.sensors.monitor import Monitor
from detrt.outputs import overlay
from detrt.runtime.backend import ProfiledBackend

PERCENTILES = (50, 90, 99)
DRAWN_ABOVE = 0.5
_WARM_UP_BATCHES, _WARM_UP_SECONDS = 4, 1.0  # two slots, each of which captures its graph on second use


def percentiles(samples: Sequence[float]) -> dict[str, float]:
    """Each is a time that really occurred: with few samples, p99 is the worst."""
    values = np.percentile(samples, PERCENTILES, method="higher").tolist()
    return {f"p{percent}": value for percent, value in zip(PERCENTILES, values, strict=True)}


class TimedRun:
    """`streams` frames arrive together, `fps` times a second or else as soon as the last are done."""

    def __init__(
        self,
        backend: ProfiledBackend,
        frames: Sequence[Image],
        fps: float | None,
        streams: int | None,
        monitor: Monitor,
    ) -> None:
        self.backend, self._frames, self._monitor = backend, itertools.cycle(frames), monitor
        self._batch, self._period = backend.manifest.batch, 1 / fps if fps else 0.0
        self._streams = streams or (1 if fps else self._batch)
        self.latencies: list[float] = []  # per frame, in milliseconds from its arrival to its boxes
        self._stages: dict[str, list[float]] = defaultdict(list)
        self._pushed = 0
        self._pushing = 0.0
        self._drawable: deque[tuple[Image, Detections]] = deque(maxlen=32)

    def _take(self, count: int) -> list[Image]:
        return list(itertools.islice(self._frames, count))

    def _ticks(self, seconds: float) -> Iterator[float]:
        """The moments at which frames arrive, at least one. After a late one, the camera's next is waiting."""
        due = began = time.perf_counter()
        while due < began + seconds:
            yield due
            now = time.perf_counter()
            due = max(due + self._period, now)
            if due > now:
                time.sleep(due - now)
                due = time.perf_counter()  # oversleeping is not the detector's doing

    def warm_up(self) -> None:
        began = time.perf_counter()
        for batch in itertools.count():
            if batch >= _WARM_UP_BATCHES and time.perf_counter() > began + _WARM_UP_SECONDS:
                break
            self._arrive(began)
        self.backend.time_stages(self._take(min(self._streams, self._batch)))
        for frame, found in self._drawable:
            overlay.draw(frame.copy(), found[found.confidence >= DRAWN_ABOVE])

    def _arrive(self, moment: float) -> list[float]:
        frames, latencies = self._take(self._streams), []
        for start in range(0, len(frames), self._batch):
            batch = frames[start : start + self._batch]
            found = self.backend.submit(batch)()
            latencies += [1000 * (time.perf_counter() - moment)] * len(batch)
            self._drawable.extend(zip(batch, found, strict=True))
        return latencies

    def round(self, seconds: float) -> None:
        self._drawable.clear()
        with self._monitor.watching():
            for moment in self._ticks(0.45 * seconds):
                self.latencies += self._arrive(moment)
        for _ in self._ticks(0.35 * seconds):
            for name, milliseconds in self.backend.time_stages(self._take(min(self._streams, self._batch))).items():
                self._stages[name].append(milliseconds)
        for frame, found in self._drawable:
            picture, shown = frame.copy(), found[found.confidence >= DRAWN_ABOVE]
            began = time.perf_counter()
            overlay.draw(picture, shown)
            self._stages["drawing"].append(1000 * (time.perf_counter() - began))
        self._push(0.2 * seconds)

    def _push(self, seconds: float) -> None:
        """Full batches, with the next submitted before the last is collected."""
        began, previous = time.perf_counter(), None
        while previous is None or time.perf_counter() < began + seconds:
            pending = self.backend.submit(self._take(self._batch))
            if previous:
                previous()
            previous, self._pushed = pending, self._pushed + self._batch
        previous()
        self._pushing += time.perf_counter() - began

    def layers(self) -> list[dict[str, Any]]:
        """Slowest first."""
        times = self.backend.time_layers(self._take(self._batch))
        return [{"name": name, "ms": ms} for name, ms in sorted(times, key=lambda layer: -layer[1])]

    def summary(self) -> dict[str, Any]:
        latency, engine = percentiles(self.latencies), self._stages["inference"]
        return {
            "samples": len(self.latencies),
            "frame_to_boxes_ms": latency,
            "throughput_fps": self._pushed / self._pushing,
            "engine_ms": percentiles(engine),
            "engine_fps": 1000 * min(self._streams, self._batch) / float(np.mean(engine)),
            "stages_ms": {name: percentiles(times) for name, times in self._stages.items()},
            "holds_rate": latency["p99"] <= 1000 * self._period if self._period else None,
            **self._monitor.summary(len(self.latencies)),
        }
