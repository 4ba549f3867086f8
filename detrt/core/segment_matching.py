"""Whether two panoptic models paint the same segments."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detrt.core.detections import Detections
from detrt.core.matching import Agreement, Tolerance

SAME_MASKS = Tolerance(min_score=0, share=0.9, iou=0.95)
LIKE_MASKS = Tolerance(min_score=0, share=0.8, iou=0.5)  # a segment near a threshold comes and goes whole


class SegmentAgreement(Agreement):
    def __str__(self) -> str:
        total = self.matched + self.missed
        return f"{self.matched} of {total} segments matched at an IoU over {self.tolerance.iou}, {self.extra} extra"


def overlaps(first: NDArray[Any], second: NDArray[np.uint8]) -> NDArray[np.intp]:
    """How many pixels each id of one map shares with each of the other: [ids, 256]."""
    pairs = first.astype(np.intp) * 256 + second
    return np.bincount(pairs.ravel(), minlength=256 * (int(first.max()) + 1)).reshape(-1, 256)


def segment_classes(found: Detections) -> dict[int, int]:
    """The class of each segment, by its id."""
    rows = zip(found.segments.id.tolist(), found.class_id.tolist(), strict=True) if found.segments else ()
    return {id_: class_id for id_, class_id in rows if id_}


def compare_segments(pairs: Iterable[tuple[Detections, Detections]], tolerance: Tolerance) -> Agreement:
    """Sums over (reference, candidate) frames. Two segments match if they share a class and overlap enough."""
    matched = expected = found = 0
    for reference, candidate in pairs:
        assert reference.segments and candidate.segments
        shared = overlaps(reference.segments.cells, candidate.segments.cells)
        union = shared.sum(1, keepdims=True) + shared.sum(0) - shared
        alike = shared > tolerance.iou * union
        ours = segment_classes(reference)
        theirs = segment_classes(candidate)
        matched += sum(bool(alike[a, b]) for a in ours for b in theirs if ours[a] == theirs[b])
        expected += len(ours)
        found += len(theirs)
    return SegmentAgreement(
        tolerance,
        matched=matched,
        swapped=0,
        missed=expected - matched,
        rivals=0,
        extra=found - matched,
        worst_pixels=0.0,
        worst_score=0.0,
    )
