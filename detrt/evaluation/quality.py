"""Panoptic quality (Kirillov et al., 2019), on a 0-100 scale, by the rules of COCO's panopticapi."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detrt.core.detections import Detections, size_of
from detrt.core.errors import DetrtError
from detrt.core.segment_matching import overlaps, segment_classes
from detrt.datasets.coco import Dataset
from detrt.video.sources import read_image

FIGURES = ("pq", "sq", "rq")


def require_masks(dataset: Dataset) -> None:
    if missing := next((path for path in dataset.masks.values() if not path.is_file()), None):
        raise DetrtError(f"{missing} does not exist. Put the PNG files of {dataset.path} in a folder of that name.")


def _true_rows(path: Path, segments: Sequence[dict[str, Any]], found: Detections) -> NDArray[np.intp]:
    """Each pixel's place in `segments`, from 1, and 0 where it has no label."""
    image = read_image(path)
    assert found.segments
    if size_of(image) != found.segments.frame:
        raise DetrtError(f"{path} is not the size of its image. Give the images as they were labelled.")
    ids, places = np.unique(image @ np.array([65536, 256, 1], np.int32), return_inverse=True)
    rows = {segment["segment"]: row for row, segment in enumerate(segments, 1)}
    if absent := rows.keys() - set(ids.tolist()):
        raise DetrtError(f"{path} has no pixel of its segment {min(absent)}. Ids are stored as R + 256 G + 65536 B.")
    return np.array([rows.get(id_, 0) for id_ in ids.tolist()])[places].reshape(image.shape[:2])


def _count(
    tally: dict[int, NDArray[np.float64]],
    truth: Sequence[dict[str, Any]],
    ours: Mapping[int, int],
    shared: NDArray[Any],
) -> None:
    """`ours` is each predicted segment's category, and `shared` its pixels in the void and in each true segment."""
    missed = {row for row, segment in enumerate(truth, 1) if not segment["iscrowd"]}
    true_areas = shared.sum(1)
    for id_, category in ours.items():
        pixels = shared[:, id_]
        alike = [row for row, segment in enumerate(truth, 1) if segment["category_id"] == category]
        iou = pixels / np.maximum(true_areas + pixels[1:].sum() - pixels, 1)  # the void is in no union
        if row := next((row for row in alike if row in missed and iou[row] > 0.5), None):
            tally[category] += (iou[row], 1, 0)
            missed.remove(row)
        elif 0 < pixels.sum() >= 2 * (pixels[0] + sum(pixels[row] for row in alike if truth[row - 1]["iscrowd"])):
            tally[category] += (0, 0, 1)
    for row in missed:
        tally[truth[row - 1]["category_id"]] += (0, 0, 1)


def panoptic_quality(dataset: Dataset, categories: Mapping[int, int], found: Iterable[Detections]) -> dict[str, Any]:
    """Over the categories that `categories` gives the model's classes. A figure is None if none of them occurs."""
    by_image = defaultdict(list)
    for segment in dataset.annotations:
        by_image[segment["image_id"]].append(segment)
    tally: Any = defaultdict(lambda: np.zeros(3))  # by category: the matches' IoUs, their count, and the errors
    for image, each in zip(dataset.images, found, strict=True):
        assert each.segments
        if image in dataset.masks:
            ours = {id_: categories[kind] for id_, kind in segment_classes(each).items() if kind in categories}
            truth = by_image[image]
            _count(tally, truth, ours, overlaps(_true_rows(dataset.masks[image], truth, each), each.segments.id_map()))

    quality = {
        category: np.array([iou / (hits + errors / 2), iou / max(hits, 1), hits / (hits + errors / 2)])
        for category, (iou, hits, errors) in sorted(tally.items())
        if category in categories.values()
    }
    result: dict[str, Any] = {}
    for suffix, kinds in ("", (False, True)), ("_things", (False,)), ("_stuff", (True,)):
        part = [figures for category, figures in quality.items() if (category in dataset.stuff) in kinds]
        means = (100 * np.mean(part, 0)).tolist() if part else [None] * len(FIGURES)
        result |= {name + suffix: value for name, value in zip(FIGURES, means, strict=True)}
    return result | {"pq_classes": {dataset.categories[id_]: 100 * float(pq) for id_, (pq, _, _) in quality.items()}}
