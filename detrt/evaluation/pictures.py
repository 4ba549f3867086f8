"""Pictures of the frames on which two models differ most."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from detrt.core.detections import Detections, Image, size_of
from detrt.core.files import atomic, require_output
from detrt.core.matching import compare, drift
from detrt.evaluation.comparison import TOLERANCE, Pair
from detrt.outputs import overlay
from detrt.outputs.ownership import marked, require_replaceable
from detrt.video.sources import read_image

PICTURES = 6
_MIN_WIDTH = 480
_MAX_WIDTH = 1280


def _panel(image: Image, found: Detections, title: str) -> Image:
    width, height = size_of(image)
    shown_width = min(max(width, _MIN_WIDTH), _MAX_WIDTH)
    shown_size = shown_width, max(round(height * shown_width / width), 1)
    picture = cv2.resize(image, shown_size, interpolation=cv2.INTER_AREA)
    confident = found[found.confidence > TOLERANCE.min_score]
    panel = overlay.draw(picture, confident.rescaled((width, height), shown_size))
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


def _worst_first(pairs: Sequence[Pair]) -> list[int]:
    """The indices of the frames in which the models disagree: by the number of disagreements, then by drift."""
    disagreements = [compare([pair], TOLERANCE).wrong for pair in pairs]
    differing = [index for index, count in enumerate(disagreements) if count]
    return sorted(differing, key=lambda index: (disagreements[index], drift([pairs[index]])), reverse=True)


def draw_worst(folder: Path, paths: Sequence[Path], pairs: Sequence[Pair], titles: tuple[str, str]) -> dict[int, Path]:
    """Writes worst-1.jpg and so on, with the two side by side. Returns them by the index of their frame."""
    files = _files_in(folder)
    worst = dict(zip(_worst_first(pairs), files, strict=False))
    for stale in files[len(worst) :]:
        stale.unlink(missing_ok=True)
    for index, file in worst.items():
        image = read_image(paths[index])
        panels = [_panel(image, found, title) for found, title in zip(pairs[index], titles, strict=True)]
        _, encoded = cv2.imencode(".jpg", np.hstack(panels))
        folder.mkdir(exist_ok=True)
        with atomic(file) as draft:
            draft.write_bytes(marked(encoded.tobytes()))
    return worst
