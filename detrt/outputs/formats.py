"""What a file of results holds: JSON Lines, COCO results or text."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from detrt.core.detections import size_of
from detrt.core.segments import Segments
from detrt.runtime.pipeline import Result
from detrt.video.sources import Source


class Format(ABC):
    """Hands `append` whole units only, so that a file can be read wherever it was stopped."""

    drawn = False

    def __init__(self, append: Callable[[bytes], None]) -> None:
        self.append = append

    @abstractmethod
    def write(self, result: Result, source: Source) -> None: ...

    def flush(self) -> None:  # noqa: B027
        """Writes what is held back, and can go on."""

    def finish(self) -> None:  # noqa: B027 (not every format has an end)
        """Writes what is held back."""


def _segment_records(segments: Segments) -> list[dict[str, Any]]:
    """Each mask in COCO's run-length encoding, at the frame's size."""
    from pycocotools.mask import area, encode

    ids, records = np.asfortranarray(segments.id_map()), []
    for id_, stuff in dict(zip(segments.id.tolist(), segments.is_stuff.tolist(), strict=True)).items():
        if id_:
            runs = encode((ids == id_).view(np.uint8))
            mask = {"size": runs["size"], "counts": runs["counts"].decode()}
            records.append({"id": id_, "stuff": stuff, "area": int(area(runs)), "segmentation": mask})
    return records


class JsonLines(Format):
    def write(self, result: Result, source: Source) -> None:
        frame, (width, height) = result.frame, size_of(result.frame.image)
        line: dict[str, Any] = {"source": frame.source, "frame": frame.index, "time": round(frame.time, 6)}
        if frame.utc:
            line["utc"] = frame.utc.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        line |= {"width": width, "height": height, "detections": result.found.to_records()}
        if not result.found.exact:
            line["exact"] = False
        if result.found.segments:
            line["segments"] = _segment_records(result.found.segments)
        self.append(f"{json.dumps(line)}\n".encode())


class CocoIds(ABC):
    """The ids in COCO results. Images and classes that have none are left out, and a video frame's is its index."""

    def __init__(self, images: dict[str, Any]) -> None:
        self.images = images  # by source name
        self.categories: dict[int, int] = {}  # by class id

    @abstractmethod
    def learn_classes(self, labels: Sequence[str]) -> None:
        """Fills `categories`, once the model has loaded."""


class CocoResults(Format):
    def __init__(self, append: Callable[[bytes], None], ids: CocoIds) -> None:
        super().__init__(append)
        self._ids = ids
        self._opening = "["

    def write(self, result: Result, source: Source) -> None:
        image_id = self._ids.images.get(source.name) if source.kind == "image" else result.frame.index
        text = ""
        for record in result.found.to_records():
            category_id = self._ids.categories.get(record["class_id"])
            if image_id is None or category_id is None:
                continue
            x1, y1, x2, y2 = record["xyxy"]
            box = [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)]
            entry = {"image_id": image_id, "category_id": category_id, "bbox": box}
            text += f"{self._opening}\n{json.dumps(entry | {'score': record['confidence']})}"
            self._opening = ","
        self.append(text.encode())

    def finish(self) -> None:
        self.append(b"[]\n" if self._opening == "[" else b"\n]\n")


class Text(Format):
    def write(self, result: Result, source: Source) -> None:
        frame, found = result.frame, result.found
        text = f"{frame.source} frame {frame.index}: {len(found)} found\n"
        for label, confidence, box in zip(found.labels, found.confidence, found.xyxy, strict=True):
            text += f"  {label} {confidence:.2f} [{', '.join(f'{value:.0f}' for value in box)}]\n"
        self.append(text.encode(errors="surrogateescape"))
