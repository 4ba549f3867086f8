"""How well tracks follow labelled ones: HOTA (Luiten et al., 2021) as TrackEval computes it, and AP beside it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from detrt.core.detections import Detections
from detrt.core.matching import pairwise_iou
from detrt.datasets.coco import Dataset
from detrt.datasets.mot import TrackLabels, tracker_ids
from detrt.evaluation.precision import Floats, Scored
from detrt.evaluation.results import TrackFigures

Ids = NDArray[np.int64]

_EPSILON = np.finfo(float).eps
_THRESHOLDS = np.arange(0.05, 0.99, 0.05)  # of IoU; each figure is a mean over them
_DISTRACTOR_IOU = 0.5


@dataclass(frozen=True, eq=False)
class _ScoredFrame:
    """The L labelled objects of a frame that count, and the D detections that do."""

    label_ids: Ids  # [L]
    label_xyxy: Floats  # [L, 4]
    found: Detections
    iou: Floats  # [L, D]


def score_tracks(labels: TrackLabels, found: Sequence[Detections]) -> TrackFigures:
    """Scores a video's first frames: `found` has one entry for each, with `tracker_id`s. Classes are not compared.

    Example:
        found = [each for _, each in Detector(model, classes=["person"]).stream("clip.mp4", track=True)]
        print(score_tracks(TrackLabels.load("gt.txt"), found)["hota"])
    """
    frames = [_scored_frame(labels, index, each) for index, each in enumerate(found)]
    if not any(len(frame.label_ids) for frame in frames):
        return TrackFigures(ap=None, ap50=None, hota=None, deta=None, assa=None)
    precision = _average_precision(labels, frames).figures
    detection, association = _accuracies(frames)
    return TrackFigures(
        ap=precision["ap"],
        ap50=precision["ap50"],
        hota=100 * float(np.sqrt(detection * association).mean()),
        deta=100 * float(detection.mean()),
        assa=100 * float(association.mean()),
    )


def score_frames(labels: TrackLabels, found: Mapping[int, Detections]) -> Scored:
    """The AP on some of a video's frames, which are given by their indices. It needs no tracks."""
    return _average_precision(labels, [_scored_frame(labels, index, each) for index, each in found.items()])


def _best_pairs(gain: Floats) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The rows and columns of the one-to-one pairing that gains most."""
    from scipy.optimize import linear_sum_assignment

    return linear_sum_assignment(-gain)


def _scored_frame(labels: TrackLabels, index: int, found: Detections) -> _ScoredFrame:
    """MOTChallenge's rules: detections are paired with all the labels, and those on a distractor are left out."""
    rows = labels.rows_of(index)
    iou = pairwise_iou(labels.xyxy[rows], found.xyxy.astype(np.float64))
    is_close = iou >= _DISTRACTOR_IOU - _EPSILON
    label, detection = _best_pairs(iou * is_close)
    is_on_distractor = is_close[label, detection] & labels.distractor[rows][label]
    kept = np.delete(np.arange(len(found)), detection[is_on_distractor])
    scored = labels.scored[rows]
    return _ScoredFrame(labels.track_id[rows][scored], labels.xyxy[rows][scored], found[kept], iou[scored][:, kept])


def _average_precision(labels: TrackLabels, frames: Sequence[_ScoredFrame]) -> Scored:
    """With each frame as an image, and all classes as one."""
    boxes: list[dict[str, object]] = []
    for index, frame in enumerate(frames):
        for left, top, right, bottom in frame.label_xyxy.tolist():
            width = right - left
            height = bottom - top
            box = {"bbox": [left, top, width, height], "area": width * height, "iscrowd": 0}
            boxes.append(box | {"id": len(boxes) + 1, "image_id": index, "category_id": 0})
    dataset = Dataset(labels.path, dict.fromkeys(range(len(frames)), labels.path), {0: "object"}, boxes)
    found = [replace(frame.found, class_id=np.zeros(len(frame.found), np.int32)) for frame in frames]
    return Scored(dataset, {0: 0}, found)


class _TrackPairs:
    """The pairs of a labelled and a found track that ever overlap. A long video has too many others to list."""

    def __init__(self, frames: Sequence[_ScoredFrame]) -> None:
        found_ids = [tracker_ids(frame.found) for frame in frames]
        overlapping = []
        for frame, ids in zip(frames, found_ids, strict=True):
            label, detection = np.nonzero(frame.iou)
            overlapping.append(np.column_stack([frame.label_ids[label], ids[detection]]))
        pairs, numbers = np.unique(np.vstack(overlapping), axis=0, return_inverse=True)
        self.count = len(pairs)
        self.numbers = numbers.ravel()  # the pair of each overlap, frame after frame
        label_boxes = _occurrences(pairs[:, 0], np.concatenate([frame.label_ids for frame in frames]))
        found_boxes = _occurrences(pairs[:, 1], np.concatenate(found_ids))
        self._boxes = label_boxes + found_boxes

    def jaccard(self, shared: Floats) -> Floats:
        """For each pair, the `shared` boxes as a share of the boxes of either track."""
        return shared / (self._boxes - shared)


def _occurrences(ids: Ids, among: Ids) -> Ids:
    distinct, counts = np.unique(among, return_counts=True)
    return counts[np.searchsorted(distinct, ids)]


def _shares(iou: Floats) -> Floats:
    """Each overlap's share of all that its two boxes have."""
    label, detection = np.nonzero(iou)
    overlap = iou[label, detection]
    return overlap / (iou.sum(1)[label] + iou.sum(0)[detection] - overlap)


def _matches(frames: Sequence[_ScoredFrame], pairs: _TrackPairs) -> tuple[Ids, Floats]:
    """The pair and IoU of each match. In each frame, boxes are paired so as to favour tracks that align overall."""
    shares = np.concatenate([_shares(frame.iou) for frame in frames])
    alignment = pairs.jaccard(np.bincount(pairs.numbers, shares, pairs.count).astype(float))
    ends = np.cumsum([np.count_nonzero(frame.iou) for frame in frames])
    matched_pairs = []
    matched_iou = []
    for frame, numbers in zip(frames, np.split(pairs.numbers, ends[:-1]), strict=True):
        overlaps = frame.iou > 0
        pair = np.zeros(frame.iou.shape, np.int64)
        pair[overlaps] = numbers
        gain = frame.iou.copy()
        gain[overlaps] *= alignment[numbers]
        best = _best_pairs(gain)
        matched_pairs.append(pair[best])
        matched_iou.append(frame.iou[best])
    return np.concatenate(matched_pairs), np.concatenate(matched_iou)


def _accuracies(frames: Sequence[_ScoredFrame]) -> tuple[Floats, Floats]:
    """DetA and AssA at each threshold, from 0 to 1."""
    pairs = _TrackPairs(frames)
    matched_pair, matched_iou = _matches(frames, pairs)
    boxes = sum(len(frame.label_ids) + len(frame.found) for frame in frames)
    detection = []
    association = []
    for threshold in _THRESHOLDS:
        is_right = matched_iou >= threshold - _EPSILON
        right = np.count_nonzero(is_right)
        shared = np.bincount(matched_pair[is_right], minlength=pairs.count).astype(float)
        detection.append(right / (boxes - right))
        association.append(shared @ pairs.jaccard(shared) / max(right, 1))
    return np.array(detection), np.array(association)
