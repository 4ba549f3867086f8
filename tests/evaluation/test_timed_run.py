"""On a clock that only the back end and sleeping move."""

from types import SimpleNamespace

import numpy as np
import pytest

from detrt.core.detections import Detections
from detrt.evaluation import timed_run
from detrt.evaluation.sensors.monitor import Monitor


class Machine:
    """Takes 10 ms over a batch, but only when it is waited for."""

    def __init__(self, batch):
        self.now = 0.0
        self.manifest = SimpleNamespace(batch=batch, canvas=(8, 8))
        self.description = "a clock"
        self.arrivals = []

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def submit(self, frames):
        self.arrivals.append(self.now)
        return lambda: self.sleep(0.01) or [Detections.from_records([], ())] * len(frames)

    def time_stages(self, frames):
        self.sleep(0.01)
        return {"resize": 2.0, "inference": 8.0}


@pytest.mark.parametrize(
    ("batch", "streams", "p50", "p99", "holds"),
    [(1, 1, 10, 10, True), (1, 3, 20, 30, True), (1, 5, 30, 50, False), (4, 5, 10, 20, True)],
)
def test_streams_wait_for_each_other_unless_they_share_a_batch(monkeypatch, batch, streams, p50, p99, holds):
    machine = Machine(batch)
    monkeypatch.setattr(timed_run, "time", machine)
    timed = timed_run.TimedRun(machine, [np.zeros((8, 8, 3), np.uint8)], 25, streams, Monitor(None))
    timed.round(5)
    result = timed.summary()
    assert (result["frame_to_boxes_ms"]["p50"], result["frame_to_boxes_ms"]["p99"]) == pytest.approx((p50, p99))
    assert (result["holds_rate"], result["joules_per_frame"], result["engine_ms"]["p90"]) == (holds, None, 8)
    assert result["throughput_fps"] == pytest.approx(100 * batch)
    assert machine.arrivals[-(-streams // batch)] == pytest.approx(0.04 if holds else 0.05)
