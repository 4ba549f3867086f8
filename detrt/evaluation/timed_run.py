"""The timing of one back end for `bench`. It runs in short rounds, so that several can take turns."""

import itertools
import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

import numpy as np

from detrt.core.detections import Detections, Image
from detrt.evaluation.latency import rotations
from detrt.evaluation.results import LayerTime, Percentiles, SpeedFigures
from detrt.evaluation.sensors.monitor import Monitor
from detrt.outputs import overlay
from detrt.runtime.backend import ProfiledBackend

log = logging.getLogger(__name__)

ROUNDS = 5
DRAWN_ABOVE = 0.5
_WARM_UP_BATCHES = 4  # two slots, each of which captures its graph on second use
_WARM_UP_SECONDS = 1.0
_FRAMES_DRAWN = 32  # in a round
# Shares of a round's time.
_FOR_LATENCY = 0.45
_FOR_STAGES = 0.35
_FOR_THROUGHPUT = 0.2


def percentiles(samples: Sequence[float]) -> Percentiles:
    """Each is a time that really occurred: with few samples, p99 is the worst."""
    p50, p90, p99 = np.percentile(samples, [50, 90, 99], method="higher").tolist()
    return Percentiles(p50=p50, p90=p90, p99=p99)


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
        self.backend = backend
        self._frames = itertools.cycle(frames)
        self._monitor = monitor
        self._batch = backend.manifest.batch
        self._period = 1 / fps if fps else 0.0
        self._streams = streams or (1 if fps else self._batch)
        self._frames_in_a_batch = min(self._streams, self._batch)

        self.latencies: list[float] = []  # per frame, in milliseconds from its arrival to its boxes
        self._stages: dict[str, list[float]] = defaultdict(list)
        self._throughput_frames = 0
        self._throughput_seconds = 0.0
        self._to_draw: deque[tuple[Image, Detections]] = deque(maxlen=_FRAMES_DRAWN)

    def warm_up(self) -> None:
        began = time.perf_counter()
        batches = 0
        while batches < _WARM_UP_BATCHES or time.perf_counter() <= began + _WARM_UP_SECONDS:
            self._detect_arrivals(began)
            batches += 1
        self.backend.time_stages(self._take(self._frames_in_a_batch))
        self._drawing_times()

    def round(self, seconds: float) -> None:
        self._to_draw.clear()
        with self._monitor.watching():
            for moment in self._arrival_times(_FOR_LATENCY * seconds):
                self.latencies += self._detect_arrivals(moment)
        for _ in self._arrival_times(_FOR_STAGES * seconds):
            for stage, milliseconds in self.backend.time_stages(self._take(self._frames_in_a_batch)).items():
                self._stages[stage].append(milliseconds)
        self._stages["drawing"] += self._drawing_times()
        self._measure_throughput(_FOR_THROUGHPUT * seconds)

    def layers(self) -> list[LayerTime]:
        """Each layer's time, the slowest first."""
        layers = [LayerTime(name=name, ms=ms) for name, ms in self.backend.time_layers(self._take(self._batch))]
        return sorted(layers, key=lambda layer: -layer["ms"])

    def summary(self) -> SpeedFigures:
        latency = percentiles(self.latencies)
        inference = self._stages["inference"]
        return {
            "backend": self.backend.description,
            "canvas": self.backend.manifest.canvas,
            "batch": self._batch,
            "samples": len(self.latencies),
            "frame_to_boxes_ms": latency,
            "throughput_fps": self._throughput_frames / self._throughput_seconds,
            "engine_ms": percentiles(inference),
            "engine_fps": 1000 * self._frames_in_a_batch / float(np.mean(inference)),
            "stages_ms": {stage: percentiles(times) for stage, times in self._stages.items()},
            "holds_rate": latency["p99"] <= 1000 * self._period if self._period else None,
            **self._monitor.summary(len(self.latencies)),
        }

    def _take(self, count: int) -> list[Image]:
        return list(itertools.islice(self._frames, count))

    def _arrival_times(self, seconds: float) -> Iterator[float]:
        """The moments at which frames arrive, at least one. After a late one, the camera's next is waiting."""
        began = time.perf_counter()
        due = began
        while due < began + seconds:
            yield due
            now = time.perf_counter()
            due = max(due + self._period, now)
            if due > now:
                time.sleep(due - now)
                due = time.perf_counter()  # oversleeping is not the detector's doing

    def _detect_arrivals(self, moment: float) -> list[float]:
        """Detects in one frame of each stream, and gives each one's milliseconds since `moment`."""
        frames = self._take(self._streams)
        latencies = []
        for start in range(0, len(frames), self._batch):
            batch = frames[start : start + self._batch]
            found = self.backend.submit(batch)()
            latencies += [1000 * (time.perf_counter() - moment)] * len(batch)
            self._to_draw.extend(zip(batch, found, strict=True))
        return latencies

    def _drawing_times(self) -> list[float]:
        times = []
        for frame, found in self._to_draw:
            picture = frame.copy()
            shown = found[found.confidence >= DRAWN_ABOVE]
            began = time.perf_counter()
            overlay.draw(picture, shown)
            times.append(1000 * (time.perf_counter() - began))
        return times

    def _measure_throughput(self, seconds: float) -> None:
        """Runs full batches, with the next submitted before the last is collected."""
        began = time.perf_counter()
        in_flight = self.backend.submit(self._take(self._batch))
        self._throughput_frames += self._batch
        while time.perf_counter() < began + seconds:
            following = self.backend.submit(self._take(self._batch))
            in_flight()
            in_flight = following
            self._throughput_frames += self._batch
        in_flight()
        self._throughput_seconds += time.perf_counter() - began


def run_in_turns(runs: Sequence[TimedRun], seconds: float) -> None:
    """Gives each of the runs about so many `seconds`, after a warm-up."""
    log.info("Warming up.")
    for run in runs:
        run.warm_up()
    for number, order in enumerate(rotations(runs, ROUNDS), 1):
        log.info("  round %d of %d", number, ROUNDS)
        for run in order:
            run.round(seconds / ROUNDS)
