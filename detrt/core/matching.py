"""Whether two models detect the same things. Each step of the tool chain is checked with this."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from detrt.core.detections import Detections
from detrt.core.precisions import PRECISIONS, Tolerance

Verdict = Literal["passed", "failed", "inconclusive"]
Basis = Literal["ap", "drift", "agreement"]  # of a verdict: labels, or one of two estimates that need none
Float = TypeVar("Float", np.float32, np.float64)


# When two boxes on one object score almost alike, the least noise decides which of them NMS keeps.
# Rounding a resized frame to 8 bits swaps one box in six for a weakly trained Faster R-CNN.
SWAP_IOU = 0.45
SWAP_SCORE = 0.15


SAME_PIXELS = Tolerance(min_score=0.051, share=0.99, pixels=0.1, score=1e-3, swaps=False)
RAW_FRAME = Tolerance(min_score=0.7, share=0.95, iou=0.9)
ENGINE = {name: precision.tolerance for name, precision in PRECISIONS.items()}

# The AP that a model loses grows about as the square of its `drift`. benchmarks/int8.py shows the two side by side.
DRIFT_AT_ONE_AP = 0.125


@dataclass(frozen=True)
class Agreement:
    """Counts of detections above the tolerance's `min_score`."""

    tolerance: Tolerance
    matched: int  # each of the reference's detections is matched, swapped or missed
    swapped: int  # NMS kept another box on the same object
    missed: int
    rivals: int  # the candidate's unmatched detections that are the other half of a swap
    extra: int  # and those that are not
    worst_pixels: float  # the largest differences among the matches
    worst_score: float

    @property
    def swaps(self) -> int:
        return max(self.swapped, self.rivals)

    @property
    def wrong(self) -> int:
        return max(self.missed, self.extra)

    @property
    def total(self) -> int:
        return self.matched + self.swaps + self.wrong

    @property
    def share(self) -> float:
        """Of the detections that are accounted for; NaN if there are none."""
        return 1 - self.wrong / self.total if self.total else math.nan

    @property
    def verdict(self) -> Verdict:
        """A small sample can fall short by bad luck. Within reach of that, it is inconclusive."""
        allowed_share = 1 - self.tolerance.share
        allowed = allowed_share * self.total
        if self.wrong <= allowed + 1e-9 and self.swaps < self.matched:
            return "passed"
        deviation = math.sqrt(allowed * (1 - allowed_share))  # of a binomial count
        beyond_luck = self.wrong > max(allowed + 3 * deviation, 1)
        half_wrong = self.total > 0 and 2 * self.wrong >= self.total
        mostly_swapped = self.swaps - self.matched > math.sqrt(self.total)
        return "failed" if beyond_luck or half_wrong or mostly_swapped else "inconclusive"

    def __str__(self) -> str:
        floor = f"over {self.tolerance.min_score:.2f}"
        expected = self.matched + self.swapped + self.missed
        if not (expected or self.rivals or self.extra):
            return f"no detections {floor} to compare"
        swapped = f", {self.swapped} swapped for an overlapping box" if self.swapped else ""
        doubled = f", {self.rivals - self.swapped} doubled" if self.rivals > self.swapped else ""
        return (
            f"{self.matched} of {expected} detections {floor} matched{swapped}{doubled}, {self.extra} extra; "
            f"matches differ by at most {self.worst_pixels:.3f} px and {self.worst_score:.1e} in score"
        )


def pairwise_iou(a: NDArray[Float], b: NDArray[Float]) -> NDArray[Float]:
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])  # [A, B, 2]
    overlap = sides.clip(0).prod(-1)
    area_a = (a[:, 2:] - a[:, :2]).prod(-1)
    area_b = (b[:, 2:] - b[:, :2]).prod(-1)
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
    closest_first = distance[allowed].argsort(kind="stable")
    for row, column in np.argwhere(allowed)[closest_first]:
        if partner[row] < 0 and column not in partner:
            partner[row] = column
    return partner


def _swaps(unmatched: Detections, other: Detections, tolerance: Tolerance) -> int:
    """How many of `unmatched` the other side's NMS may have dropped for a box that it kept."""
    suppressed = (
        (unmatched.class_id[:, None] == other.class_id)
        & (pairwise_iou(unmatched.xyxy, other.xyxy) > SWAP_IOU)
        & (np.abs(unmatched.confidence[:, None] - other.confidence) < SWAP_SCORE)
    )
    return int(suppressed.any(1).sum()) if tolerance.swaps else 0


def compare(
    pairs: Iterable[tuple[Detections, Detections]], tolerance: Tolerance, limit: int | None = None
) -> Agreement:
    """Sums over (reference, candidate) frames. `limit` is the length at which the model cuts its list."""
    matched = 0
    lost = 0  # the reference's detections with no partner
    swapped = 0  # those of them that NMS may have dropped
    gained = 0  # the candidate's detections with no partner
    rivals = 0  # those of them that NMS may have kept instead
    worst_pixels = 0.0
    worst_score = 0.0
    for reference, candidate in pairs:
        floor = tolerance.min_score
        if len(reference) == len(candidate) == limit:  # near-ties for the last place may fall either way
            lowest = min(reference.confidence.min(), candidate.confidence.min())
            floor = max(floor, float(lowest + 1e-3))
        partner = match(reference, candidate, tolerance)
        needed = reference.confidence > floor
        found = needed & (partner >= 0)
        only_reference = reference[needed & ~found]
        # Written with "not", so that a NaN score counts.
        is_needed = ~(candidate.confidence <= floor)
        is_partner = np.isin(range(len(candidate)), partner)
        only_candidate = candidate[is_needed & ~is_partner]
        matched += int(found.sum())
        lost += len(only_reference)
        gained += len(only_candidate)
        swapped += _swaps(only_reference, candidate, tolerance)
        rivals += _swaps(only_candidate, reference, tolerance)
        ours = reference[found]
        theirs = candidate[partner[found]]
        worst_pixels = float(np.abs(ours.xyxy - theirs.xyxy).max(initial=worst_pixels))
        worst_score = float(np.abs(ours.confidence - theirs.confidence).max(initial=worst_score))
    return Agreement(tolerance, matched, swapped, lost - swapped, rivals, gained - rivals, worst_pixels, worst_score)


def drift_terms(a: Detections, b: Detections) -> tuple[float, float]:
    """One frame's part in the numerator and the denominator of `drift`."""
    lower_score = np.minimum(a.confidence[:, None], b.confidence)  # [A, B]
    higher_score = np.maximum(a.confidence[:, None], b.confidence)
    same_class = a.class_id[:, None] == b.class_id
    likeness = same_class * pairwise_iou(a.xyxy, b.xyxy) * lower_score / np.maximum(higher_score, 1e-9)
    best_likeness = np.concatenate([likeness.max(1, initial=0), likeness.max(0, initial=0)])  # [A + B]
    weights = np.concatenate([a.confidence, b.confidence]) ** 2
    return float(weights @ (1 - best_likeness)), float(weights.sum())


def drift(pairs: Iterable[tuple[Detections, Detections]]) -> float:
    """From 0 for the same detections to 1 for unrelated ones. Unlike a count of matches, it sees slight changes."""
    lost, total = np.reshape([drift_terms(*pair) for pair in pairs], (-1, 2)).sum(0).tolist()
    return lost / total if total else 0.0
