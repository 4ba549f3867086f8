"""Takes a list of image files through a model, with progress."""

import json
import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from detrt.core.background import in_background
from detrt.core.cache import cached
from detrt.core.detections import Detections, Image
from detrt.core.files import sha256
from detrt.core.progress import Pace
from detrt.runtime.backend import Backend
from detrt.runtime.cpu.backend import CpuBackend
from detrt.runtime.overlap import overlapped
from detrt.video.sources import read_image

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 10


def batches_of(paths: Sequence[Path], size: int) -> Generator[list[Image], None, None]:
    """The images in batches. A thread decodes them ahead of their use."""
    starts = range(0, len(paths), size)
    decoded = ([read_image(path) for path in paths[start : start + size]] for start in starts)
    pace = Pace(_SECONDS_BETWEEN_REPORTS)
    with closing(in_background(decoded)) as batches:
        for done, batch in zip(starts, batches, strict=True):
            if pace.due() and done:
                seconds_left = pace.elapsed * (len(paths) / done - 1)
                log.info("  %d of %d images, %.0f s left", done, len(paths), seconds_left)
            yield batch


def detect_in_turn(backend: Backend, paths: Sequence[Path]) -> Iterator[Detections]:
    return overlapped(backend.submit, batches_of(paths, backend.manifest.batch))


def detect_all(backend: Backend, paths: Sequence[Path]) -> list[Detections]:
    return list(detect_in_turn(backend, paths))


def cached_detections(model: Path, labels: Sequence[str], paths: Sequence[Path], title: str) -> list[Detections]:
    """The boxes that a model finds on the CPU. It is run only if these very files have not met before."""

    def run(file: Path) -> None:
        log.info("Running %s on %d frames.", title, len(paths))
        with closing(CpuBackend(model)) as backend:
            file.write_text(json.dumps([to_stored(found) for found in detect_in_turn(backend, paths)]))

    key = sha256(model), [sha256(path) for path in paths]
    stored = json.loads(cached("detections.json", key, run).read_bytes())
    return [from_stored(entry, labels) for entry in stored]


def to_stored(found: Detections) -> dict[str, list[Any]]:
    """The boxes as JSON, with no rounding."""
    return {"xyxy": found.xyxy.tolist(), "confidence": found.confidence.tolist(), "class_id": found.class_id.tolist()}


def from_stored(entry: dict[str, list[Any]], labels: Sequence[str]) -> Detections:
    return Detections(
        np.array(entry["xyxy"], np.float32).reshape(-1, 4),
        np.array(entry["confidence"], np.float32),
        np.array(entry["class_id"], np.int32),
        labels,
    )
