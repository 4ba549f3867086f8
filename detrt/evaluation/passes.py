"""Takes a list of image files through a model, with progress."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from detrt.core.background import in_background
from detrt.core.detections import Detections, Image
from detrt.core.progress import Pace
from detrt.runtime.backend import Backend
from detrt.runtime.overlap import overlapped
from detrt.video.sources import read_image

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 10


def batches_of(paths: Sequence[Path], size: int) -> Generator[list[Image], None, None]:
    """Decoded in a thread, ahead of their use."""
    starts, pace = range(0, len(paths), size), Pace(_SECONDS_BETWEEN_REPORTS)
    with closing(in_background([read_image(path) for path in paths[i : i + size]] for i in starts)) as batches:
        for done, batch in zip(starts, batches, strict=True):
            if pace.due() and done:
                log.info("  %d of %d images, %.0f s left", done, len(paths), pace.elapsed * (len(paths) / done - 1))
            yield batch


def detect_in_turn(backend: Backend, paths: Sequence[Path]) -> Iterator[Detections]:
    return overlapped(backend.submit, batches_of(paths, backend.manifest.batch))


def detect_all(backend: Backend, paths: Sequence[Path]) -> list[Detections]:
    return list(detect_in_turn(backend, paths))
