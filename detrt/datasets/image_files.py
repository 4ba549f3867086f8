"""Finds the image files that a label file lists, and checks that they are the ones that were labelled."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from detrt.core.canvas import Size
from detrt.core.errors import DetrtError
from detrt.video.sources.images import upright_size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ListedImage:
    """An entry of a COCO file's `images`."""

    id: Any  # as the file writes it
    name: PurePosixPath
    size: Size  # 0 for a side that is not given


def find_images(listed: Mapping[str, ListedImage], path: Path, folder: Path | None) -> dict[str, Path]:
    """The files by image id, in `folder` or else beside the label file `path`."""
    images = {id_: _find_image(entry.name, path, folder) for id_, entry in listed.items()}
    first_names: dict[Path, PurePosixPath] = {}
    for id_, image in images.items():
        name = listed[id_].name
        first_name = first_names.setdefault(image, name)
        if name != first_name:
            raise DetrtError(
                f"{path} lists {first_name} and {name}, and both would be {image}. "
                "Give --images the folder that holds their folders."
            )
    if repeats := len(images) - len(first_names):
        log.warning("%s lists %d images again under other ids. Each is scored with only its own boxes.", path, repeats)
    return images


def _find_image(name: PurePosixPath, path: Path, folder: Path | None) -> Path:
    """Labels often keep the paths of the machine that made them, so the longest end of `name` that exists counts."""
    root = folder or path.parent
    as_written = root / name
    folder_comes_first = folder is not None and name.is_absolute()
    if not folder_comes_first and as_written.is_file():
        return as_written
    parts = name.parts[1:] if name.is_absolute() else name.parts
    ends = [root.joinpath(*parts[start:]) for start in range(len(parts))]
    for place in *ends, as_written:
        if place.is_file():
            return place
    raise DetrtError(f"{path} lists {name}, which does not exist in {root}. Give the images' folder with --images.")


def checked_size(image: Path, labelled: Size, path: Path) -> Size:
    """The image's size, which must be the `labelled` one if the label file `path` gives any."""
    size = upright_size(image)
    if all(labelled) and size != labelled:
        raise DetrtError(
            f"{image} is {size[0]}x{size[1]}, but {path} labels it as {labelled[0]}x{labelled[1]}. It was "
            "resized, or is turned by an EXIF tag that the labelling tool ignored. Give the images as labelled."
        )
    return size
