"""A Faster R-CNN's anchors, and how well they cover a data set's boxes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import onnx
from numpy.typing import NDArray

from detrt.core.detections import rescale
from detrt.core.errors import DetrtError
from detrt.core.manifest import Manifest
from detrt.core.operators import BatchedNMS
from detrt.datasets.coco import Dataset
from detrt.inspection.anatomy import Anatomy
from detrt.inspection.results import AnchorCoverage, GroupCoverage
from detrt.video.sources.images import upright_size

Floats = NDArray[np.float32]

_SIZE_LIMITS = (0, 16, 32, 64, 128, 256, 512, np.inf)
_PERCENTILES = (5, 50, 95)


def _nearest_index(positions: Floats, wanted: Floats) -> NDArray[np.intp]:
    """`positions` are in ascending order."""
    borders = (positions[1:] + positions[:-1]) / 2
    return np.searchsorted(borders, wanted)


@dataclass(frozen=True)
class AnchorLevel:
    anchors: Floats  # [rows, columns, shapes, 4], cxcywh in canvas pixels
    objectness: str  # the tensor of their logits
    stride: int

    @property
    def sides(self) -> Floats:
        """[shapes, 2]: each shape's width and height."""
        return self.anchors[0, 0, :, 2:]

    def nearest(self, xyxy: Floats) -> Floats:
        """[N, shapes, 4], xyxy: of each shape, the anchor that overlaps each box most."""
        centres = (xyxy[:, :2] + xyxy[:, 2:]) / 2
        column = _nearest_index(self.anchors[0, :, 0, 0], centres[:, 0])
        row = _nearest_index(self.anchors[:, 0, 0, 1], centres[:, 1])
        middle, sides = np.split(self.anchors[row, column], 2, -1)
        return np.concatenate([middle - sides / 2, middle + sides / 2], -1)


def _anchors_picked_by(top_k: onnx.NodeProto, model: Anatomy) -> Floats:
    """The constant from which the TopK's indices pick rows, directly or after one more node."""
    indices = top_k.output[1]
    derived = [node.output[0] for node in model.readers([indices])]
    for node in model.readers([indices, *derived]):
        table = model.constant(node.input[0])
        if table is not None:
            return table
    raise model.unfamiliar()


def levels_of(model: Anatomy) -> list[AnchorLevel]:
    """The RPN's levels, the finest first. Each is known by the TopK that ranks its logits."""
    proposal_nms = model.nodes(BatchedNMS.__name__, "scores")[0]
    levels = []
    for top_k in model.nodes("TopK", proposal_nms.output[0]):
        logits = top_k.input[0]
        _, shapes, rows, columns = model.shapes[model.nearest("Conv", logits).output[0]]
        anchors = _anchors_picked_by(top_k, model).reshape(rows, columns, shapes, 4)
        stride = 2 ** round(np.log2(max(model.manifest.canvas) / max(rows, columns)))
        levels.append(AnchorLevel(anchors, logits, stride))
    return sorted(levels, key=lambda level: -level.anchors.size)


def best_overlaps(levels: Sequence[AnchorLevel], xyxy: Floats) -> Floats:
    """[N, levels]: each box's IoU with the level's best anchor."""
    boxes = xyxy[:, None]  # [N, 1, 4]
    box_areas = (boxes[..., 2:] - boxes[..., :2]).prod(-1)
    best = []
    for level in levels:
        anchors = level.nearest(xyxy)
        low = np.maximum(boxes[..., :2], anchors[..., :2])
        high = np.minimum(boxes[..., 2:], anchors[..., 2:])
        intersection = (high - low).clip(0).prod(-1)
        union = box_areas + level.sides.prod(-1) - intersection
        best.append((intersection / union).max(1))
    return np.stack(best, 1)


def _objects_on_canvas(dataset: Dataset, manifest: Manifest) -> tuple[Floats, NDArray[np.int_]]:
    """Each object's xyxy box in canvas pixels, and its category."""
    sizes = {image: upright_size(path) for image, path in dataset.images.items()}
    boxes = []
    categories = []
    for box in dataset.annotations:
        x, y, width, height = box["bbox"]
        size = sizes[box["image_id"]]
        corners = np.array([x, y, x + width, y + height], np.float32)
        xyxy = rescale(corners, size, manifest.resize.fitted(size, manifest.canvas))
        is_object = not box["iscrowd"] and box["category_id"] not in dataset.stuff
        if is_object and (xyxy[2:] > xyxy[:2]).all():
            boxes.append(xyxy)
            categories.append(box["category_id"])
    if not boxes:
        raise DetrtError(f"{dataset.path} has only crowds and empty boxes. Give a file with labelled objects.")
    return np.array(boxes), np.array(categories)


def _summary(overlaps: Floats) -> GroupCoverage:
    """The RPN learns "object" from an IoU of 0.7 or more, and "background" under 0.3."""
    return {
        "boxes": len(overlaps),
        "median_iou": float(np.median(overlaps)),
        "over_70": float((overlaps >= 0.7).mean()),
        "over_50": float((overlaps >= 0.5).mean()),
        "over_30": float((overlaps >= 0.3).mean()),
    }


def _summaries(overlaps: Floats, groups: Mapping[str, NDArray[np.bool_]]) -> dict[str, GroupCoverage]:
    return {name: _summary(overlaps[members]) for name, members in groups.items() if members.any()}


def coverage(levels: Sequence[AnchorLevel], dataset: Dataset, manifest: Manifest) -> AnchorCoverage:
    xyxy, categories = _objects_on_canvas(dataset, manifest)
    by_level = best_overlaps(levels, xyxy)
    best = by_level.max(1)
    widths, heights = (xyxy[:, 2:] - xyxy[:, :2]).T
    sizes = np.sqrt(widths * heights)

    size_groups = {}
    for low, high in pairwise(_SIZE_LIMITS):
        name = f"{low} to {high} px" if high < np.inf else f"over {low} px"
        size_groups[name] = (low <= sizes) & (sizes < high)
    class_groups = {name: categories == category for category, name in dataset.categories.items()}
    return {
        "all": _summary(best),
        "by_size": _summaries(best, size_groups),
        "by_class": _summaries(best, class_groups),
        "best_level": np.bincount(by_level.argmax(1), minlength=len(levels)).tolist(),
        "sizes": np.percentile(sizes, _PERCENTILES).tolist(),
        "aspect_ratios": np.percentile(heights / widths, _PERCENTILES).tolist(),
    }
