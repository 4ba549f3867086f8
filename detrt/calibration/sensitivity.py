"""Finds the parts of a model that a change harms most, by changing each alone and watching the detections move."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import onnx

from detrt.calibration.network import Block, Network
from detrt.calibration.placement import with_layers
from detrt.core.detections import Image
from detrt.core.matching import drift
from detrt.core.progress import Pace
from detrt.datasets.sampling import evenly
from detrt.evaluation.passes import batches_of
from detrt.evaluation.together import detect_together
from detrt.graph.model import manifest_of

log = logging.getLogger(__name__)

Part = TypeVar("Part")
BatchReader = Callable[[Sequence[Path], int], Iterable[list[Image]]]  # such as `batches_of`

_AT_ONCE = 4  # variants in one graph; each may hold a copy of the weights
_SECONDS_BETWEEN_REPORTS = 10


class DamageProbe:
    """Looks at `candidates` of the frames, and measures on the `used` ones in which the model detects most."""

    def __init__(self, frames: Sequence[Path], candidates: int, used: int, read: BatchReader = batches_of) -> None:
        self.frames = evenly(frames, candidates)
        self._used = used
        self._read = read

    def damage(
        self, network: Network, parts: Sequence[Part], changed: Callable[[Part], onnx.ModelProto]
    ) -> list[float]:
        """Each part's damage. Drift grows with the noise's amplitude, so it is squared to add up over parts."""
        batch = manifest_of(network.model).batch
        (original,) = detect_together([with_layers(network, network.layers)], self._read(self.frames, batch))
        weights = [(found.confidence**2).sum() for found in original]  # as drift weighs them
        busiest = sorted(range(len(original)), key=lambda index: -weights[index])[: self._used]
        frames = [self.frames[index] for index in busiest]
        reference = [original[index] for index in busiest]

        damage = []
        pace = Pace(_SECONDS_BETWEEN_REPORTS)
        for start in range(0, len(parts), _AT_ONCE):
            if pace.due():
                log.info("  %d of %d", start, len(parts))
            variants = map(changed, parts[start : start + _AT_ONCE])
            for found in detect_together(variants, self._read(frames, batch)):
                damage.append(drift(zip(reference, found, strict=True)) ** 2)
        return damage


def keep_in_float(damage: Mapping[Block, float], min_share: float) -> list[Block]:
    """The blocks with the most damage per multiply-add, as long as `min_share` of the multiply-adds stays INT8."""
    int8_share = sum(block.share for block in damage)
    int8_damage = sum(damage.values())
    kept = []
    for block in sorted(damage, key=lambda block: -damage[block] / block.share):
        is_worse_than_the_rest = damage[block] * int8_share > int8_damage * block.share
        leaves_enough = int8_share - block.share >= min_share
        if is_worse_than_the_rest and leaves_enough:
            kept.append(block)
            int8_share -= block.share
            int8_damage -= damage[block]
    return kept
