"""A Faster R-CNN's anchors, and how well they cover a data set's boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detrt.core.detections import rescale
from detrt.core.errors import DetrtError
from detrt.core.manifest import Manifest
from detrt.core.operators import BatchedNMS
from detrt.datasets.coco import Dataset
from detrt.inspection.anatomy import Anatomy
from detrt.video.sources.images import upright_size

Floats = NDArray[np.float32]

LIMITS = {"over_70": 0.7, "over_50": 0.5, "over_30": 0.3}  # the RPN learns "object" over 0.7, "background" under 0.3
SIZES = (0, 16, 32, 64, 128, 256, 512, np.inf)


@dataclass(frozen=True)
class AnchorLevel:
    anchors: Floats  # [rows, columns, shapes, 4], cxcywh in canvas pixels
    objectness: str  # the tensor of their logits
    stride: int

    @property
    def sides(self) -> Floats:
        return self.anchors[0, 0, :, 2:]

    def nearest(self, xyxy: Floats) -> Floats:
        """[N, shapes, 4], xyxy: of each shape, the anchor that overlaps each box most."""
        centres, lines = (xyxy[:, :2] + xyxy[:, 2:]) / 2, (self.anchors[0, :, 0, 0], self.anchors[:, 0, 0, 1])
        column, row = (np.searchsorted((at[1:] + at[:-1]) / 2, centres[:, axis]) for axis, at in enumerate(lines))
        middle, sides = np.split(self.anchors[row, column], 2, -1)
        return np.concatenate([middle - sides / 2, middle + sides / 2], -1)


def levels_of(model: Anatomy) -> list[AnchorLevel]:
    """Each level ranks its logits with a TopK, whose indices then pick rows of a constant: its anchors."""
    levels = []
    for top in model.nodes("TopK", model.nodes(BatchedNMS.__name__, "scores")[0].output[0]):
        _, shapes, rows, columns = model.shapes[model.nearest("Conv", top.input[0]).output[0]]
        indices = [top.output[1], *(node.output[0] for node in model.readers(top.output[1:]))]
        tables = (model.constant(node.input[0]) for node in model.readers(indices))
        if (anchors := next((table for table in tables if table is not None), None)) is None:
            raise model.unfamiliar()
        stride = 2 ** round(np.log2(max(model.manifest.canvas) / max(rows, columns)))
        levels.append(AnchorLevel(anchors.reshape(rows, columns, shapes, 4), top.input[0], stride))
    return sorted(levels, key=lambda level: -level.anchors.size)


def best_overlaps(levels: Sequence[AnchorLevel], xyxy: Floats) -> Floats:
    """[N, levels]: each box's IoU with the level's best anchor."""
    best, boxes = [], xyxy[:, None]
    for level in levels:
        anchors = level.nearest(xyxy)
        shared = (np.minimum(boxes[..., 2:], anchors[..., 2:]) - np.maximum(boxes[..., :2], anchors[..., :2])).clip(0)
        areas = (boxes[..., 2:] - boxes[..., :2]).prod(-1) + level.sides.prod(-1)
        best.append((shared.prod(-1) / (areas - shared.prod(-1))).max(1))
    return np.stack(best, 1)


def _on_canvas(dataset: Dataset, manifest: Manifest) -> tuple[Floats, NDArray[np.int_]]:
    sizes = {image: upright_size(path) for image, path in dataset.images.items()}
    boxes, categories = [], []
    for box in dataset.annotations:
        (x, y, width, height), size = box["bbox"], sizes[box["image_id"]]
        corners = np.array([x, y, x + width, y + height], np.float32)
        xyxy = rescale(corners, size, manifest.resize.fitted(size, manifest.canvas))
        if not box["iscrowd"] and box["category_id"] not in dataset.stuff and (xyxy[2:] > xyxy[:2]).all():
            boxes.append(xyxy)
            categories.append(box["category_id"])
    if not boxes:
        raise DetrtError(f"{dataset.path} has only crowds and empty boxes. Give a file with labelled objects.")
    return np.array(boxes), np.array(categories)


def coverage(levels: Sequence[AnchorLevel], dataset: Dataset, manifest: Manifest) -> dict[str, Any]:
    """Sizes are the square roots of areas, in canvas pixels."""
    xyxy, categories = _on_canvas(dataset, manifest)
    overlaps, sides = best_overlaps(levels, xyxy), xyxy[:, 2:] - xyxy[:, :2]
    best, size = overlaps.max(1), np.sqrt(sides.prod(1))

    def figures(groups: dict[str, Any]) -> dict[str, dict[str, float]]:
        return {
            name: {"boxes": int(rows.sum()), "median_iou": float(np.median(best[rows]))}
            | {key: float((best[rows] >= limit).mean()) for key, limit in LIMITS.items()}
            for name, rows in groups.items()
            if rows.any()
        }

    bands = {f"{a} to {b} px" if b < np.inf else f"over {a} px": (a, b) for a, b in pairwise(SIZES)}
    return {
        "all": figures({"all": size > 0})["all"],
        "by_size": figures({name: (low <= size) & (size < high) for name, (low, high) in bands.items()}),
        "by_class": figures({name: categories == id_ for id_, name in dataset.categories.items()}),
        "best_level": np.bincount(overlaps.argmax(1), minlength=len(levels)).tolist(),
        "sizes": np.percentile(size, [5, 50, 95]).tolist(),
        "aspect_ratios": np.percentile(sides[:, 1] / sides[:, 0], [5, 50, 95]).tolist(),
    }
