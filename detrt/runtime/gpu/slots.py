"""The pinned memory through which one batch goes to the GPU and back, and the graphs that are tied to it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from detrt.core.canvas import Size
from detrt.core.detections import Detections, Image
from detrt.cuda.driver import Bytes, Driver, Graph


class BatchLayout(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]  # of the frames
    direct: bool  # whether they are uploaded from where they lie, and not through the slot's pinned memory


@dataclass
class BatchSetup:
    """All that is the same whenever a slot takes a batch of the same layout."""

    frames: list[Image]  # views of the pinned memory; none if the layout is direct
    sizes: list[tuple[Size, Size]]  # each frame's scaled size, then its own
    collect: Callable[[], list[Detections]]
    runs: int = 0
    graph: Graph | None = None


class Submission:
    """A batch on the GPU. Whoever needs it first collects it: its owner, or the next user of its slot."""

    def __init__(self, collect: Callable[[], list[Detections]]) -> None:
        self._collect = collect
        self._lock = threading.Lock()
        self._found: list[Detections] | None = None

    def __call__(self) -> list[Detections]:
        with self._lock:
            if self._found is None:
                self._found = self._collect()
            return self._found


class Slot:
    """The memory for one batch's frames and results."""

    def __init__(self, driver: Driver, result_size: int) -> None:
        self._driver = driver
        self.results = driver.allocate_pinned(result_size)
        self.done = driver.create_event()
        self.frames: Bytes = np.empty(0, np.uint8)  # pinned once the first frame shows how much is needed
        self.frames_address = 0  # their copy in device memory; a Jetson's GPU does not cache pinned memory
        self.setups: dict[BatchLayout, BatchSetup] = {}
        self.batch: Submission | None = None

    def reserve(self, size: int) -> None:
        """Makes room for `size` bytes of frames."""
        if size > self.frames.size:
            self._release_frames()
            self.frames = self._driver.allocate_pinned(size)
            self.frames_address = self._driver.allocate(size)

    def forget(self, layout: BatchLayout) -> None:
        if graph := self.setups.pop(layout).graph:
            graph.destroy()

    def _release_frames(self) -> None:
        for layout in list(self.setups):  # they hold the old addresses
            self.forget(layout)
        if self.frames.size:
            self._driver.free_pinned(self.frames)
        if self.frames_address:
            self._driver.free(self.frames_address)
        self.frames = np.empty(0, np.uint8)
        self.frames_address = 0

    def close(self) -> None:
        try:
            if self.batch:
                self.batch()  # its owner may still ask for it
        finally:
            self._release_frames()
            self._driver.free_pinned(self.results)
            self._driver.destroy_event(self.done)
