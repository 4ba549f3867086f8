"""What the CPU and GPU back ends have in common."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from detrt.core.canvas import Size
from detrt.core.detections import Detections, Image, rescale
from detrt.core.errors import EngineError
from detrt.core.manifest import Manifest
from detrt.core.segments import Segments

Pending = Callable[[], list[Detections]]  # waits for one submitted batch

STAGES = ("upload", "resize", "inference", "download")


class Backend(Protocol):
    manifest: Manifest
    description: str

    def submit(self, frames: Sequence[Image]) -> Pending:
        """Starts on up to `manifest.batch` frames. They may be changed as soon as this returns."""

    def close(self) -> None: ...


class ProfiledBackend(Backend, Protocol):
    def time_stages(self, frames: Sequence[Image]) -> dict[str, float]:
        """Runs one batch, and gives the milliseconds of those of STAGES that this back end has."""

    def time_layers(self, frames: Sequence[Image]) -> list[tuple[str, float]]:
        """Runs one batch under a profiler. Do it last: it may slow whatever follows."""


def unpack(outputs: Sequence[NDArray[Any]], sizes: Sequence[tuple[Size, Size]], manifest: Manifest) -> list[Detections]:
    """Copies out of the model's padded outputs. `sizes` has each frame's scaled size, then its own."""
    (boxes, scores, classes, counts, *masks), labels = outputs, manifest.labels
    exact = counts >= 0  # a plugin-free plan that ran out of NMS passes gives -1 - count
    counts = np.where(exact, counts, -1 - counts)
    if classes.max() >= len(labels) and (classes[np.arange(classes.shape[1]) < counts[:, None]] >= len(labels)).any():
        raise EngineError(
            f"The model gives more classes than the {len(labels)} that it has labels for. Export it again."
        )
    found = []
    for i, (size, n) in enumerate(zip(sizes, counts.tolist(), strict=False)):
        rows, panoptic = (scores[i, :n].copy(), classes[i, :n].copy()), manifest.panoptic
        segments = Segments.settle(masks[0][i], masks[1][i], *rows, size, panoptic) if panoptic else None
        found.append(Detections(rescale(boxes[i, :n], *size), *rows, labels, segments, bool(exact[i])))
    return found


def detect_each(backend: Backend, frames: Sequence[Image]) -> list[Detections]:
    """Every detection that the model gives, whatever its confidence."""
    step = backend.manifest.batch
    return [found for i in range(0, len(frames), step) for found in backend.submit(frames[i : i + step])()]
