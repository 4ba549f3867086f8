"""A COCO data set as batches, scaled and padded exactly as an exported model gets its frames."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detrt.core.canvas import Size
from detrt.core.detections import rescale, size_of
from detrt.core.errors import DetrtError
from detrt.core.manifest import Manifest
from detrt.datasets.coco import Dataset
from detrt.evaluation.passes import batches_of
from detrt.runtime.cpu.backend import paint_canvas

log = logging.getLogger(__name__)

HELD_OUT = 8  # one image in so many


@dataclass(frozen=True)
class Example:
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


def sided_classes(dataset: Dataset) -> list[str]:
    """The names that a mirror would make wrong: those with a left or a right, and digits."""
    names = list(dataset.categories.values())
    sided = [name for name in names if re.search(r"(?<![a-z])(?i:left|right)(?![a-z])|[a-z](Left|Right)", name)]
    digits = [name for name in names if re.fullmatch(r"\d", name)]
    return sided + (digits if len(digits) == 10 else [])


def hold_out(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """For training, and for validation. Both get images with objects, whatever the seed, and training every class."""
    objects = [box for box in dataset.annotations if not box["iscrowd"]]
    occupied = {box["image_id"] for box in objects}
    shuffled = np.random.default_rng(0).permutation(sorted(dataset.images)).tolist()
    held = set(sorted(shuffled, key=lambda image: image not in occupied)[::HELD_OUT])
    taught = {box["category_id"] for box in objects if box["image_id"] not in held}
    held -= set({box["category_id"]: box["image_id"] for box in objects if box["category_id"] not in taught}.values())
    if not held & occupied:
        raise DetrtError(f"{dataset.path} has too few images with objects to hold any out. Give --val FILE.")

    def part(wanted: bool) -> Dataset:
        images = {image: path for image, path in dataset.images.items() if (image in held) == wanted}
        return replace(dataset, images=images, annotations=[b for b in dataset.annotations if b["image_id"] in images])

    return part(False), part(True)


def examples_of(dataset: Dataset, class_ids: dict[int, int]) -> list[Example]:
    """One for each image, even an empty one. `class_ids` is by category. A crowd is no object to learn."""
    rows = defaultdict(list)
    for box in dataset.annotations:
        if not box["iscrowd"] and box["category_id"] in class_ids:
            x, y, width, height = box["bbox"]
            rows[box["image_id"]].append([x, y, x + width, y + height, class_ids[box["category_id"]]])
    tables = [(path, np.array(rows[image], np.float32).reshape(-1, 5)) for image, path in dataset.images.items()]
    return [Example(path, table[:, :4], table[:, 4].astype(np.int64)) for path, table in tables]


def batches(
    examples: Sequence[Example], manifest: Manifest, device: str, flipped: Sequence[bool] = ()
) -> Iterator[Batch]:
    """Each on the smallest canvas that holds its frames. Boxes are clipped, and dropped if nothing is left."""
    step = manifest.batch
    for number, frames in enumerate(batches_of([example.path for example in examples], step)):
        sizes, truth = [size_of(frame) for frame in frames], []
        for slot, size in enumerate(sizes):
            index, scaled = number * step + slot, manifest.resize.scaled(size)
            xyxy = rescale(examples[index].xyxy, size, scaled)
            if flipped and flipped[index]:
                frames[slot] = np.ascontiguousarray(frames[slot][:, ::-1])
                xyxy[:, ::2] = scaled[0] - xyxy[:, 2::-2]
            real = (xyxy[:, 2:] - xyxy[:, :2] > 0.01).all(1)
            truth.append((torch.tensor(xyxy[real]).to(device), torch.tensor(examples[index].classes[real]).to(device)))
        width, height = np.max([manifest.resize.canvas_for(size) for size in sizes], 0).tolist()
        inputs = paint_canvas(replace(manifest, canvas=(width, height), batch=len(frames)), frames)
        yield Batch(torch.from_numpy(inputs["image"]).to(device), torch.tensor(inputs["size"]).to(device), sizes, truth)
