"""Which detection belongs to which track, and which detections are new objects."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from detrt.core.detections import Detections
from detrt.tracking.appearance import appearances, likeness
from detrt.tracking.boxes import Floats, areas, containment, from_xyxy, overlaps
from detrt.tracking.picture import Picture
from detrt.tracking.tracks import Columns, Tracks

WEAKEST = 0.2  # the least confidence that can continue a track

DUPLICATE_IOU = 0.7  # with a better detection
OTHER_CLASS_DUPLICATE_IOU = 0.85
PART_CONTAINMENT = 0.5  # a box that lies further inside a better one, or around it, may be the same object
PART_PENALTY = 2.0  # and loses up to so many times the difference of their confidences

SLACK = 0.5  # boxes are widened by this share for a track that was last detected a second ago
LEAST_IOU = 0.2
LEAST_DOUBTFUL_IOU = 0.5  # for a weak detection, or one of another class
MOST_GROWTH = 1.6  # of the height of a track that is found again
USUAL_LIKENESS = 0.75
LIKENESS_WEIGHT = 1.0
CONFIDENCE_WEIGHT = 0.5
ABSENCE_COST = 0.1  # for each second
OTHER_CLASS_COST = 0.2
LEAST_AFFINITY = 0.1

# A fast object that flow could not follow may be found where its box does not overlap it at all.
LEAP_TRUST = 0.3
LEAP_LIKENESS = 0.85
LEAP_REACH = 1.0  # in the box's sides
LEAP_SPEED = 10.0  # and so many more for each second
MOST_LEAP_REACH = 4.0

OTHER_CLASS_CROWDED_IOU = 0.7  # no track starts so near another object,
CROWDED_IOU = 0.45  # or so near one of its class,
CROWDED_CONTAINMENT = 0.8  # or so far inside that,
CERTAIN = 0.9  # unless its confidence is this high


@dataclass
class Sightings(Columns):
    """One frame's detections, best first."""

    box: Floats
    score: Floats
    class_id: NDArray[np.int32]
    look: Floats


def sightings_in(found: Detections, picture: Picture, conf: float) -> Sightings:
    """Without the hopeless and the duplicates, and with less confidence in those that may be part of a better one."""
    floor = min(WEAKEST, conf)
    rows = np.flatnonzero((found.confidence >= floor) & np.isfinite(found.xyxy).all(1))
    rows = rows[np.argsort(-found.confidence[rows], kind="stable")]
    box = from_xyxy(found.xyxy[rows])
    box[:, 2:] = np.maximum(box[:, 2:], 1)
    score = found.confidence[rows]
    class_id = found.class_id[rows]

    # In these matrices a row is the better detection, and a column the worse.
    same_class = class_id[:, None] == class_id
    most_overlap = np.where(same_class, DUPLICATE_IOU, OTHER_CLASS_DUPLICATE_IOU)
    iou = overlaps(box)
    is_duplicate = np.triu(iou > most_overlap, 1).any(0)
    nesting = np.interp(containment(box, iou), [PART_CONTAINMENT, 1], [0, 1]).astype(np.float32)
    nesting = np.triu(nesting * same_class * ~is_duplicate[:, None], 1)
    score = score - PART_PENALTY * (nesting * (score[:, None] - score)).max(0, initial=0)

    kept = ~is_duplicate & (score >= floor)
    return Sightings(box[kept], score[kept], class_id[kept], appearances(picture, box[kept]))


def associate(tracks: Tracks, seen: Sightings, now: float, conf: float) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The rows of the tracks that were detected, and those of their sightings."""
    iou = _widened_overlaps(tracks.box, seen.box, 1 + SLACK * np.sqrt(np.maximum(now - tracks.seen, 0)))
    is_lost = tracks.is_lost[:, None]
    alike = likeness(tracks.look, seen.look)
    other_class = tracks.class_id[:, None] != seen.class_id
    affinity = (
        iou
        + LIKENESS_WEIGHT * (alike - USUAL_LIKENESS)
        + CONFIDENCE_WEIGHT * (seen.score - 1)
        - ABSENCE_COST * is_lost * (now - tracks.seen[:, None])
        - OTHER_CLASS_COST * other_class
    )
    is_doubtful = other_class | (seen.score < conf)
    has_other_size = np.abs(np.log(tracks.box[:, 3, None] / seen.box[:, 3])) > np.log(MOST_GROWTH)
    is_possible = iou > np.where(is_doubtful, LEAST_DOUBTFUL_IOU, LEAST_IOU)
    is_possible &= (affinity > LEAST_AFFINITY) & ~(is_lost & has_other_size)
    leap = _leaps(tracks, seen, now) * ((alike > LEAP_LIKENESS) & ~is_doubtful & ~has_other_size)
    weights = np.where(is_possible, affinity, LEAST_AFFINITY * leap)  # a leap is the last resort

    track_rows, seen_rows = linear_sum_assignment(weights, maximize=True)
    is_match = weights[track_rows, seen_rows] > 0
    return track_rows[is_match], seen_rows[is_match]


def newcomers(seen: Sightings, matched: NDArray[np.intp], conf: float) -> Sightings:
    """The confident sightings that no track took, and that are no second box on another's object."""
    is_matched = np.zeros(len(seen), bool)
    is_matched[matched] = True
    is_free = ~is_matched & (seen.score >= conf)
    is_better = np.triu(np.ones((len(seen), len(seen)), bool), 1)
    is_rival = is_matched[:, None] | (is_free[:, None] & is_better)  # the row's sighting, of the column's
    iou = overlaps(seen.box)
    is_inside = (containment(seen.box, iou) > CROWDED_CONTAINMENT) & (seen.score < CERTAIN)
    same_class = seen.class_id[:, None] == seen.class_id
    is_crowded = np.where(same_class, is_inside | (iou > CROWDED_IOU), iou > OTHER_CLASS_CROWDED_IOU)
    return seen[is_free & ~(is_rival & is_crowded).any(0)]


def _leaps(tracks: Tracks, seen: Sightings, now: float) -> NDArray[np.float64]:
    """For tracks that flow may have left behind, how near each sighting is: [N, M], from 1 to 0 at their reach."""
    is_unsure = ((tracks.hits == 1) | (tracks.trust < LEAP_TRUST)) & (tracks.misses == 0) & (tracks.hidden == 0)
    reach = np.sqrt(areas(tracks.box)) * np.minimum(LEAP_REACH + LEAP_SPEED * (now - tracks.seen), MOST_LEAP_REACH)
    distance = np.linalg.norm(tracks.box[:, None, :2] - seen.box[:, :2], axis=2)
    return np.maximum(1 - distance / np.maximum(reach, 1)[:, None], 0) * is_unsure[:, None]


def _widened_overlaps(tracked: Floats, detected: Floats, factors: NDArray[np.float64]) -> NDArray[np.float64]:
    """IoU [N, M], with both boxes of a pair widened by the track's factor, so that a near miss still overlaps."""
    sides = tracked[:, None, 2:]
    distance = np.abs(tracked[:, None, :2] - detected[:, :2]) / factors[:, None, None]
    shared_sides = np.minimum(np.minimum(sides, detected[:, 2:]), (sides + detected[:, 2:]) / 2 - distance)
    shared = np.maximum(shared_sides, 0).prod(2)
    return shared / (areas(tracked)[:, None] + areas(detected) - shared)
