"""Chooses the canvas of an export."""

from typing import TYPE_CHECKING

from detrt.core.canvas import Size
from detrt.core.detections import size_of
from detrt.datasets.coco import Dataset
from detrt.datasets.sampling import evenly
from detrt.video.sources import read_image

if TYPE_CHECKING:
    from detrt.export.loaded import LoadedModel

_IMAGES_FOR_ORIENTATION = 24


def choose_canvas(loaded: "LoadedModel", like: Size | None, dataset: Dataset | None) -> Size:
    """One for frames `like` these; or else for any landscape frame, or any portrait one if the data is all portrait."""
    width, height = loaded.canvas_for(like)
    is_settled = like or loaded.resize.stretch or loaded.size_limit
    if is_settled or dataset is None:
        return width, height
    paths = evenly(list(dataset.images.values()), _IMAGES_FOR_ORIENTATION)
    sizes = (size_of(read_image(path)) for path in paths)
    is_portrait = all(frame_width < frame_height for frame_width, frame_height in sizes)
    return (height, width) if is_portrait else (width, height)
