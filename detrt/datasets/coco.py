"""COCO-format data sets."""

import json
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from detrt.core.classes import learnt_classes, name_key
from detrt.core.errors import DetrtError
from detrt.core.files import require_file
from detrt.core.manifest import is_unnamed, reading
from detrt.core.options import Paths, as_list
from detrt.datasets.boxes import mend_boxes, without_duplicates
from detrt.datasets.image_files import ListedImage, checked_size, find_images

log = logging.getLogger(__name__)

_IDS_SHOWN = 10


@dataclass(frozen=True)
class Dataset:
    """Images with their labelled boxes."""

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
        if all(box["iscrowd"] for box in dataset.annotations):
            raise DetrtError(
                f"{path} has no boxes to compare with: all {len(dataset.annotations)} are marked iscrowd, and COCO "
                "ignores crowds. Set iscrowd to 0 for the box of a single object."
            )
        images = find_images(listed, dataset.path, Path(folder) if folder else None)
        sizes = {id_: checked_size(images[id_], entry.size, dataset.path) for id_, entry in listed.items()}
        mend_boxes(dataset.annotations, sizes, dataset.path)
        return replace(dataset, images=images, annotations=without_duplicates(dataset.annotations, dataset.path))

    def only(self, paths: Sequence[Path]) -> "Dataset":
        """The same labels for these of its images, in this order."""
        ids = {path: id_ for id_, path in self.images.items()}
        return replace(self, images={ids[path]: path for path in paths})

    def categories_of(self, labels: Sequence[str]) -> dict[int, int]:
        """The category of each class that has one: by name, or by id for a class that has no name."""
        by_name = {name_key(name): category for category, name in self.categories.items()}
        # Where class 0 is the background but category 0 is a thing, the two numberings cannot be the same.
        used = {box["category_id"] for box in self.annotations} or self.categories
        numberings_differ = labels[0] == "background" and 0 in used
        found = {}
        for index, label in learnt_classes(labels).items():
            category = by_name.get(name_key(label))
            if category is None and is_unnamed(label) and not numberings_differ:
                category = self.merged.get(index, index)
            if category is not None and category in self.categories:
                found[index] = category
        return found

    def category_ids(self, labels: Sequence[str]) -> dict[int, int]:
        """Those of `categories_of` that have boxes. It reports the other classes, and the other categories."""
        counts = self._object_counts()
        ids = {index: category for index, category in self.categories_of(labels).items() if category in counts}
        if not ids:
            raise DetrtError(
                f"None of the model's classes has boxes in {self.path}, other than crowds. "
                "Name its classes with --labels."
            )
        by_id = [f"{labels[index]} as {self.categories[ids[index]]}" for index in ids if is_unnamed(labels[index])]
        if by_id:
            log.info("Scoring by id: %s.", ", ".join(by_id))
        unmatched = ", ".join(label for index, label in learnt_classes(labels).items() if index not in ids)
        if unmatched:
            log.warning("%s has no boxes of these classes, so the AP leaves them out: %s.", self.path, unmatched)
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
        return {self.categories[id_]: count for id_, count in self._object_counts().most_common() if id_ not in scored}

    def _object_counts(self) -> Counter[int]:
        """By category id. A crowd is no object to find."""
        return Counter(box["category_id"] for box in self.annotations if not box["iscrowd"])


def is_labelled(data: Paths) -> bool:
    """Whether `--data` names a COCO file, rather than sources of frames."""
    return any(Path(str(name)).suffix.lower() == ".json" for name in as_list(data))


def load_if_labelled(data: Paths, folder: str | Path | None) -> Dataset | None:
    """The data set of `--data` and `--images`, or None if `--data` names sources of frames."""
    if not is_labelled(data):
        if folder:
            raise DetrtError("--images names the images of a COCO file, and --data is none. Give the folder as --data.")
        return None
    path, *others = as_list(data)
    if others:
        raise DetrtError("A COCO file is used alone. Leave out the other --data.")
    return Dataset.load(path, folder)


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

    boxes = _without_unlisted(boxes, "image", listed, path)
    boxes = _without_unlisted(boxes, "category", categories, path)
    return _with_namesakes_merged(Dataset(path, {}, categories, boxes, masks, stuff)), listed


def _without_unlisted(
    boxes: list[dict[str, Any]], kind: str, listed: Container[Any], path: Path
) -> list[dict[str, Any]]:
    """Leaves out the boxes whose image or category, as `kind` says, the file does not list."""
    key = f"{kind}_id"
    unlisted = Counter(box[key] for box in boxes if box[key] not in listed)
    if unlisted:
        examples = _with_counts(dict(unlisted.most_common(_IDS_SHOWN)))
        more = ", and more" if len(unlisted) > _IDS_SHOWN else ""
        log.warning("%s does not list these %s ids, so their boxes are left out: %s%s.", path, kind, examples, more)
    return [box for box in boxes if box[key] in listed]


def _with_counts(boxes: Mapping[Any, int]) -> str:
    return ", ".join(f"{name} ({count} {'box' if count == 1 else 'boxes'})" for name, count in boxes.items())


def _without_outline(entry: dict[str, Any]) -> dict[str, Any]:
    """Drops the polygons, which are most of a COCO file, and would be most of the memory."""
    entry.pop("segmentation", None)
    return entry


def _id_text(value: object) -> str:
    """An id in one spelling. Tools mix 7, "7" and, after a pass through a spreadsheet or a data frame, 7.0."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value))


def _id_number(value: object) -> int:
    return int(_id_text(value))


def _listed_image(image: dict[str, Any]) -> ListedImage:
    name = PurePosixPath(image["file_name"].replace("\\", "/"))
    size = _id_number(image.get("width") or 0), _id_number(image.get("height") or 0)
    return ListedImage(image["id"], name, size)


def _annotation(box: dict[str, Any], number: int, path: Path) -> dict[str, Any]:
    """A box with every field that scoring needs.

    Labelling tools leave out `area` and `iscrowd`, and COCO's scoring takes an id of 0 for "unmatched".
    """
    sides = [math.nan if value is None else float(value) for value in box.get("bbox") or ()]  # null is JavaScript's NaN
    if len(sides) != 4:
        raise DetrtError(f"Annotation number {number} in {path} has no bbox of four numbers. Add one, or remove it.")
    area = float(box.get("area") or 0)
    segment = box.get("segment") if isinstance(box.get("segment"), int) else None
    return {
        "id": number,
        "image_id": _id_text(box["image_id"]),
        "category_id": _id_number(box["category_id"]),
        "bbox": sides,
        "area": area if 0 < area < math.inf else abs(sides[2] * sides[3]),
        "iscrowd": int(box.get("iscrowd") or 0),
        "segment": segment,  # in a panoptic file, its id in the PNG
    }


def _boxes(annotations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One entry for each object. A panoptic file has one for each image instead, which lists its segments."""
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
        with_boxes = [id_ for id_ in ids if counts[id_]]
        if len(with_boxes) > 1:
            names = " and ".join(f"{dataset.categories[id_]!r} (id {id_})" for id_ in ids)
            log.warning("In %s, the categories %s count as one.", dataset.path, names)
    for box in dataset.annotations:
        box["category_id"] = merged.get(box["category_id"], box["category_id"])
    categories = {id_: name for id_, name in dataset.categories.items() if id_ not in merged}
    return replace(dataset, categories=categories, merged=merged)
