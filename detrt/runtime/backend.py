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

STAGES = ("upload", "resize", "inference", "download")  # of a back end, as `bench` times them


class Backend(Protocol):
    """A loaded model, which takes batches of frames."""

    manifest: Manifest
    description: str

    def submit(self, frames: Sequence[Image]) -> Pending:
        """Starts on up to `manifest.batch` frames. They may be changed as soon as this returns."""

    def close(self) -> None: ...


class ProfiledBackend(Backend, Protocol):
    """A back end that can say where its time goes."""

    def time_stages(self, frames: Sequence[Image]) -> dict[str, float]:
        """Runs one batch, and gives the milliseconds of those of STAGES that this back end has."""

    def time_layers(self, frames: Sequence[Image]) -> list[tuple[str, float]]:
        """Runs one batch under a profiler. Do it last: it may slow whatever follows."""


def _require_labels(classes: NDArray[Any], counts: NDArray[Any], labels: Sequence[str]) -> None:
    if classes.max() < len(labels):
        return
    is_detection = np.arange(classes.shape[1]) < counts[:, None]  # the other rows are padding
    if (classes[is_detection] >= len(labels)).any():
        raise EngineError(
            f"The model gives more classes than the {len(labels)} that it has labels for. Export it again."
        )


def unpack(outputs: Sequence[NDArray[Any]], sizes: Sequence[tuple[Size, Size]], manifest: Manifest) -> list[Detections]:
    """Copies out of the model's padded outputs. `sizes` has each frame's scaled size, then its own."""
    boxes, scores, classes, counts, *mask_outputs = outputs
    exact = counts >= 0  # a plugin-free plan that ran out of NMS passes gives -1 - count
    counts = np.where(exact, counts, -1 - counts)
    _require_labels(classes, counts, manifest.labels)
    found = []
    for index, (frame_sizes, count) in enumerate(zip(sizes, counts.tolist(), strict=False)):
        xyxy = rescale(boxes[index, :count], *frame_sizes)
        confidence = scores[index, :count].copy()
        class_id = classes[index, :count].copy()
        segments = None
        if manifest.panoptic:
            winners, areas = mask_outputs
            segments = Segments.settle(
                winners[index], areas[index], confidence, class_id, frame_sizes, manifest.panoptic
            )
        found.append(Detections(xyxy, confidence, class_id, manifest.labels, segments, bool(exact[index])))
    return found


def detect_each(backend: Backend, frames: Sequence[Image]) -> list[Detections]:
    """Every detection that the model gives, whatever its confidence."""
    batch_size = backend.manifest.batch
    found = []
    for start in range(0, len(frames), batch_size):
        pending = backend.submit(frames[start : start + batch_size])
        found += pending()
    return found
