"""The dashboard in Prometheus's format."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from detrt.outputs.web.dashboard import Dashboard

_OF_SOURCES = (
    (GaugeMetricFamily, "source_up", "Whether the source is connected.", lambda s: s.state == "connected"),
    (CounterMetricFamily, "frames", "Frames that went through the detector.", lambda s: s.frames),
    (CounterMetricFamily, "dropped_frames", "Frames passed over for newer ones.", lambda s: s.dropped),
    (CounterMetricFamily, "reconnections", "Connections after the first.", lambda s: s.reconnections),
    (GaugeMetricFamily, "fps", "Recent frames per second through the detector.", lambda s: s.fps),
    (GaugeMetricFamily, "frame_age_seconds", "From the last frame's capture to the detector.", lambda s: s.age),
    (GaugeMetricFamily, "latency_seconds", "From the last frame's capture to its detections.", lambda s: s.latency),
)


def _printable(text: str) -> str:
    """A file's name need not be UTF-8."""
    return text.encode(errors="replace").decode()


class _Collector:
    def __init__(self, dashboard: Dashboard) -> None:
        self._dashboard = dashboard

    def collect(self) -> Iterator[Metric]:
        for kind, name, meaning, value in _OF_SOURCES:
            family = kind(f"detrt_{name}", meaning, labels=["source"])
            for status in self._dashboard.statuses:
                family.add_metric([_printable(status.name)], value(status))
            yield family
        objects = GaugeMetricFamily("detrt_objects", "Detections in the last frame.", labels=["source", "class"])
        for status, result in list(self._dashboard.newest.items()):
            for label, count in Counter(result.found.labels if status.state == "connected" else ()).items():
                objects.add_metric([_printable(status.name), label], count)
        up = GaugeMetricFamily("detrt_output_up", "Whether the output is being written.", labels=["output"])
        skipped = CounterMetricFamily("detrt_output_skipped_frames", "Frames that the output lacks.", labels=["output"])
        for writer in self._dashboard.writers:
            up.add_metric([_printable(writer.output.name)], not writer.problem)
            skipped.add_metric([_printable(writer.output.name)], writer.skipped)
        yield from (objects, up, skipped)


def metrics(dashboard: Dashboard) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Collector(dashboard))
    ProcessCollector(registry=registry)
    return generate_latest(registry)
