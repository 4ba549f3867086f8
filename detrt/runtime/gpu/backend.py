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
from contextlib import ExitStack, closing
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from detrt.core.canvas import Size
from detrt.core.detections import Detections, Image
from detrt.core.manifest import MASK_STRIDE, OUTPUTS, Manifest
from detrt.cuda.driver import Driver, Graph
from detrt.cuda.launchers import aligned, kernels_for
from detrt.runtime.backend import STAGES, Pending, unpack
from detrt.runtime.gpu.direct import RegisteredBuffers
from detrt.runtime.gpu.slots import BatchLayout, BatchSetup, Slot, Submission

log = logging.getLogger(__name__)

SLOTS = 2
MAX_GRAPHS_PER_SLOT = 8

_SIZE_BYTES = 8  # of one frame in the `size` input: two int32
_NO_FRAME = (0, 0), (0, 0)  # the sizes of an empty place in a batch


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def tensor_specs(manifest: Manifest) -> dict[str, TensorSpec]:
    """The shape and type of each input and output of an exported model."""
    batch = manifest.batch
    rows = manifest.max_detections
    width, height = manifest.canvas
    specs = {
        "image": TensorSpec((batch, height, width, 3), np.dtype(np.uint8)),
        "size": TensorSpec((batch, 2), np.dtype(np.int32)),
        "boxes": TensorSpec((batch, rows, 4), np.dtype(np.float32)),
        "scores": TensorSpec((batch, rows), np.dtype(np.float32)),
        "classes": TensorSpec((batch, rows), np.dtype(np.int32)),
        "count": TensorSpec((batch,), np.dtype(np.int32)),
    }
    if manifest.panoptic:
        specs["winners"] = TensorSpec((batch, height // MASK_STRIDE, width // MASK_STRIDE), np.dtype(np.int32))
        specs["areas"] = TensorSpec((batch, manifest.panoptic.queries), np.dtype(np.int32))
    return specs


class Executor(Protocol):
    """Runs the model between fixed device buffers. It is called with the context current."""

    description: str

    def enqueue(self, stream: int) -> None: ...

    def can_capture(self, stream: int) -> bool: ...

    def time_layers(self, stream: int) -> list[tuple[str, float]]: ...

    def close(self) -> None: ...


class _StageTimers(NamedTuple):
    events: list[Any]  # one before each of STAGES, and one after the last
    engine_graph: Graph | None


def _release(driver: Driver, resources: ExitStack) -> None:
    with driver.current():
        resources.close()


class GpuBackend:
    """Runs an `Executor` on frames. Any thread may use it."""

    def __init__(
        self, manifest: Manifest, driver: Driver, make_executor: Callable[[Mapping[str, int]], Executor]
    ) -> None:
        """`make_executor` is given the device address of each input and output."""
        self.manifest = manifest
        self._driver = driver
        self._kernels = kernels_for(driver)
        self._specs = tensor_specs(manifest)
        self._lock = threading.Lock()
        self._timers: _StageTimers | None = None
        self._capturable = True
        with driver.current(), ExitStack() as resources:  # they are released in the reverse order
            result_size = self._allocate_tensors(resources)
            self._stream = driver.create_stream()
            resources.callback(driver.destroy_stream, self._stream)
            self._executor = make_executor(self._addresses)
            resources.callback(self._executor.close)
            self._slots = [resources.enter_context(closing(Slot(driver, result_size))) for _ in range(SLOTS)]
            self._registered = resources.enter_context(closing(RegisteredBuffers(driver)))
            self._uploaded = driver.create_event()
            resources.callback(driver.destroy_event, self._uploaded)
            resources.callback(driver.synchronize, self._stream)
            self._resources = resources.pop_all()
            self._close = weakref.finalize(self, _release, driver, self._resources)
        self.description = f"{self._executor.description} on {driver.device.name}"

    def _allocate_tensors(self, resources: ExitStack) -> int:
        """Returns the bytes that the outputs take. They lie together, so that one copy downloads them all."""
        sizes = [aligned(math.prod(spec.shape) * spec.dtype.itemsize) for spec in self._specs.values()]
        *offsets, total = itertools.accumulate(sizes, initial=0)
        memory = self._driver.allocate(total)
        resources.callback(self._driver.free, memory)
        self._addresses = {name: memory + offset for name, offset in zip(self._specs, offsets, strict=True)}
        self._outputs_address = self._addresses[OUTPUTS[0]]
        return memory + total - self._outputs_address

    @property
    def graphs(self) -> int:
        """How many CUDA graphs it holds."""
        return len([setup.graph for slot in self._slots for setup in slot.setups.values() if setup.graph])

    def submit(self, frames: Sequence[Image]) -> Pending:
        with self._lock, self._driver.current():
            direct = all(map(self._registered.covers, frames))
            slot, setup = self._fill(frames, direct)
            # Shapes seen for the first time run as plain launches, which are also the warm-up for capture.
            if setup.runs == 1:
                setup.graph = self._capture(lambda: self._enqueue(slot, setup))
            setup.runs += 1
            if direct:
                self._upload_directly(frames, slot)
            if setup.graph:
                setup.graph.launch()
            else:
                self._enqueue(slot, setup)
            self._driver.record(slot.done, self._stream)
            slot.batch = Submission(setup.collect)
            if direct:  # the caller may change the frames; the GPU goes on meanwhile
                self._driver.wait(self._uploaded)
            return slot.batch

    def time_stages(self, frames: Sequence[Image]) -> dict[str, float]:
        """By CUDA events, with the engine as a graph of its own. The host's copies count as upload and download."""
        with self._lock, self._driver.current():
            if self._timers is None:
                self._timers = self._create_timers()
            began = time.perf_counter()
            slot, setup = self._fill(frames, direct=False)
            seconds_to_fill = time.perf_counter() - began
            times = self._time_on_gpu(self._steps(slot, setup), self._timers)
            began = time.perf_counter()
            setup.collect()
            seconds_to_collect = time.perf_counter() - began
        times["upload"] += 1000 * seconds_to_fill
        times["download"] += 1000 * seconds_to_collect
        return times

    def _create_timers(self) -> _StageTimers:
        events = [self._driver.create_event(timed=True) for _ in range(len(STAGES) + 1)]
        for event in events:
            self._resources.callback(self._driver.destroy_event, event)
        graph = self._capture(lambda: self._executor.enqueue(self._stream))
        if graph:
            self._resources.callback(graph.destroy)
        return _StageTimers(events, graph)

    def _time_on_gpu(self, steps: dict[str, Callable[[], object]], timers: _StageTimers) -> dict[str, float]:
        if timers.engine_graph:
            steps = steps | {"inference": timers.engine_graph.launch}
        self._driver.record(timers.events[0], self._stream)
        for step, event in zip(steps.values(), timers.events[1:], strict=True):
            step()
            self._driver.record(event, self._stream)
        self._driver.synchronize(self._stream)
        intervals = itertools.pairwise(timers.events)
        return {name: self._driver.elapsed(start, end) for name, (start, end) in zip(steps, intervals, strict=True)}

    def time_layers(self, frames: Sequence[Image]) -> list[tuple[str, float]]:
        self.submit(frames)()  # leaves them on the canvas
        with self._lock, self._driver.current():
            return self._executor.time_layers(self._stream)

    def _fill(self, frames: Sequence[Image], direct: bool) -> tuple[Slot, BatchSetup]:
        """Takes the next slot once its last batch is done, and copies the frames into it unless `direct`."""
        slot = self._slots.pop(0)
        self._slots.append(slot)
        if slot.batch:
            slot.batch()
        layout = BatchLayout(tuple([frame.shape for frame in frames]), direct)
        setup = slot.setups.get(layout) or self._new_setup(slot, layout)
        if not direct:
            for pinned, frame in zip(setup.frames, frames, strict=True):
                pinned[...] = frame
        return slot, setup

    def _upload_directly(self, frames: Sequence[Image], slot: Slot) -> None:
        """Outside the graph, which would freeze the frames' addresses."""
        address = slot.frames_address
        for frame in frames:
            self._driver.upload(address, frame, self._stream)
            address += frame.size
        self._driver.record(self._uploaded, self._stream)

    def _new_setup(self, slot: Slot, layout: BatchLayout) -> BatchSetup:
        *starts, end = itertools.accumulate(map(math.prod, layout.shapes), initial=0)
        slot.reserve(end)
        if len(slot.setups) == MAX_GRAPHS_PER_SLOT:
            oldest = next(iter(slot.setups))
            slot.forget(oldest)
        views = []
        if not layout.direct:
            for start, shape in zip(starts, layout.shapes, strict=True):
                views.append(slot.frames[start : start + math.prod(shape)].reshape(shape))
        frame_sizes = [(width, height) for height, width, _ in layout.shapes]
        sizes = [(self.manifest.resize.fitted(size, self.manifest.canvas), size) for size in frame_sizes]
        setup = BatchSetup(views, sizes, self._collector(slot, sizes))
        slot.setups[layout] = setup
        return setup

    def _collector(self, slot: Slot, sizes: list[tuple[Size, Size]]) -> Pending:
        """The function refers to no `self`, so that an unclosed back end can still be garbage collected."""
        driver = self._driver
        manifest = self.manifest
        outputs: list[NDArray[Any]] = []
        for name in manifest.outputs:
            spec = self._specs[name]
            offset = self._addresses[name] - self._outputs_address
            outputs.append(np.ndarray(spec.shape, spec.dtype, slot.results.data, offset))

        def collect() -> list[Detections]:
            with driver.current():
                driver.wait(slot.done)
            return unpack(outputs, sizes, manifest)

        return collect

    def _capture(self, work: Callable[[], None]) -> Graph | None:
        if not self._capturable:
            return None
        graph = self._driver.capture(self._stream, work) if self._executor.can_capture(self._stream) else None
        if graph is None:
            self._capturable = False
            log.info("A CUDA graph cannot be captured with this engine and binding; using plain launches.")
        return graph

    def _steps(self, slot: Slot, setup: BatchSetup) -> dict[str, Callable[[], object]]:
        """What enqueues each of STAGES."""
        return {
            "upload": lambda: self._upload(slot, setup),
            "resize": lambda: self._resize(slot, setup),
            "inference": lambda: self._executor.enqueue(self._stream),
            "download": lambda: self._driver.download(slot.results, self._outputs_address, self._stream),
        }

    def _upload(self, slot: Slot, setup: BatchSetup) -> None:
        if setup.frames:
            size = sum(frame.size for frame in setup.frames)
            self._driver.upload(slot.frames_address, slot.frames[:size], self._stream)

    def _resize(self, slot: Slot, setup: BatchSetup) -> None:
        """Scales each frame onto its canvas, and clears the canvases that a partial batch leaves empty."""
        canvas = self.manifest.canvas
        frame_address = slot.frames_address
        image_address = self._addresses["image"]
        size_address = self._addresses["size"]
        empty_places = [_NO_FRAME] * (self.manifest.batch - len(setup.sizes))
        for scaled, frame_size in [*setup.sizes, *empty_places]:
            addresses = frame_address, image_address, size_address
            self._kernels.resize(addresses, frame_size, canvas, scaled, self.manifest.resize.antialias, self._stream)
            frame_address += 3 * math.prod(frame_size)
            image_address += 3 * math.prod(canvas)
            size_address += _SIZE_BYTES

    def _enqueue(self, slot: Slot, setup: BatchSetup) -> None:
        for step in self._steps(slot, setup).values():
            step()

    def close(self) -> None:
        with self._lock:
            self._close()
