"""COCO's average precision, on a 0-100 scale, and how sure a difference between two models is."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detrt.core.detections import Detections
from detrt.datasets.coco import Dataset

Floats = NDArray[np.float64]

FIGURES = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large")
RESAMPLES = 1000
_RESAMPLES_AT_ONCE = 50
_IMAGES_AT_ONCE = 250
_WEIGHTS_AT_ONCE = 1 << 22
_RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class _ImageChunk:
    """Some images with their boxes and detections, as hotcoco takes them."""

    images: list[dict[str, int]]
    truth: list[dict[str, Any]]
    results: Floats  # [N, 7]: image, left, top, width, height, score, category


class Scored:
    """A model's detections, scored against a data set's labels.

    `found` has one entry per image of `dataset`; `categories` are those of `Dataset.category_ids`.
    """

    def __init__(self, dataset: Dataset, categories: Mapping[int, int], found: Sequence[Detections]) -> None:
        import hotcoco

        self.images = len(dataset.images)
        self._dataset = dataset
        self._found = list(found)
        things = {index: id_ for index, id_ in categories.items() if id_ not in dataset.stuff}
        self._categories = things or categories
        self._ids = sorted(set(self._categories.values()))
        # hotcoco's ids have no sign, and an image's may be text: both go by their places.
        self._listed = [{"id": place, "name": str(place)} for place in range(len(self._ids))]

        stream = hotcoco.StreamingEval(self._listed)
        for chunk in self._chunks():
            stream.update(chunk.images, chunk.truth, chunk.results)
        evaluation = stream.finalize()
        evaluation.accumulate()
        evaluation.summary_lines()  # fills `stats`, and prints nothing
        assert evaluation.eval
        precision = evaluation.eval["precision"][..., 0, -1]  # [IoU, recall, category]
        self.figures = dict(zip(FIGURES, map(_percent, evaluation.stats), strict=False))  # None: no such boxes
        self.classes = {dataset.categories[id_]: _percent(precision[..., k].mean()) for k, id_ in enumerate(self._ids)}

    def _chunks(self) -> Iterator[_ImageChunk]:
        """A few images at a time, so that the memory that scoring takes hardly grows with their number."""
        places = {id_: place for place, id_ in enumerate(self._ids)}
        boxes = defaultdict(list)
        for box in self._dataset.annotations:
            if box["category_id"] in places:
                boxes[box["image_id"]].append(box)
        class_places = {index: places[id_] for index, id_ in self._categories.items()}
        image_ids = list(self._dataset.images)
        for start in range(0, self.images, _IMAGES_AT_ONCE):
            numbers = range(start, min(start + _IMAGES_AT_ONCE, self.images))
            truth = []
            for number in numbers:
                truth += [_truth(box, number, places[box["category_id"]]) for box in boxes[image_ids[number]]]
            results = np.vstack([_results(self._found[number], number, class_places) for number in numbers])
            yield _ImageChunk([{"id": number} for number in numbers], truth, results)

    @cached_property
    def _curves(self) -> list["_PrecisionRecallCurve"]:
        """One for each category. Only a bootstrap needs them."""
        import hotcoco

        pieces = defaultdict(list)
        for chunk in self._chunks():
            truth = hotcoco.COCO({"images": chunk.images, "annotations": chunk.truth, "categories": self._listed})
            evaluation = hotcoco.COCOeval(truth, truth.load_res(chunk.results), "bbox")
            evaluation.params.area_rng_lbl = evaluation.params.area_rng_lbl[:1]  # objects of all sizes
            evaluation.params.area_rng = evaluation.params.area_rng[:1]
            evaluation.evaluate()
            by_category = defaultdict(list)
            for entry in filter(None, evaluation.eval_imgs):
                by_category[entry["category_id"]].append(entry)
            for category, entries in by_category.items():
                pieces[category].append(_Matches.of(entries))
        return [_PrecisionRecallCurve(pieces.pop(category)) for category in sorted(pieces)]

    def at_iou_50(self) -> "Scored":
        """A copy whose `resampled` gives AP50."""
        loose = copy.copy(self)
        loose._curves = [curve.at_iou_50() for curve in self._curves]
        return loose

    def resampled(self, repeats: Floats, weighted: bool = False) -> Floats:
        """The AP of each of the data sets [S, images] that hold each image so many times.

        If `weighted`, classes count by their objects. A class with one object then no longer swings the mean.
        """
        each = np.array([curve.ap(repeats) for curve in self._curves]).reshape(-1, len(repeats))
        objects = np.array([curve.objects(repeats) for curve in self._curves]).reshape(each.shape)
        weights = objects if weighted else objects > 0
        return 100 * np.nansum(each * weights, 0) / np.maximum(weights.sum(0), 1)


def _truth(box: dict[str, Any], image: int, category: int) -> dict[str, Any]:
    return {key: box[key] for key in ("id", "bbox", "area", "iscrowd")} | {"image_id": image, "category_id": category}


def _results(found: Detections, image: int, categories: Mapping[int, int]) -> Floats:
    xyxy = found.xyxy.astype(float)
    category = np.array([categories.get(index, -1) for index in found.class_id.tolist()])
    corners = xyxy[:, :2]
    sides = xyxy[:, 2:] - corners
    rows = np.column_stack([np.full(len(found), image), corners, sides, found.confidence, category])
    return rows[category >= 0]


@dataclass(frozen=True)
class _Matches:
    """How D detections of one category fared at each of the T IoU thresholds."""

    score: NDArray[np.float32]  # [D]
    image: NDArray[np.int32]  # [D]
    matched: NDArray[np.bool_]  # [T, D]
    ignored: NDArray[np.bool_]  # [T, D]: on a crowd
    object_images: NDArray[np.int32]  # the image of each object that there is to find

    @classmethod
    def of(cls, entries: list[dict[str, Any]]) -> "_Matches":
        """From COCO's records of one category, one for each image."""
        images = np.array([entry["image_id"] for entry in entries], np.int32)
        return cls(
            score=np.concatenate([entry["dtScores"] for entry in entries]).astype(np.float32),
            image=images.repeat([len(entry["dtScores"]) for entry in entries]),
            matched=np.hstack([np.array(entry["dtMatched"], bool) for entry in entries]),
            ignored=np.hstack([np.array(entry["dtIgnore"], bool) for entry in entries]),
            object_images=images.repeat([entry["gtIgnore"].count(False) for entry in entries]),
        )


class _PrecisionRecallCurve:
    """One category's detections, best first: their images, and at each IoU the ranks of the right and the ignored."""

    def __init__(self, pieces: list[_Matches]) -> None:
        order = np.argsort(-np.concatenate([piece.score for piece in pieces]), kind="stable")
        matched = np.hstack([piece.matched for piece in pieces])[:, order]
        ignored = np.hstack([piece.ignored for piece in pieces])[:, order]
        self._image = np.concatenate([piece.image for piece in pieces])[order]
        self._right = [np.flatnonzero(row) for row in matched & ~ignored]
        self._ignored = [np.flatnonzero(row) for row in ignored]
        self._object_images = np.concatenate([piece.object_images for piece in pieces])

    def at_iou_50(self) -> "_PrecisionRecallCurve":
        loose = copy.copy(self)
        loose._right = self._right[:1]
        loose._ignored = self._ignored[:1]
        return loose

    def objects(self, repeats: Floats) -> Floats:
        return repeats @ np.bincount(self._object_images, minlength=repeats.shape[1])

    def ap(self, repeats: Floats) -> Floats:
        """The AP of each resampled data set, from 0 to 1. It is NaN for one with none of these objects."""
        step = max(_WEIGHTS_AT_ONCE // max(len(self._image), 1), 1)
        return np.concatenate([self._ap(repeats[start : start + step]) for start in range(0, len(repeats), step)])

    def _ap(self, repeats: Floats) -> Floats:
        objects = self.objects(repeats)  # [S]
        copies = repeats.take(self._image, axis=1)  # [S, D]: how often each detection occurs
        detections_so_far = copies.cumsum(1)
        total = np.zeros(len(repeats))
        for right, ignored in zip(self._right, self._ignored, strict=True):
            # The curve has a point at each right detection.
            true_positives = copies[:, right].cumsum(1)
            ignored_so_far = np.hstack([np.zeros((len(repeats), 1)), copies[:, ignored].cumsum(1)])
            counted = detections_so_far[:, right] - ignored_so_far[:, np.searchsorted(ignored, right)]
            precision = true_positives / np.maximum(counted, 1)
            recall = true_positives / np.maximum(objects, 1)[:, None]
            interpolated = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
            thresholds_reached = np.searchsorted(_RECALLS, recall, "right")
            total += (interpolated * np.diff(thresholds_reached, axis=1, prepend=0)).sum(1)
        return np.where(objects > 0, total / (len(_RECALLS) * len(self._right)), np.nan)


@dataclass(frozen=True)
class Difference:
    """One model's AP less another's."""

    ap: float
    low: float  # the 95% interval
    high: float

    @classmethod
    def of(cls, measured: float, resampled: Floats) -> "Difference":
        low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
        return cls(float(measured), low, high)

    def __str__(self) -> str:
        return f"{self.ap:+.2f} AP (95% interval {self.low:+.2f} to {self.high:+.2f})"


def resampled_counts(images: int, resamples: int, random: np.random.Generator) -> Floats:
    """How often each image is drawn in each resample of a bootstrap: [resamples, images]."""
    return random.multinomial(images, np.full(images, 1 / images), resamples).astype(float)


def difference(
    candidate: Scored, reference: Scored, *, weighted: bool = False, resamples: int = RESAMPLES, run: int = 1
) -> Difference:
    """A paired bootstrap: the images are drawn again with replacement, the same ones for both models.

    Neighbouring frames of a video are alike, so they may be drawn together, a `run` of so many at a time.
    """

    def gain(repeats: Floats) -> Floats:
        return candidate.resampled(repeats, weighted) - reference.resampled(repeats, weighted)

    random = np.random.default_rng(0)
    rounds = resamples // _RESAMPLES_AT_ONCE
    run_of = np.arange(reference.images) // run
    runs = int(run_of[-1]) + 1
    gains = [gain(resampled_counts(runs, _RESAMPLES_AT_ONCE, random)[:, run_of]) for _ in range(rounds)]
    (measured,) = gain(np.ones((1, reference.images)))
    return Difference.of(measured, np.concatenate(gains))


def _percent(value: float) -> float | None:
    return None if value < 0 else 100 * float(value)
