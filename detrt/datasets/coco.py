"""COCO-format data sets."""

import json
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from detrt.core.canvas import Size
from detrt.core.classes import learnt_classes, name_key
from detrt.core.errors import DetrtError
from detrt.core.files import require_file
from detrt.core.manifest import is_unnamed, reading
from detrt.datasets.boxes import mend_boxes
from detrt.video.sources.images import upright_size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ListedImage:
    """An entry of a COCO file's `images`."""

    id: Any  # as the file writes it
    name: PurePosixPath
    size: Size  # 0 for a side that is not given


@dataclass(frozen=True)
class Dataset:
    path: Path
    images: dict[Any, Path]  # by image id
    categories: dict[int, str]  # by category id
    annotations: list[dict[str, Any]]
    masks: dict[Any, Path] = field(default_factory=dict)  # of a panoptic file: PNG files by image id
    stuff: frozenset[int] = frozenset()  # the categories that are no things
    merged: dict[int, int] = field(default_factory=dict)  # the category that took the place of each of its namesakes

    @classmethod
    def load(cls, path: str | Path, folder: str | Path | None = None) -> "Dataset":
        """The images are looked for in `folder`, by default the one that holds the JSON file."""
        dataset, listed = read_coco(Path(path))
        if not dataset.annotations:
            raise DetrtError(f"{path} has no boxes to compare with.")
        images = _find_images(listed, dataset.path, Path(folder) if folder else None)
        sizes = {id_: _checked_size(images[id_], entry.size, dataset.path) for id_, entry in listed.items()}
        mend_boxes(dataset.annotations, sizes, dataset.path)
        return replace(dataset, images=images)

    def categories_of(self, labels: Sequence[str]) -> dict[int, int]:
        """The category of each class that has one: by name, or by id for a class that has no name."""
        by_name = {name_key(name): category for category, name in self.categories.items()}
        # Where class 0 is the background but category 0 is a thing, the two numberings cannot be the same.
        used = {box["category_id"] for box in self.annotations} or self.categories
        same_ids = not (labels[0] == "background" and 0 in used)
        found = {}
        for index, label in learnt_classes(labels).items():
            by_id = self.merged.get(index, index) if same_ids and is_unnamed(label) else None
            category = by_name.get(name_key(label), by_id)
            if category is not None and category in self.categories:
                found[index] = category
        return found

    def category_ids(self, labels: Sequence[str]) -> dict[int, int]:
        """Those of `categories_of` that have boxes. It reports the other classes, and the other categories."""
        annotated = {box["category_id"] for box in self.annotations}
        ids = {index: category for index, category in self.categories_of(labels).items() if category in annotated}
        if not ids:
            raise DetrtError(f"None of the model's classes has boxes in {self.path}. Name its classes with --labels.")
        if by_id := [f"{labels[i]} as {self.categories[c]}" for i, c in ids.items() if is_unnamed(labels[i])]:
            log.info("Scoring by id: %s.", ", ".join(by_id))
        if unmatched := [label for index, label in learnt_classes(labels).items() if index not in ids]:
            log.warning(
                "%s has no boxes of these classes, so the AP leaves them out: %s.", self.path, ", ".join(unmatched)
            )
        if unknown := self.left_out(ids):
            log.warning(
                "The model has no class for these categories of %s, so the AP leaves them out: %s.",
                self.path,
                _with_counts(unknown),
            )
        return ids

    def left_out(self, categories: Mapping[int, int]) -> dict[str, int]:
        """How many boxes each category has that is not among those of `category_ids`, the largest first."""
        scored = set(categories.values())
        counts = Counter(box["category_id"] for box in self.annotations)
        return {self.categories[id_]: count for id_, count in counts.most_common() if id_ not in scored}


def read_coco(path: Path) -> tuple[Dataset, dict[str, ListedImage]]:
    """What the file says: a data set whose images are still to be found, and its list of them by id."""
    require_file(path)
    with reading(path, "It should be a COCO file with images, annotations and categories."):
        data = json.loads(path.read_bytes(), object_hook=_without_outline)
        listed = {_id_text(image["id"]): _listed_image(image) for image in data["images"]}
        categories = {_id_number(category["id"]): str(category["name"]).strip() for category in data["categories"]}
        entries = data.get("annotations") or []
        boxes = [_annotation(box, number, path) for number, box in enumerate(_boxes(entries), 1)]
        painted = (entry for entry in entries if "segments_info" in entry)
        masks = {_id_text(entry["image_id"]): path.with_suffix("") / entry["file_name"] for entry in painted}
        stuff = frozenset(_id_number(each["id"]) for each in data["categories"] if not each.get("isthing", 1))
    if len(listed) < len(data["images"]) or len(categories) < len(data["categories"]):
        raise DetrtError(f"{path} repeats image or category ids, as joined files do. Give each an id of its own.")

    for kind, known in ("image", listed), ("category", categories):
        if stray := Counter(box[f"{kind}_id"] for box in boxes if box[f"{kind}_id"] not in known):
            examples = _with_counts(dict(stray.most_common(10))) + (", and more" if len(stray) > 10 else "")
            log.warning("%s does not list these %s ids, so their boxes are left out: %s.", path, kind, examples)
            boxes = [box for box in boxes if box[f"{kind}_id"] in known]
    return _with_namesakes_merged(Dataset(path, {}, categories, boxes, masks, stuff)), listed


def _with_counts(boxes: Mapping[Any, int]) -> str:
    return ", ".join(f"{name} ({count} {'box' if count == 1 else 'boxes'})" for name, count in boxes.items())


def _without_outline(entry: dict[str, Any]) -> dict[str, Any]:
    """Polygons are most of a COCO file, and would be most of the memory."""
    entry.pop("segmentation", None)
    return entry


def _id_text(value: object) -> str:
    """Tools mix 7, "7" and, after a pass through a spreadsheet or a data frame, 7.0."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value))


def _id_number(value: object) -> int:
    return int(_id_text(value))


def _listed_image(image: dict[str, Any]) -> ListedImage:
    name = PurePosixPath(image["file_name"].replace("\\", "/"))
    size = _id_number(image.get("width") or 0), _id_number(image.get("height") or 0)
    return ListedImage(image["id"], name, size)


def _annotation(box: dict[str, Any], number: int, path: Path) -> dict[str, Any]:
    """Labelling tools leave out `area` and `iscrowd`, and COCO's scoring takes an id of 0 for "unmatched"."""
    sides = [math.nan if value is None else float(value) for value in box.get("bbox") or ()]  # null is JavaScript's NaN
    if len(sides) != 4:
        raise DetrtError(f"Annotation number {number} in {path} has no bbox of four numbers. Add one, or remove it.")
    area = float(box.get("area") or 0)
    return {
        "id": number,
        "image_id": _id_text(box["image_id"]),
        "category_id": _id_number(box["category_id"]),
        "bbox": sides,
        "area": area if 0 < area < math.inf else abs(sides[2] * sides[3]),
        "iscrowd": int(box.get("iscrowd") or 0),
        "segment": box.get("segment"),  # in a panoptic file, its id in the PNG
    }


def _boxes(annotations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A panoptic file has one annotation for each image, which lists its segments."""
    boxes = []
    for entry in annotations:
        if "segments_info" in entry:
            boxes += [
                box | {"image_id": entry["image_id"], "segment": int(box["id"])} for box in entry["segments_info"]
            ]
        else:
            boxes.append(entry)
    return boxes


def _with_namesakes_merged(dataset: Dataset) -> Dataset:
    """Names that differ only in case or spacing become one category: the one of them with the most boxes."""
    counts = Counter(box["category_id"] for box in dataset.annotations)
    namesakes = defaultdict(list)
    for id_, name in dataset.categories.items():
        namesakes[name_key(name)].append(id_)
    merged: dict[int, int] = {}
    for ids in namesakes.values():
        kept = max(ids, key=counts.__getitem__)
        merged |= {id_: kept for id_ in ids if id_ != kept}
        if sum(counts[id_] > 0 for id_ in ids) > 1:
            names = " and ".join(f"{dataset.categories[id_]!r} (id {id_})" for id_ in ids)
            log.warning("In %s, the categories %s count as one.", dataset.path, names)
    for box in dataset.annotations:
        box["category_id"] = merged.get(box["category_id"], box["category_id"])
    categories = {id_: name for id_, name in dataset.categories.items() if id_ not in merged}
    return replace(dataset, categories=categories, merged=merged)


def _find_images(listed: Mapping[str, ListedImage], path: Path, folder: Path | None) -> dict[str, Path]:
    images = {id_: _find_image(entry.name, path, folder) for id_, entry in listed.items()}
    names: dict[Path, PurePosixPath] = {}
    for id_, image in images.items():
        name = listed[id_].name
        if names.setdefault(image, name) != name:
            raise DetrtError(
                f"{path} lists {names[image]} and {name}, and both would be {image}. "
                "Give --images the folder that holds their folders."
            )
    if repeats := len(images) - len(names):
        log.warning("%s lists %d images again under other ids. Each is scored with only its own boxes.", path, repeats)
    return images


def _find_image(name: PurePosixPath, path: Path, folder: Path | None) -> Path:
    """Labels often keep the paths of the machine that made them, so the longest end of `name` that exists counts."""
    root = folder or path.parent
    parts = name.parts[1:] if name.is_absolute() else name.parts
    ends = (root.joinpath(*parts[start:]) for start in range(len(parts)))
    as_written = root / name
    if as_written.is_file() and not (folder and name.is_absolute()):
        return as_written
    for place in *ends, as_written:
        if place.is_file():
            return place
    raise DetrtError(f"{path} lists {name}, which does not exist in {root}. Give the images' folder with --images.")


def _checked_size(image: Path, labelled: Size, path: Path) -> Size:
    size = upright_size(image)
    if all(labelled) and size != labelled:
        raise DetrtError(
            f"{image} is {size[0]}x{size[1]}, but {path} labels it as {labelled[0]}x{labelled[1]}. It was "
            "resized, or is turned by an EXIF tag that the labelling tool ignored. Give the images as labelled."
        )
    return size
