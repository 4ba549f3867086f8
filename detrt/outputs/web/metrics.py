"""The dashboard's figures in Prometheus's format."""

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from detrt.outputs.web.dashboard import Dashboard
from detrt.video.status import Status


def _printable(text: str) -> str:
    """A file's name need not be UTF-8."""
    return text.encode(errors="replace").decode()


class _Collector:
    def __init__(self, dashboard: Dashboard) -> None:
        self._dashboard = dashboard

    def collect(self) -> Iterator[Metric]:
        yield from self._of_sources()
        yield self._objects()
        yield from self._of_outputs()

    def _of_sources(self) -> Iterator[Metric]:
        def per_source(kind: type, name: str, meaning: str, value: Callable[[Status], float]) -> Metric:
            family = kind(f"detrt_{name}", meaning, labels=["source"])
            for status in self._dashboard.statuses:
                family.add_metric([_printable(status.name)], value(status))
            return family

        gauge = GaugeMetricFamily
        counter = CounterMetricFamily
        yield per_source(gauge, "source_up", "Whether the source is connected.", lambda s: s.state == "connected")
        yield per_source(counter, "frames", "Frames that went through the detector.", lambda s: s.frames)
        yield per_source(counter, "dropped_frames", "Frames passed over for newer ones.", lambda s: s.dropped)
        yield per_source(counter, "reconnections", "Connections after the first.", lambda s: s.reconnections)
        yield per_source(gauge, "fps", "Recent frames per second through the detector.", lambda s: s.fps)
        yield per_source(gauge, "frame_age_seconds", "From the last frame's capture to the detector.", lambda s: s.age)
        yield per_source(
            gauge, "latency_seconds", "From the last frame's capture to its detections.", lambda s: s.latency
        )

    def _objects(self) -> Metric:
        objects = GaugeMetricFamily("detrt_objects", "Detections in the last frame.", labels=["source", "class"])
        for status, result in list(self._dashboard.newest.items()):
            if status.state == "connected":
                for label, count in Counter(result.found.labels).items():
                    objects.add_metric([_printable(status.name), label], count)
        return objects

    def _of_outputs(self) -> list[Metric]:
        up = GaugeMetricFamily("detrt_output_up", "Whether the output is being written.", labels=["output"])
        skipped = CounterMetricFamily("detrt_output_skipped_frames", "Frames that the output lacks.", labels=["output"])
        for writer in self._dashboard.writers:
            name = _printable(writer.output.name)
            up.add_metric([name], not writer.problem)
            skipped.add_metric([name], writer.skipped)
        return [up, skipped]


def metrics(dashboard: Dashboard) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Collector(dashboard))
    ProcessCollector(registry=registry)
    return generate_latest(registry)
