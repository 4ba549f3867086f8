"""Pictures of the frames on which two models differ most."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from detrt.core.detections import Detections, Image
from detrt.core.files import atomic, require_output
from detrt.core.matching import Tolerance, compare, drift
from detrt.outputs import overlay
from detrt.outputs.ownership import marked, require_replaceable
from detrt.video.sources import read_image

PICTURES = 6
_MIN_WIDTH, _MAX_WIDTH = 480, 1280


def _panel(image: Image, found: Detections, title: str) -> Image:
    size = image.shape[1], image.shape[0]
    width = min(max(size[0], _MIN_WIDTH), _MAX_WIDTH)
    shown = width, max(round(size[1] * width / size[0]), 1)
    panel = overlay.draw(cv2.resize(image, shown, interpolation=cv2.INTER_AREA), found.rescaled(size, shown))
    return overlay.caption(panel, title)


def _files_in(folder: Path) -> list[Path]:
    return [folder / f"worst-{rank}.jpg" for rank in range(1, PICTURES + 1)]


def require_folder(folder: Path, inputs: Sequence[Path]) -> None:
    """Refuses a folder in which `draw_worst` could not write, or would replace what it should not."""
    if not folder.exists():
        require_output(folder)
        return
    for file in _files_in(folder):
        require_output(file, inputs)
        require_replaceable(file, "Give --worst another folder, or delete it.")


def draw_worst(
    folder: Path,
    paths: Sequence[Path],
    pairs: Sequence[tuple[Detections, Detections]],
    titles: tuple[str, str],
    tolerance: Tolerance,
) -> dict[int, Path]:
    """Writes worst-1.jpg and so on, with the two side by side. Returns them by the index of their frame."""
    faults = [(compare([pair], tolerance).wrong, drift([pair])) for pair in pairs]
    worst = sorted((i for i, (wrong, _) in enumerate(faults) if wrong), key=faults.__getitem__, reverse=True)
    files = _files_in(folder)
    for stale in files[len(worst) :]:
        stale.unlink(missing_ok=True)
    for index, file in zip(worst, files, strict=False):
        image = read_image(paths[index])
        sides = zip(pairs[index], titles, strict=True)
        panels = [_panel(image, found[found.confidence > tolerance.min_score], title) for found, title in sides]
        folder.mkdir(exist_ok=True)
        with atomic(file) as draft:
            draft.write_bytes(marked(cv2.imencode(".jpg", np.hstack(panels))[1].tobytes()))
    return dict(zip(worst, files, strict=False))
