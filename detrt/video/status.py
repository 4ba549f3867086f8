"""How each source is doing, for the log, the overlay and the web page."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from detrt.video.frame import Frame


@dataclass(eq=False)
class Status:
    """Of one live source, or of all files together."""

    name: str
    live: bool
    state: Literal["connecting", "connected", "disconnected", "ended"] = "connecting"
    problem: str = ""  # why it is disconnected
    frames: int = 0  # that went through the detector
    dropped: int = 0
    reconnections: int = 0
    age: float = 0.0  # of the last frame when the detector got it, in seconds
    latency: float = 0.0  # and when its detections were known
    waiting_since: float | None = None  # since when a frame has been waiting for the detector
    _finished: deque[float] = field(default_factory=lambda: deque(maxlen=32))  # the times of the last frames

    def finish(self, frame: Frame) -> None:
        self.frames += 1
        self.latency = frame.age
        self._finished.append(time.monotonic())

    @property
    def fps(self) -> float:
        times = self._finished.copy()
        if self.state != "connected" or len(times) < 2 or times[-1] <= times[0]:
            return 0.0
        return (len(times) - 1) / (times[-1] - times[0])

    def connect(self) -> None:
        self.state = "connected"
        self.problem = ""
        self._finished.clear()

    def __str__(self) -> str:
        now = f"{self.fps:.1f} FPS, frame age {1000 * self.age:.0f} ms, latency {1000 * self.latency:.0f} ms"
        totals = f"{self.frames} frames, {self.dropped} dropped, {self.reconnections} reconnections"
        return f"{self.name}: {now if self.state == 'connected' else self.state}; {totals}."
