"""Finds the parts of a model that a change harms most, by changing each alone and watching the detections move."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import onnx

from detrt.calibration.network import Block
from detrt.core.detections import Detections, Image
from detrt.core.matching import drift
from detrt.core.progress import Pace
from detrt.evaluation.together import detect_together

log = logging.getLogger(__name__)

T = TypeVar("T")

FRAMES = 8
_AT_ONCE = 4  # variants in one graph; each may hold a copy of the weights
_SECONDS_BETWEEN_REPORTS = 10


def busiest(found: Sequence[Detections]) -> list[int]:
    """The indices of the frames that show damage best."""
    return sorted(range(len(found)), key=lambda index: -(found[index].confidence ** 2).sum())[:FRAMES]


def measure(
    parts: Sequence[T],
    changed: Callable[[T], onnx.ModelProto],
    batches: Callable[[], Iterable[list[Image]]],
    reference: Sequence[Detections],
) -> list[float]:
    """Each part's damage. Drift grows with the noise's amplitude, so it is squared to add up over parts."""
    damage, pace = list[float](), Pace(_SECONDS_BETWEEN_REPORTS)
    for start in range(0, len(parts), _AT_ONCE):
        if pace.due():
            log.info("  %d of %d", start, len(parts))
        for found in detect_together(map(changed, parts[start : start + _AT_ONCE]), batches()):
            damage.append(drift(zip(reference, found, strict=True)) ** 2)
    return damage


def keep_in_float(damage: Mapping[Block, float], min_share: float) -> list[Block]:
    """The worst per multiply-add, as long as `min_share` stays INT8 and they are worse than what stays."""
    share, total, kept = sum(block.share for block in damage), sum(damage.values()), []
    for block in sorted(damage, key=lambda block: -damage[block] / block.share):
        if damage[block] * share > total * block.share and share - block.share >= min_share:
            kept.append(block)
            share, total = share - block.share, total - damage[block]
    return kept
