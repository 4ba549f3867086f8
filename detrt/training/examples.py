"""An image with the objects that a model is to learn in it. No PyTorch here."""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

log = logging.getLogger(__name__)

Boxes = NDArray[np.float32]  # [N, 4], xyxy


def no_boxes() -> Boxes:
    return np.zeros((0, 4), np.float32)


def mirrored_boxes(xyxy: Boxes, width: int) -> Boxes:
    return np.column_stack([width - xyxy[:, 2], xyxy[:, 1], width - xyxy[:, 0], xyxy[:, 3]])


@dataclass(frozen=True)
class Example:
    """An image and its objects, in its own pixels."""

    path: Path
    xyxy: Boxes
    classes: NDArray[np.int64]
    unsure: Boxes = field(default_factory=no_boxes)  # these are taught neither as objects nor as background
    certainty: NDArray[np.float32] | None = None  # of each object, up to 1, if a model labelled them


class Doubts(NamedTuple):
    """The fields of an example that a model's labels add."""

    unsure: Boxes
    certainty: NDArray[np.float32]


def _sided_classes(names: Collection[str]) -> list[str]:
    """The names that a mirror would make wrong: those with a left or a right, and digits."""
    sided = [name for name in names if re.search(r"(?<![a-z])(?i:left|right)(?![a-z])|[a-z](Left|Right)", name)]
    digits = [name for name in names if re.fullmatch(r"\d", name)]
    return sided + (digits if len(digits) == 10 else [])


def may_mirror(wanted: bool | None, names: Collection[str]) -> bool:
    """Unless the user has chosen, images are mirrored if no class has a side."""
    if wanted is not None:
        return wanted
    sided = _sided_classes(names)
    if sided:
        log.info("No image is mirrored, since that would change these classes: %s.", ", ".join(sided))
    return not sided
