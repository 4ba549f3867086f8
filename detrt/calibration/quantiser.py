"""From a float network and frames to an INT8 model: ranges, rounded weights, and the blocks that stay in float."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx

from detrt.calibration.network import Block, Network
from detrt.calibration.recipe import Recipe
from detrt.calibration.sensitivity import BatchReader, DamageProbe, keep_in_float
from detrt.calibration.statistics import observe
from detrt.core.cache import cached
from detrt.core.files import sha256
from detrt.core.manifest import Manifest
from detrt.evaluation.passes import batches_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quantised:
    model: onnx.ModelProto
    in_float: list[Block]  # the sensitive blocks


@dataclass
class Quantiser:
    """Makes INT8 forms of one network. What it measures for the first serves the others."""

    network: Network
    manifest: Manifest
    frames: Sequence[Path]  # for the ranges
    probe: DamageProbe
    method: str
    read: BatchReader = batches_of
    model_hash: str | None = None  # of the network's file, to keep the measurements in the cache too

    def quantise(self, min_share: float, target: str) -> Quantised:
        """With at least `min_share` of the multiply-adds in INT8, or else all that can be."""
        blocks = self.network.blocks
        has_share_to_spare = sum(block.share for block in blocks) > min_share
        in_float = keep_in_float(self._damage, min_share) if has_share_to_spare else []
        in_int8 = [block for block in blocks if block not in in_float]
        return Quantised(self.recipe.apply(self.network, self.manifest, in_int8, self.method, target), in_float)

    @cached_property
    def recipe(self) -> Recipe:
        if self.model_hash is None:
            return self._derive_recipe()
        return Recipe.load(cached("ranges.npz", self._key, lambda file: self._derive_recipe().save(file)))

    @cached_property
    def _damage(self) -> dict[Block, float]:
        if self.model_hash is None:
            damage = self._measure_damage()
        else:
            key = self._key, self.method, [sha256(path) for path in self.probe.frames]
            stored = cached("sensitivity.json", key, lambda file: file.write_text(json.dumps(self._measure_damage())))
            damage = json.loads(stored.read_bytes())
        return dict(zip(self.network.blocks, damage, strict=True))

    @cached_property
    def _key(self) -> object:
        """The model's hash covers its weights and, through the manifest, its preprocessing."""
        return self.model_hash, [sha256(path) for path in self.frames]

    def _derive_recipe(self) -> Recipe:
        log.info("Collecting ranges on %d frames.", len(self.frames))
        observed = observe(self.network, self.manifest, self.read(self.frames, self.manifest.batch))
        log.info("Rounding the weights.")
        return Recipe.derive(self.network, observed)

    def _measure_damage(self) -> list[float]:
        recipe = self.recipe

        def with_one_block(block: Block) -> onnx.ModelProto:
            return recipe.apply(self.network, self.manifest, [block], self.method)

        log.info("Measuring the sensitivity of %d blocks.", len(self.network.blocks))
        return self.probe.damage(self.network, self.network.blocks, with_one_block)
