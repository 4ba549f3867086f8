"""A COCO data set as examples, and views of examples as batches of an exported model's inputs."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detrt.core.canvas import Size, round_canvas
from detrt.core.detections import Image, size_of
from detrt.core.errors import DetrtError
from detrt.datasets.coco import Dataset
from detrt.training.augmentation import TrainingView
from detrt.training.examples import Example
from detrt.video.sources import read_image

log = logging.getLogger(__name__)

HELD_OUT = 8  # one image in so many
STORED_BYTES = 1 << 30


@dataclass(frozen=True)
class Batch:
    image: Tensor  # these two are an exported model's inputs
    size: Tensor
    frames: list[Size]  # before scaling
    truth: list[tuple[Tensor, Tensor]]  # each frame's boxes, in canvas pixels, and their classes
    unsure: Sequence[Tensor] = ()  # each frame's boxes that are neither objects nor background
    certainty: Sequence[Tensor] = ()  # of each frame's objects, up to 1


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


class ImageStore:
    """Reads the examples' images, and keeps the first of them in memory: decoding takes longer than a small step."""

    def __init__(self) -> None:
        self._images: dict[Path, Image] = {}
        self._bytes = 0

    def read(self, path: Path) -> Image:
        if path in self._images:
            return self._images[path]
        image = read_image(path)
        if self._bytes + image.nbytes <= STORED_BYTES:
            self._images[path] = image
            self._bytes += image.nbytes
        return image


def _batch_of(views: Sequence[TrainingView], device: str) -> Batch:
    """On the smallest canvas that holds them."""
    sizes = [size_of(view.image) for view in views]
    canvas_width, canvas_height = round_canvas(np.max(sizes, 0).tolist())
    image = np.zeros((len(views), canvas_height, canvas_width, 3), np.uint8)
    for slot, (width, height), view in zip(image, sizes, views, strict=True):
        slot[:height, :width] = view.image
    return Batch(
        image=torch.from_numpy(image).to(device),
        size=torch.tensor(sizes, dtype=torch.int32, device=device),
        frames=[view.frame for view in views],
        truth=[(torch.tensor(view.xyxy, device=device), torch.tensor(view.classes, device=device)) for view in views],
        certainty=[torch.tensor(view.certainty, device=device) for view in views],
        unsure=[torch.tensor(view.unsure, device=device) for view in views],
    )


def batches(views: Iterable[TrainingView], size: int, device: str) -> Iterator[Batch]:
    waiting = iter(views)
    while group := list(islice(waiting, size)):
        yield _batch_of(group, device)
