"""Watches the sensors while something runs."""

import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from detrt.cuda.machine import is_jetson, open_driver
from detrt.evaluation.results import ClockRange, HardwareFigures
from detrt.evaluation.sensors.jetson import Jetson
from detrt.evaluation.sensors.nvml import Nvml
from detrt.evaluation.sensors.reading import Reading, Sensors

_SECONDS_BETWEEN_READINGS = 0.1


def find_sensors(gpu: bool) -> Sensors | None:
    if is_jetson():
        return Jetson()
    return Nvml(open_driver().bus_id()) if gpu else None


@dataclass
class Monitor:
    """Sums over all the stretches of time that it has watched."""

    sensors: Sensors | None
    readings: list[Reading] = field(default_factory=list)
    joules: float | None = 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        sensors = self.sensors
        if sensors is None:
            self.joules = None
            yield
            return
        began = time.perf_counter()
        counter_before = sensors.joules()
        with _reading_regularly(sensors) as readings:
            yield
            seconds = time.perf_counter() - began
            counter_after = sensors.joules()
        self.readings += readings
        if counter_before is None or counter_after is None:
            self._add_energy(_joules_from_power(readings, seconds))
        else:
            self._add_energy(counter_after - counter_before)

    def _add_energy(self, joules: float | None) -> None:
        """One stretch that is unknown makes the sum unknown."""
        self.joules = None if joules is None or self.joules is None else self.joules + joules

    def summary(self, frames: int) -> HardwareFigures:
        clocks = self._known("megahertz")
        causes = self._known("throttling")
        clock_range = ClockRange(min=min(clocks), median=statistics.median(clocks), max=max(clocks)) if clocks else None
        return HardwareFigures(
            clock_mhz=clock_range,
            peak_celsius=max(self._known("celsius"), default=None),
            throttling=sorted(frozenset().union(*causes)) if causes else None,
            peak_gpu_mb=max(self._known("megabytes"), default=None),
            joules_per_frame=None if self.joules is None else self.joules / frames,
        )

    def _known(self, quantity: str) -> list[Any]:
        values = (getattr(reading, quantity) for reading in self.readings)
        return [value for value in values if value is not None]


@contextmanager
def _reading_regularly(sensors: Sensors) -> Iterator[list[Reading]]:
    """A list that a thread fills until the block ends. It then has at least one reading."""
    readings: list[Reading] = []
    stop = threading.Event()

    def read_until_stopped() -> None:
        while not stop.wait(_SECONDS_BETWEEN_READINGS):
            readings.append(sensors.read())

    thread = threading.Thread(target=read_until_stopped, daemon=True)
    thread.start()
    try:
        yield readings
    finally:
        stop.set()
        thread.join()
    if not readings:
        readings.append(sensors.read())


def _joules_from_power(readings: Sequence[Reading], seconds: float) -> float | None:
    watts = [reading.watts for reading in readings if reading.watts is not None]
    return statistics.fmean(watts) * seconds if watts else None
