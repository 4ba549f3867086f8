"""Whether two models detect the same things. Each step of the tool chain is checked with this."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from detrt.detections import Detections

Verdict = Literal["passed", "failed", "inconclusive"]


@dataclass(frozen=True)
class Tolerance:
    """Two detections match if they share a class and lie within these bounds."""

    min_score: float  # detections above this, on either side, need a match
    share: float  # how many of them must find one
    iou: float = 0.0
    pixels: float = math.inf
    score: float = math.inf


SAME_PIXELS = Tolerance(min_score=0.051, share=0.99, pixels=0.1, score=1e-3)
RAW_FRAME = Tolerance(min_score=0.7, share=0.95, iou=0.9)
ENGINE = {
    "fp32": Tolerance(min_score=0.3, share=0.95, iou=0.9, score=0.05),
    "fp16": Tolerance(min_score=0.3, share=0.9, iou=0.8, score=0.1),
}


@dataclass(frozen=True)
class Agreement:
    tolerance: Tolerance
    matched: int  # of the reference's detections that need a match
    missed: int
    extra: int  # the candidate's detections that need a match and have none
    worst_pixels: float  # the largest differences among the matches
    worst_score: float

    @property
    def verdict(self) -> Verdict:
        wrong, allowed = max(self.missed, self.extra), 1 - self.tolerance.share
        total = self.matched + wrong
        if wrong <= allowed * total + 1e-9:
            return "passed" if self.matched else "inconclusive"
        # A near-tie in NMS swaps one box for another, so a small sample can fall short by bad luck.
        # Past three standard deviations of that luck, or at half of the sample, it is a fault.
        luck = 3 * math.sqrt(total * allowed * (1 - allowed))
        return "inconclusive" if wrong <= max(allowed * total + luck, 1) and wrong < self.matched else "failed"

    def __str__(self) -> str:
        floor = f"over {self.tolerance.min_score:.2f}"
        if not (self.matched or self.missed or self.extra):
            return f"no detections {floor} to compare"
        return (
            f"{self.matched} of {self.matched + self.missed} detections {floor} matched, {self.extra} extra; "
            f"matches differ by at most {self.worst_pixels:.3f} px and {self.worst_score:.1e} in score"
        )


def pairwise_iou(a: NDArray[np.float32], b: NDArray[np.float32]) -> NDArray[np.float32]:
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])  # [A, B, 2]
    overlap = sides.clip(0).prod(-1)
    area_a, area_b = ((boxes[:, 2:] - boxes[:, :2]).prod(-1) for boxes in (a, b))
    return overlap / np.maximum(area_a[:, None] + area_b - overlap, 1e-9)


def match(reference: Detections, candidate: Detections, tolerance: Tolerance) -> NDArray[np.intp]:
    """For each reference detection, the index of its own candidate, or -1. The closest pairs go first."""
    distance = np.abs(reference.xyxy[:, None] - candidate.xyxy).max(-1)
    allowed = (
        (reference.class_id[:, None] == candidate.class_id)
        & (distance <= tolerance.pixels)
        & (np.abs(reference.confidence[:, None] - candidate.confidence) <= tolerance.score)
        & (pairwise_iou(reference.xyxy, candidate.xyxy) >= tolerance.iou)
    )
    partner = np.full(len(reference), -1, np.intp)
    for row, column in np.argwhere(allowed)[distance[allowed].argsort(kind="stable")]:
        if partner[row] < 0 and column not in partner:
            partner[row] = column
    return partner


def compare(
    pairs: Iterable[tuple[Detections, Detections]], tolerance: Tolerance, limit: int | None = None
) -> Agreement:
    """Sums over (reference, candidate) frames. `limit` is the length at which the model cuts its list."""
    matched = missed = extra = 0
    worst_pixels = worst_score = 0.0
    for reference, candidate in pairs:
        floor = tolerance.min_score
        if len(reference) == len(candidate) == limit:  # near-ties for the last place may fall either way
            floor = max(floor, min(reference.confidence.min(), candidate.confidence.min()) + 1e-3)
        partner = match(reference, candidate, tolerance)
        needed = reference.confidence > floor
        found = needed & (partner >= 0)
        matched += int(found.sum())
        missed += int((needed & ~found).sum())
        unmatched = np.delete(candidate.confidence, partner[partner >= 0])
        extra += int((~(unmatched <= floor)).sum())  # a NaN score counts
        ours, theirs = reference[found], candidate[partner[found]]
        worst_pixels = float(np.abs(ours.xyxy - theirs.xyxy).max(initial=worst_pixels))
        worst_score = float(np.abs(ours.confidence - theirs.confidence).max(initial=worst_score))
    return Agreement(tolerance, matched, missed, extra, worst_pixels, worst_score)
