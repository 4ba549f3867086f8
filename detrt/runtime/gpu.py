"""The GPU back end: upload, resize, engine and download, replayed as one CUDA graph.

There is one stream and one set of engine buffers, so batches run in order. Two slots of pinned memory
let the host fill one while the GPU works on the other.
"""

import itertools
import logging
import math
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from detrt.canvas import Size
from detrt.cuda.driver import Bytes, Driver, Graph
from detrt.cuda.launchers import aligned, kernels_for
from detrt.detections import Detections, Image, size_of
from detrt.manifest import OUTPUTS, Manifest
from detrt.runtime.backend import Pending, unpack

log = logging.getLogger(__name__)

SLOTS = 2
MAX_GRAPHS_PER_SLOT = 8

TensorSpec = tuple[tuple[int, ...], np.dtype[Any]]


def tensor_specs(manifest: Manifest) -> dict[str, TensorSpec]:
    """The shape and type of each input and output of an exported model."""
    batch, k, (width, height) = manifest.batch, manifest.max_detections, manifest.canvas
    return {
        "image": ((batch, height, width, 3), np.dtype(np.uint8)),
        "size": ((batch, 2), np.dtype(np.int32)),
        "boxes": ((batch, k, 4), np.dtype(np.float32)),
        "scores": ((batch, k), np.dtype(np.float32)),
        "classes": ((batch, k), np.dtype(np.int32)),
        "count": ((batch,), np.dtype(np.int32)),
    }


class Executor(Protocol):
    """Runs the model between fixed device buffers. It is called with the context current."""

    description: str

    def enqueue(self, stream: int) -> None: ...

    def can_capture(self, stream: int) -> bool: ...

    def close(self) -> None: ...


class _Batch:
    """One submission. Whoever needs it first collects it: its owner, or the next user of its slot."""

    def __init__(self, collect: Callable[[], list[Detections]]) -> None:
        self._collect, self._lock = collect, threading.Lock()
        self._found: list[Detections] | None = None

    def __call__(self) -> list[Detections]:
        with self._lock:
            if self._found is None:
                self._found = self._collect()
            return self._found


class _Slot:
    def __init__(self, driver: Driver, result_size: int) -> None:
        self._driver = driver
        self.results = driver.allocate_pinned(result_size)
        self.done = driver.create_event()
        self.frames: Bytes = np.empty(0, np.uint8)  # pinned once the first frame shows how much is needed
        self.frames_address = 0  # where the resize kernel reads them
        self.graphs: dict[tuple[Size, ...], Graph | None] = {}  # None: these sizes have been seen once
        self.batch: _Batch | None = None

    def reserve(self, size: int) -> None:
        if size > self.frames.size:
            self._release_frames()
            driver = self._driver
            self.frames = driver.allocate_pinned(size)
            mapped = driver.device.integrated
            self.frames_address = driver.mapped_address(self.frames) if mapped else driver.allocate(size)

    def forget(self, sizes: tuple[Size, ...]) -> None:
        if graph := self.graphs.pop(sizes):
            graph.destroy()

    def _release_frames(self) -> None:
        for sizes in list(self.graphs):  # they hold the old addresses
            self.forget(sizes)
        if self.frames.size:
            self._driver.free_pinned(self.frames)
        if self.frames_address and not self._driver.device.integrated:
            self._driver.free(self.frames_address)
        self.frames, self.frames_address = np.empty(0, np.uint8), 0

    def close(self) -> None:
        try:
            if self.batch:
                self.batch()  # its owner may still ask for it
        finally:
            self._release_frames()
            self._driver.free_pinned(self.results)
            self._driver.destroy_event(self.done)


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
                self._slots.append(_Slot(driver, memory + total - self._addresses[OUTPUTS[0]]))
                resources.callback(self._slots[-1].close)
            resources.callback(driver.synchronize, self._stream)
            self._close = weakref.finalize(self, _release, driver, resources.pop_all())
        self._capturable = True
        self.description = f"{self._executor.description} on {driver.device.name}"

    def submit(self, frames: Sequence[Image]) -> Pending:
        sizes = tuple(size_of(frame) for frame in frames)
        with self._lock, self._driver.current():
            slot = self._slots.pop(0)
            self._slots.append(slot)
            if slot.batch:
                slot.batch()
            slot.reserve(sum(frame.size for frame in frames))
            start = 0
            for frame in frames:
                np.copyto(slot.frames[start : start + frame.size].reshape(frame.shape), frame)
                start += frame.size
            self._launch(slot, sizes)
            self._driver.record(slot.done, self._stream)
            slot.batch = self._pending(slot, sizes)
            return slot.batch

    def _launch(self, slot: _Slot, sizes: tuple[Size, ...]) -> None:
        """Sizes seen for the first time run as plain launches, which are also the warm-up for capture."""
        graph = slot.graphs.get(sizes)
        if sizes not in slot.graphs:
            if len(slot.graphs) == MAX_GRAPHS_PER_SLOT:
                slot.forget(next(iter(slot.graphs)))
        elif graph is None and self._capturable:
            if self._executor.can_capture(self._stream):
                graph = self._driver.capture(self._stream, lambda: self._enqueue(slot, sizes))
            if graph is None:
                self._capturable = False
                log.info("A CUDA graph cannot be captured with this engine and binding; using plain launches.")
        slot.graphs[sizes] = graph
        if graph:
            graph.launch()
        else:
            self._enqueue(slot, sizes)

    def _enqueue(self, slot: _Slot, sizes: tuple[Size, ...]) -> None:
        driver, stream, manifest = self._driver, self._stream, self.manifest
        if not driver.device.integrated:
            driver.upload(slot.frames_address, slot.frames[: 3 * sum(map(math.prod, sizes))], stream)
        frame, image, size = slot.frames_address, self._addresses["image"], self._addresses["size"]
        for own in (*sizes, *[(0, 0)] * (manifest.batch - len(sizes))):
            scaled = manifest.resize.fitted(own, manifest.canvas) if own[0] else own
            self._kernels.resize((frame, image, size), own, manifest.canvas, scaled, manifest.resize.antialias, stream)
            frame, image, size = frame + 3 * math.prod(own), image + 3 * math.prod(manifest.canvas), size + 8
        self._executor.enqueue(stream)
        driver.download(slot.results, self._addresses[OUTPUTS[0]], stream)

    def _pending(self, slot: _Slot, sizes: tuple[Size, ...]) -> _Batch:
        # Refers to no `self`: the slot holds it, and an unclosed back end must still be collected.
        driver, manifest, first = self._driver, self.manifest, self._addresses[OUTPUTS[0]]
        outputs: list[NDArray[Any]] = [
            np.ndarray(*self._specs[name], slot.results.data, self._addresses[name] - first) for name in OUTPUTS
        ]

        def collect() -> list[Detections]:
            with driver.current():
                driver.wait(slot.done)
            scaled = [(manifest.resize.fitted(own, manifest.canvas), own) for own in sizes]
            return unpack(outputs, scaled, manifest.labels)

        return _Batch(collect)

    def close(self) -> None:
        with self._lock:
            self._close()
