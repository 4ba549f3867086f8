"""The GPU back end: upload, resize, engine and download, replayed as one CUDA graph.

There is one stream and one set of engine buffers, so batches run in order. Two slots of pinned memory
let the host fill one while the GPU works on the other. Live frames skip the slot: they are uploaded from
their capture process's memory, just before the graph.
"""

import itertools
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from detrt.core.detections import Detections, Image
from detrt.core.manifest import MASK_STRIDE, OUTPUTS, Manifest
from detrt.cuda.driver import Driver, Graph
from detrt.cuda.launchers import aligned, kernels_for
from detrt.runtime.backend import STAGES, Pending, unpack
from detrt.runtime.gpu.direct import RegisteredBuffers
from detrt.runtime.gpu.slots import BatchLayout, Route, Slot, Submission

log = logging.getLogger(__name__)

SLOTS = 2
MAX_GRAPHS_PER_SLOT = 8

TensorSpec = tuple[tuple[int, ...], np.dtype[Any]]


def tensor_specs(manifest: Manifest) -> dict[str, TensorSpec]:
    """The shape and type of each input and output of an exported model."""
    batch, k, (width, height) = manifest.batch, manifest.max_detections, manifest.canvas
    specs: dict[str, TensorSpec] = {
        "image": ((batch, height, width, 3), np.dtype(np.uint8)),
        "size": ((batch, 2), np.dtype(np.int32)),
        "boxes": ((batch, k, 4), np.dtype(np.float32)),
        "scores": ((batch, k), np.dtype(np.float32)),
        "classes": ((batch, k), np.dtype(np.int32)),
        "count": ((batch,), np.dtype(np.int32)),
    }
    if manifest.panoptic:
        specs["winners"] = (batch, height // MASK_STRIDE, width // MASK_STRIDE), np.dtype(np.int32)
        specs["areas"] = (batch, manifest.panoptic.queries), np.dtype(np.int32)
    return specs


class Executor(Protocol):
    """Runs the model between fixed device buffers. It is called with the context current."""

    description: str

    def enqueue(self, stream: int) -> None: ...

    def can_capture(self, stream: int) -> bool: ...

    def time_layers(self, stream: int) -> list[tuple[str, float]]: ...

    def close(self) -> None: ...


def _release(driver: Driver, resources: ExitStack) -> None:
    with driver.current():
        resources.close()


class GpuBackend:
    def __init__(
        self, manifest: Manifest, driver: Driver, make_executor: Callable[[Mapping[str, int]], Executor]
    ) -> None:
        """`make_executor` is given the device address of each input and output."""
        self.manifest, self._driver, self._kernels = manifest, driver, kernels_for(driver)
        self._specs = tensor_specs(manifest)
        extents = [aligned(math.prod(shape) * kind.itemsize) for shape, kind in self._specs.values()]
        *offsets, total = itertools.accumulate(extents, initial=0)
        self._lock = threading.Lock()
        with driver.current(), ExitStack() as resources:
            memory = driver.allocate(total)
            resources.callback(driver.free, memory)
            self._addresses = {name: memory + offset for name, offset in zip(self._specs, offsets, strict=True)}
            self._stream = driver.create_stream()
            resources.callback(driver.destroy_stream, self._stream)
            self._executor = make_executor(self._addresses)
            resources.callback(self._executor.close)
            self._slots = []
            for _ in range(SLOTS):  # the outputs lie together, so one copy downloads them all
                self._slots.append(Slot(driver, memory + total - self._addresses[OUTPUTS[0]]))
                resources.callback(self._slots[-1].close)
            self._registered = RegisteredBuffers(driver)
            resources.callback(self._registered.close)
            self._uploaded = driver.create_event()
            resources.callback(driver.destroy_event, self._uploaded)
            resources.callback(driver.synchronize, self._stream)
            self._resources = resources.pop_all()
            self._close = weakref.finalize(self, _release, driver, self._resources)
        self._timing: tuple[list[Any], Graph | None] | None = None
        self._capturable = True
        self.description = f"{self._executor.description} on {driver.device.name}"

    @property
    def graphs(self) -> int:
        """How many CUDA graphs it holds."""
        return sum(route.graph is not None for slot in self._slots for route in slot.routes.values())

    def submit(self, frames: Sequence[Image]) -> Pending:
        with self._lock, self._driver.current():
            direct = all(map(self._registered.covers, frames))
            slot, route = self._fill(frames, direct)
            # Shapes seen for the first time run as plain launches, which are also the warm-up for capture.
            if route.runs == 1:
                route.graph = self._capture(lambda: self._enqueue(slot, route))
            route.runs += 1
            if direct:
                self._upload_directly(frames, slot)
            if route.graph:
                route.graph.launch()
            else:
                self._enqueue(slot, route)
            self._driver.record(slot.done, self._stream)
            slot.batch = batch = Submission(route.collect)
            if direct:  # the caller may change the frames; the GPU goes on meanwhile
                self._driver.wait(self._uploaded)
            return batch

    def time_stages(self, frames: Sequence[Image]) -> dict[str, float]:
        """By CUDA events, with the engine as a graph of its own. The host's copies count as upload and download."""
        driver, stream = self._driver, self._stream
        with self._lock, driver.current():
            if self._timing is None:
                events = [driver.create_event(timed=True) for _ in range(len(STAGES) + 1)]
                for event in events:
                    self._resources.callback(driver.destroy_event, event)
                if graph := self._capture(lambda: self._executor.enqueue(stream)):
                    self._resources.callback(graph.destroy)
                self._timing = events, graph
            (events, graph), began = self._timing, time.perf_counter()
            slot, route = self._fill(frames, direct=False)
            filling, steps = time.perf_counter() - began, self._steps(slot, route)
            driver.record(events[0], stream)
            for (name, step), event in zip(steps.items(), events[1:], strict=True):
                (graph.launch if graph and name == "inference" else step)()
                driver.record(event, stream)
            driver.synchronize(stream)
            times = {name: driver.elapsed(*events[i : i + 2]) for i, name in enumerate(steps)}
            began = time.perf_counter()
            route.collect()
            times["download"] += 1000 * (time.perf_counter() - began)
            times["upload"] += 1000 * filling
            return times

    def time_layers(self, frames: Sequence[Image]) -> list[tuple[str, float]]:
        self.submit(frames)()  # leaves them on the canvas
        with self._lock, self._driver.current():
            return self._executor.time_layers(self._stream)

    def _fill(self, frames: Sequence[Image], direct: bool) -> tuple[Slot, Route]:
        slot = self._slots.pop(0)
        self._slots.append(slot)
        if slot.batch:
            slot.batch()
        layout = BatchLayout(tuple([frame.shape for frame in frames]), direct)
        route = slot.routes.get(layout) or self._new_route(slot, layout)
        if not direct:
            for pinned, frame in zip(route.frames, frames, strict=True):
                pinned[...] = frame
        return slot, route

    def _upload_directly(self, frames: Sequence[Image], slot: Slot) -> None:
        """Outside the graph, which would freeze the frames' addresses."""
        address = slot.frames_address
        for frame in frames:
            self._driver.upload(address, frame, self._stream)
            address += frame.size
        self._driver.record(self._uploaded, self._stream)

    def _new_route(self, slot: Slot, layout: BatchLayout) -> Route:
        shapes = layout.shapes
        *starts, end = itertools.accumulate(map(math.prod, shapes), initial=0)
        slot.reserve(end)
        if len(slot.routes) == MAX_GRAPHS_PER_SLOT:
            slot.forget(next(iter(slot.routes)))
        driver, manifest, first = self._driver, self.manifest, self._addresses[OUTPUTS[0]]
        sizes = [(manifest.resize.fitted((w, h), manifest.canvas), (w, h)) for h, w, _ in shapes]
        outputs: list[NDArray[Any]] = [
            np.ndarray(*self._specs[name], slot.results.data, self._addresses[name] - first)
            for name in manifest.outputs
        ]

        def collect() -> list[Detections]:  # refers to no `self`: an unclosed back end must still be collected
            with driver.current():
                driver.wait(slot.done)
            return unpack(outputs, sizes, manifest)

        views = [
            slot.frames[at : at + math.prod(shape)].reshape(shape) for at, shape in zip(starts, shapes, strict=True)
        ]
        return slot.routes.setdefault(layout, Route([] if layout.direct else views, sizes, collect))

    def _capture(self, work: Callable[[], None]) -> Graph | None:
        if not self._capturable:
            return None
        graph = self._driver.capture(self._stream, work) if self._executor.can_capture(self._stream) else None
        if graph is None:
            self._capturable = False
            log.info("A CUDA graph cannot be captured with this engine and binding; using plain launches.")
        return graph

    def _steps(self, slot: Slot, route: Route) -> dict[str, Callable[[], None]]:
        driver, stream, manifest = self._driver, self._stream, self.manifest

        def upload() -> None:
            if route.frames:
                driver.upload(slot.frames_address, slot.frames[: sum(frame.size for frame in route.frames)], stream)

        def resize() -> None:
            frame, image, size = slot.frames_address, self._addresses["image"], self._addresses["size"]
            for scaled, own in (*route.sizes, *[((0, 0), (0, 0))] * (manifest.batch - len(route.sizes))):
                addresses = frame, image, size
                self._kernels.resize(addresses, own, manifest.canvas, scaled, manifest.resize.antialias, stream)
                frame, image, size = frame + 3 * math.prod(own), image + 3 * math.prod(manifest.canvas), size + 8

        return {
            "upload": upload,
            "resize": resize,
            "inference": lambda: self._executor.enqueue(stream),
            "download": lambda: driver.download(slot.results, self._addresses[OUTPUTS[0]], stream),
        }

    def _enqueue(self, slot: Slot, route: Route) -> None:
        for step in self._steps(slot, route).values():
            step()

    def close(self) -> None:
        with self._lock:
            self._close()
