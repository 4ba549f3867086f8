"""The picture files of `inspect`."""

from collections.abc import Mapping
from pathlib import Path

import cv2

from detrt.core.detections import Image
from detrt.core.errors import DetrtError
from detrt.core.files import atomic, require_output
from detrt.outputs.ownership import marked, require_replaceable


def require_picture_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise DetrtError(f"{folder} is not a folder. Give -o a folder for the pictures.")
    require_output(folder / "picture.png" if folder.exists() else folder)


def write_pictures(pictures: Mapping[str, Image], folder: Path, stem: str) -> dict[str, str]:
    """Returns each picture's file, by its name."""
    files = {name: folder / f"{stem}-{name}.png" for name in pictures}
    for file in files.values():
        require_replaceable(file, "Give -o another folder, or delete it.")
    folder.mkdir(exist_ok=True)
    for name, picture in pictures.items():
        _, encoded = cv2.imencode(".png", picture)
        with atomic(files[name]) as draft:
            draft.write_bytes(marked(encoded.tobytes()))
    return {name: str(file) for name, file in files.items()}
