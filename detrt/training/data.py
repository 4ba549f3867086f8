"""A COCO data set as batches, scaled and padded exactly as an exported model gets its frames."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detrt.core.canvas import Size
from detrt.core.detections import Image, rescale, size_of
from detrt.core.errors import DetrtError
from detrt.core.manifest import Manifest
from detrt.datasets.coco import Dataset
from detrt.evaluation.passes import batches_of
from detrt.runtime.cpu.backend import paint_canvas
from detrt.training.options import TrainingOptions

log = logging.getLogger(__name__)

HELD_OUT = 8  # one image in so many
MIN_BOX_SIDE = 0.01  # in canvas pixels


@dataclass(frozen=True)
class Example:
    """An image and its objects, in its own pixels."""

    path: Path
    xyxy: NDArray[np.float32]
    classes: NDArray[np.int64]


@dataclass(frozen=True)
class Batch:
    image: Tensor  # these two are an exported model's inputs
    size: Tensor
    frames: list[Size]  # before scaling
    truth: list[tuple[Tensor, Tensor]]  # each frame's boxes, in canvas pixels, and their classes


def class_names(dataset: Dataset) -> dict[int, str]:
    """The categories that have boxes to learn from, in the order of their ids."""
    used = {box["category_id"] for box in dataset.annotations if not box["iscrowd"]} - dataset.stuff
    if not used:
        raise DetrtError(f"{dataset.path} has no boxes to train on, other than crowds. Label some objects.")
    names = {category: dataset.categories[category] for category in sorted(used)}
    name, count = Counter(name.casefold() for name in names.values()).most_common(1)[0]
    if count > 1:
        raise DetrtError(f"{dataset.path} has {count} categories named {name!r}. Merge them, or rename them.")
    if unused := [name for category, name in dataset.categories.items() if category not in used]:
        log.info("Leaving out the categories that have no boxes to train on: %s.", ", ".join(unused))
    return names


def _sided_classes(dataset: Dataset) -> list[str]:
    """The names that a mirror would make wrong: those with a left or a right, and digits."""
    names = list(dataset.categories.values())
    sided = [name for name in names if re.search(r"(?<![a-z])(?i:left|right)(?![a-z])|[a-z](Left|Right)", name)]
    digits = [name for name in names if re.fullmatch(r"\d", name)]
    return sided + (digits if len(digits) == 10 else [])


def with_mirroring_settled(plan: TrainingOptions, dataset: Dataset) -> TrainingOptions:
    """Unless the user has chosen, images are mirrored if no class has a side."""
    if plan.mirror is not None:
        return plan
    sided = _sided_classes(dataset)
    if sided:
        log.info("No image is mirrored, since that would change these classes: %s.", ", ".join(sided))
    return replace(plan, mirror=not sided)


def _part(dataset: Dataset, image_ids: set[Any]) -> Dataset:
    images = {image: path for image, path in dataset.images.items() if image in image_ids}
    annotations = [box for box in dataset.annotations if box["image_id"] in image_ids]
    return replace(dataset, images=images, annotations=annotations)


def hold_out(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """For training, and for validation. Both get images with objects, whatever the seed, and training every class."""
    objects = [box for box in dataset.annotations if not box["iscrowd"]]
    occupied = {box["image_id"] for box in objects}
    shuffled = np.random.default_rng(0).permutation(sorted(dataset.images)).tolist()
    occupied_first = sorted(shuffled, key=lambda image: image not in occupied)
    held = set(occupied_first[::HELD_OUT])

    taught = {box["category_id"] for box in objects if box["image_id"] not in held}
    image_of_untaught = {box["category_id"]: box["image_id"] for box in objects if box["category_id"] not in taught}
    held -= set(image_of_untaught.values())
    if not held & occupied:
        raise DetrtError(f"{dataset.path} has too few images with objects to hold any out. Give --val FILE.")
    return _part(dataset, dataset.images.keys() - held), _part(dataset, held)


def examples_of(dataset: Dataset, class_ids: dict[int, int]) -> list[Example]:
    """One for each image, even an empty one. `class_ids` is by category. A crowd is no object to learn."""
    boxes = defaultdict(list)
    classes = defaultdict(list)
    for box in dataset.annotations:
        if not box["iscrowd"] and box["category_id"] in class_ids:
            x, y, width, height = box["bbox"]
            boxes[box["image_id"]].append([x, y, x + width, y + height])
            classes[box["image_id"]].append(class_ids[box["category_id"]])
    return [
        Example(path, np.array(boxes[image], np.float32).reshape(-1, 4), np.array(classes[image], np.int64))
        for image, path in dataset.images.items()
    ]


def _truth(example: Example, size: Size, scaled: Size, is_flipped: bool, device: str) -> tuple[Tensor, Tensor]:
    """Its boxes in canvas pixels, and their classes. A box is clipped, and dropped if nothing is left."""
    xyxy = rescale(example.xyxy, size, scaled)
    if is_flipped:
        xyxy[:, [0, 2]] = scaled[0] - xyxy[:, [2, 0]]
    has_area = (xyxy[:, 2:] - xyxy[:, :2] > MIN_BOX_SIDE).all(1)
    return torch.tensor(xyxy[has_area]).to(device), torch.tensor(example.classes[has_area]).to(device)


def _painted(frames: list[Image], manifest: Manifest, device: str) -> tuple[Tensor, Tensor]:
    """An exported model's two inputs, on the smallest canvas that holds these frames."""
    width, height = np.max([manifest.resize.canvas_for(size_of(frame)) for frame in frames], 0).tolist()
    inputs = paint_canvas(replace(manifest, canvas=(width, height), batch=len(frames)), frames)
    return torch.from_numpy(inputs["image"]).to(device), torch.tensor(inputs["size"]).to(device)


def batches(
    examples: Sequence[Example], manifest: Manifest, device: str, flipped: Sequence[bool] = ()
) -> Iterator[Batch]:
    """The examples in order. `flipped` says of each whether to mirror it."""
    waiting = zip(examples, flipped or [False] * len(examples), strict=True)
    for read in batches_of([example.path for example in examples], manifest.batch):
        frames = []
        truth = []
        for frame in read:
            example, is_flipped = next(waiting)
            size = size_of(frame)
            frames.append(np.ascontiguousarray(frame[:, ::-1]) if is_flipped else frame)
            truth.append(_truth(example, size, manifest.resize.scaled(size), is_flipped, device))
        image, sizes = _painted(frames, manifest, device)
        yield Batch(image, sizes, [size_of(frame) for frame in frames], truth)
