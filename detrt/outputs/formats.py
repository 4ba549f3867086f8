"""What a file of results holds: JSON Lines, COCO or MOTChallenge results, or text."""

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
    """Turns results into a file's bytes.

    It hands `append` whole units only, so that a file can be read wherever it was stopped.
    """

    drawn = False  # whether it needs the frames' pixels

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

    id_map = np.asfortranarray(segments.id_map())
    is_stuff_by_id = dict(zip(segments.id.tolist(), segments.is_stuff.tolist(), strict=True))
    is_stuff_by_id.pop(0, None)  # no segment
    records = []
    for segment_id, is_stuff in is_stuff_by_id.items():
        runs = encode((id_map == segment_id).view(np.uint8))
        mask = {"size": runs["size"], "counts": runs["counts"].decode()}
        records.append({"id": segment_id, "stuff": is_stuff, "area": int(area(runs)), "segmentation": mask})
    return records


class JsonLines(Format):
    """One JSON object for each frame."""

    def write(self, result: Result, source: Source) -> None:
        frame = result.frame
        width, height = size_of(frame.image)
        line: dict[str, Any] = {"source": frame.source, "frame": frame.index, "time": round(frame.time, 6)}
        if frame.utc:
            line["utc"] = frame.utc.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        line |= {"width": width, "height": height, "detections": result.found.to_records()}
        if result.found.tracker_id is not None:
            line["detected"] = result.detected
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
    """A JSON list with one object for each detection."""

    def __init__(self, append: Callable[[bytes], None], ids: CocoIds) -> None:
        super().__init__(append)
        self._ids = ids
        self._is_empty = True

    def write(self, result: Result, source: Source) -> None:
        image_id = self._ids.images.get(source.name) if source.kind == "image" else result.frame.index
        text = ""
        for record in result.found.to_records():
            category_id = self._ids.categories.get(record["class_id"])
            if image_id is None or category_id is None:
                continue
            x1, y1, x2, y2 = record["xyxy"]
            box = [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)]
            entry = {"image_id": image_id, "category_id": category_id, "bbox": box, "score": record["confidence"]}
            text += "[\n" if self._is_empty else ",\n"
            text += json.dumps(entry)
            self._is_empty = False
        self.append(text.encode())

    def finish(self) -> None:
        self.append(b"[]\n" if self._is_empty else b"\n]\n")


class MotResults(Format):
    """MOTChallenge's result format: a line for each box of each track, with frames counted from 1."""

    def write(self, result: Result, source: Source) -> None:
        frame = result.frame.index + 1
        text = ""
        for record in result.found.to_records():
            x1, y1, x2, y2 = record["xyxy"]
            box = f"{x1:.2f},{y1:.2f},{x2 - x1:.2f},{y2 - y1:.2f}"
            text += f"{frame},{record['tracker_id']},{box},{record['confidence']:.5f},-1,-1,-1\n"
        self.append(text.encode())


class Text(Format):
    """For a person at a terminal."""

    def write(self, result: Result, source: Source) -> None:
        frame = result.frame
        found = result.found
        text = f"{frame.source} frame {frame.index}: {len(found)} found\n"
        names: list[str] = found.labels
        if found.tracker_id is not None:
            names = [f"{label} #{tracker_id}" for label, tracker_id in zip(names, found.tracker_id, strict=True)]
        for name, confidence, box in zip(names, found.confidence, found.xyxy, strict=True):
            corners = ", ".join(f"{value:.0f}" for value in box)
            text += f"  {name} {confidence:.2f} [{corners}]\n"
        self.append(text.encode(errors="surrogateescape"))
