"""Panoptic quality (Kirillov et al., 2019), on a 0-100 scale, by the rules of COCO's panopticapi."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from detrt.core.detections import Detections, size_of
from detrt.core.errors import DetrtError
from detrt.core.segment_matching import overlaps, segment_classes
from detrt.datasets.coco import Dataset
from detrt.evaluation.results import AccuracyFigures
from detrt.video.sources import read_image

FIGURES = ("pq", "sq", "rq")
_VOID = 0  # the row of the pixels that have no label
_MATCH_IOU = 0.5


@dataclass
class _CategoryTally:
    iou_sum: float = 0.0  # of the matches
    matches: int = 0
    errors: int = 0  # false positives and false negatives

    @property
    def sq(self) -> float:
        return 100 * self.iou_sum / max(self.matches, 1)

    @property
    def rq(self) -> float:
        return 100 * self.matches / (self.matches + self.errors / 2)

    @property
    def pq(self) -> float:
        return 100 * self.iou_sum / (self.matches + self.errors / 2)


def require_masks(dataset: Dataset) -> None:
    for path in dataset.masks.values():
        if not path.is_file():
            raise DetrtError(f"{path} does not exist. Put the PNG files of {dataset.path} in a folder of that name.")


def panoptic_quality(dataset: Dataset, categories: Mapping[int, int], found: Iterable[Detections]) -> AccuracyFigures:
    """Over the categories that `categories` gives the model's classes. A figure is None if none of them occurs."""
    true_segments = defaultdict(list)
    for segment in dataset.annotations:
        true_segments[segment["image_id"]].append(segment)

    tallies: dict[int, _CategoryTally] = defaultdict(_CategoryTally)
    for image, each in zip(dataset.images, found, strict=True):
        assert each.segments
        if image in dataset.masks:
            truth = true_segments[image]
            predicted = {id_: categories[kind] for id_, kind in segment_classes(each).items() if kind in categories}
            shared_pixels = overlaps(_true_rows(dataset.masks[image], truth, each), each.segments.id_map())
            _tally_image(tallies, truth, predicted, shared_pixels)

    scored = {category: tallies[category] for category in sorted(tallies) if category in categories.values()}
    groups = {
        "": list(scored.values()),
        "_things": [tally for category, tally in scored.items() if category not in dataset.stuff],
        "_stuff": [tally for category, tally in scored.items() if category in dataset.stuff],
    }
    means = {
        figure + suffix: fmean(getattr(tally, figure) for tally in group) if group else None
        for suffix, group in groups.items()
        for figure in FIGURES
    }
    result = cast(AccuracyFigures, means)
    result["pq_classes"] = {dataset.categories[category]: tally.pq for category, tally in scored.items()}
    return result


def _true_rows(path: Path, segments: Sequence[dict[str, Any]], found: Detections) -> NDArray[np.intp]:
    """Each pixel's place in `segments`, counted from 1, or _VOID."""
    image = read_image(path)
    assert found.segments
    if size_of(image) != found.segments.frame:
        raise DetrtError(f"{path} is not the size of its image. Give the images as they were labelled.")
    ids, places = np.unique(image @ np.array([65536, 256, 1], np.int32), return_inverse=True)
    rows = {segment["segment"]: row for row, segment in enumerate(segments, 1)}
    if absent := rows.keys() - set(ids.tolist()):
        raise DetrtError(f"{path} has no pixel of its segment {min(absent)}. Ids are stored as R + 256 G + 65536 B.")
    row_of_id = np.array([rows.get(id_, _VOID) for id_ in ids.tolist()])
    return row_of_id[places].reshape(image.shape[:2])


def _tally_image(
    tallies: dict[int, _CategoryTally],
    truth: Sequence[dict[str, Any]],
    predicted: Mapping[int, int],
    shared_pixels: NDArray[Any],
) -> None:
    """`predicted` is the category of each predicted segment's id, and `shared_pixels` is [true row, predicted id]."""
    segments = dict(enumerate(truth, 1))
    unmatched = {row for row, segment in segments.items() if not segment["iscrowd"]}
    true_areas = shared_pixels.sum(1)
    for id_, category in predicted.items():
        pixels = shared_pixels[:, id_]
        area = pixels.sum()
        unions = true_areas + (area - pixels[_VOID]) - pixels
        ious = pixels / np.maximum(unions, 1)
        same_category = [row for row, segment in segments.items() if segment["category_id"] == category]
        match = next((row for row in same_category if row in unmatched and ious[row] > _MATCH_IOU), None)
        if match is not None:
            tallies[category].iou_sum += float(ious[match])
            tallies[category].matches += 1
            unmatched.remove(match)
            continue
        ignored = pixels[_VOID] + sum(pixels[row] for row in same_category if segments[row]["iscrowd"])
        is_mostly_ignored = ignored > area / 2
        if area > 0 and not is_mostly_ignored:
            tallies[category].errors += 1
    for row in unmatched:
        tallies[segments[row]["category_id"]].errors += 1
