"""The objects found in one frame."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detrt.core.canvas import Size
from detrt.core.errors import DetrtError, needs_extra
from detrt.core.segments import Segments

Image = NDArray[np.uint8]  # [H, W, 3], BGR

MAX_FRAME_PIXELS = 1 << 27


def size_of(image: Image) -> Size:
    return image.shape[1], image.shape[0]


def require_size(size: Size, name: object) -> None:
    if size[0] * size[1] > MAX_FRAME_PIXELS:
        raise DetrtError(f"{name} is {size[0]}x{size[1]}, over the limit of {MAX_FRAME_PIXELS:,} pixels. Shrink it.")


@lru_cache(maxsize=64)
def _scaling(source: Size, target: Size) -> tuple[NDArray[np.float32], ...]:
    """A box's gain, and its lowest and highest values."""
    highest = np.array(target * 2, np.float32)
    gain = np.divide(highest, np.array(source * 2, np.float32), dtype=np.float32)
    return gain, np.zeros(4, np.float32), highest


def rescale(xyxy: NDArray[np.float32], source: Size, target: Size) -> NDArray[np.float32]:
    """Moves boxes from an image of one size to the same image at another, and clips them to it."""
    gain, low, high = _scaling(source, target)
    return np.minimum(np.maximum(xyxy * gain, low), high)


class LabelList(list[str]):
    """A list of names. Compared with one name it gives a mask, as an array would: `found[found.labels == "cup"]`."""

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return np.array([label == other for label in self], bool)
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else super().__ne__(other)


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects found in one frame, best first. The attribute names are those of the supervision library.

    Example:
        cups = found[found.labels == "cup"]
        for (x1, y1, x2, y2), confidence in zip(cups.xyxy, cups.confidence):
            print(x1, y1, x2, y2, confidence)
    """

    xyxy: NDArray[np.float32]  # [N, 4], in the frame's pixels
    confidence: NDArray[np.float32]  # [N]
    class_id: NDArray[np.int32]  # [N]
    class_names: Sequence[str] = field(default=(), repr=False)  # the model's labels, indexed by class id
    segments: Segments | None = field(default=None, repr=False)  # from a panoptic model
    exact: bool = True  # false if a plugin-free engine ran out of NMS passes on this frame
    tracker_id: NDArray[np.int32] | None = None  # [N], from 1; None without tracking

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, index: Any) -> "Detections":
        """A subset, by slice, boolean mask, indices or one index."""
        if isinstance(index, bool | str):
            raise DetrtError(
                f"Detections cannot be selected by {index!r}. Give a mask, such as found.labels == 'cup' or "
                "np.isin(found.labels, ['cup', 'bowl'])."
            )
        rows = np.arange(len(self.confidence))[index].ravel()
        return Detections(
            self.xyxy.take(rows, 0),
            self.confidence[rows],
            self.class_id[rows],
            self.class_names,
            self.segments.take(rows) if self.segments else None,
            self.exact,
            None if self.tracker_id is None else self.tracker_id[rows],
        )

    @property
    def labels(self) -> LabelList:
        """Each detection's class name."""
        return LabelList([self.class_names[index] for index in self.class_id.tolist()])

    def rescaled(self, source: Size, target: Size) -> "Detections":
        """The same detections in a frame that was resized from `source` to `target`."""
        segments = replace(self.segments, frame=target) if self.segments else None
        return replace(self, xyxy=rescale(self.xyxy, source, target), segments=segments)

    def to_records(self) -> list[dict[str, Any]]:
        """One JSON-ready dictionary per detection."""
        rows = zip(self.xyxy.tolist(), self.confidence.tolist(), self.class_id.tolist(), strict=True)
        records = [
            {
                "xyxy": [round(value, 2) for value in box],
                "confidence": round(confidence, 5),
                "class_id": class_id,
                "label": self.class_names[class_id],
            }
            for box, confidence, class_id in rows
        ]
        if self.segments:
            for record, segment in zip(records, self.segments.id.tolist(), strict=True):
                record["segment_id"] = segment
        if self.tracker_id is not None:
            for record, tracker_id in zip(records, self.tracker_id.tolist(), strict=True):
                record["tracker_id"] = tracker_id
        return records

    def to_supervision(self) -> Any:
        """A `supervision.Detections` with arrays of its own, and the labels as its `class_name`."""
        with needs_extra("supervision", "to_supervision"):
            import supervision

        return supervision.Detections(
            self.xyxy.copy(),
            mask=self.segments.masks() if self.segments else None,
            confidence=self.confidence.copy(),
            class_id=self.class_id.astype(int),
            tracker_id=None if self.tracker_id is None else self.tracker_id.astype(int),
            data={"class_name": np.array(self.labels, str)},
        )

    @classmethod
    def from_records(cls, records: Sequence[dict[str, Any]], class_names: Sequence[str]) -> "Detections":
        """The reverse of `to_records`, without segments. An empty list gives no `tracker_id`."""
        is_tracked = bool(records) and "tracker_id" in records[0]
        return cls(
            np.array([record["xyxy"] for record in records], np.float32).reshape(-1, 4),
            np.array([record["confidence"] for record in records], np.float32),
            np.array([record["class_id"] for record in records], np.int32),
            class_names,
            tracker_id=np.array([record["tracker_id"] for record in records], np.int32) if is_tracked else None,
        )
