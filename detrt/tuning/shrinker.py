"""Applies the levers that are fitted to frames. What a lever has learnt of a model serves all its settings."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import onnx

from detrt.calibration import sensitivity
from detrt.calibration.network import Block, Network
from detrt.calibration.options import DEFAULT_METHOD
from detrt.calibration.placement import with_layers
from detrt.calibration.recipe import Recipe
from detrt.calibration.statistics import observe
from detrt.core.detections import Detections, Image
from detrt.core.errors import DetrtError
from detrt.core.manifest import Manifest
from detrt.datasets.sampling import evenly
from detrt.evaluation.passes import batches_of
from detrt.evaluation.together import detect_together
from detrt.graph.model import manifest_of, with_manifest
from detrt.tuning.allotment import C, allot, places
from detrt.tuning.bundles import second_moments
from detrt.tuning.levers import FITTED, SAVED_SHARES, Levers, UnusableError, in_order
from detrt.tuning.low_rank import Factors, saved_by_splitting, separable, separated
from detrt.tuning.pruning import Ranking, prunable, pruned, saved_by_pruning
from detrt.tuning.pyramid import narrowed, pyramid_of

log = logging.getLogger(__name__)

FITTING_FRAMES = 32
_PROBE_FRAMES = 5

Batches = Callable[[Sequence[Path], int], Iterable[list[Image]]]
Setter = Callable[[float], onnx.ModelProto]


class Shrinker:
    def __init__(
        self,
        trace: Callable[[Levers], onnx.ModelProto],
        frames: Sequence[Path],
        target: str,
        read: Batches = batches_of,
    ) -> None:
        """`trace` gives the model for the levers that are not FITTED."""
        self._trace, self._frames, self._target, self._read = trace, evenly(frames, FITTING_FRAMES), target, read
        self._last: dict[str, tuple[Levers, Setter]] = {}  # by lever: the model that it was last fitted to
        self.sensitivities: dict[str, float] = {}  # by flag and layer; they serve for every variant

    def make(self, levers: Levers) -> onnx.ModelProto:
        if not (lever := next((name for name in reversed(FITTED) if name in levers), None)):
            return self._trace(levers)
        before = {name: value for name, value in levers.items() if name != lever}
        if lever not in self._last or self._last[lever][0] != before:
            self._last.pop(lever, None)
            model = self.make(before)
            fit = dict(zip(FITTED, (self._narrow, self._prune, self._split, self._quantise), strict=True))[lever]
            self._last[lever] = before, fit(Network(model), manifest_of(model))
        model = self._last[lever][1](levers[lever])
        manifest, value = manifest_of(model), levers[lever]
        if lever in SAVED_SHARES and lever in manifest.levers:  # it is tuned a second time
            value = round(1 - (1 - value) * (1 - manifest.levers[lever]), 4)
        recorded = in_order({**before, **manifest.levers, lever: value})
        return with_manifest(model, replace(manifest, levers=recorded, accuracy={}))

    def _narrow(self, network: Network, manifest: Manifest) -> Setter:
        if not (bundles := pyramid_of(network)):
            raise DetrtError("--pyramid-channels needs a plain feature pyramid, and this model has none. Leave it out.")
        moments = second_moments(network, manifest, bundles, self._read(self._frames, manifest.batch))

        def at(channels: float) -> onnx.ModelProto:
            if channels >= (present := max(bundle.channels for bundle in bundles)):
                raise DetrtError(f"--pyramid-channels is {channels}, and the pyramid has {present}. Choose fewer.")
            return narrowed(network, moments, int(channels))

        return at

    def _prune(self, network: Network, manifest: Manifest) -> Setter:
        bundles = prunable(network)
        if not bundles:
            raise UnusableError("--prune finds no hidden layer of 32 channels or more in this model. Leave it out.")
        moments = second_moments(network, manifest, bundles, self._read(self._frames, manifest.batch))
        rankings = [Ranking.of(bundle, moments) for bundle in bundles]
        return self._allotting(
            "--prune", network, manifest, rankings, partial(pruned, network, moments), saved_by_pruning
        )

    def _split(self, network: Network, manifest: Manifest) -> Setter:
        if not (layers := separable(network)):
            raise UnusableError("--low-rank finds no large, plain 3x3 convolution in this model. Leave it out.")
        observed = observe(network, manifest, self._read(self._frames, manifest.batch))
        factors = [each for layer in layers if len((each := Factors.of(network, layer, observed)).widths) > 1]
        return self._allotting(
            "--low-rank", network, manifest, factors, partial(separated, network), saved_by_splitting
        )

    def _allotting(
        self,
        flag: str,
        network: Network,
        manifest: Manifest,
        curves: Sequence[C],
        cut: Callable[[dict[C, int]], onnx.ModelProto],
        saved: Callable[[dict[C, int]], float],
    ) -> Setter:
        keys = {
            each: f"{flag} {at}" for each, at in zip(curves, places(network, (c.layer for c in curves)), strict=True)
        }
        if new := [curve for curve in curves if keys[curve] not in self.sensitivities]:
            log.info("Measuring the sensitivity of %d layers.", len(new))
            damage = self._damage(network, manifest, new, lambda one: cut({one: int(one.widths[one.probe])}))
            for curve, harm in zip(new, damage, strict=True):
                self.sensitivities[keys[curve]] = harm / max(float(curve.errors[curve.probe]), 1e-6)
        weights = [self.sensitivities[key] for key in keys.values()]

        def at(share: float) -> onnx.ModelProto:
            widths = allot(curves, weights, lambda widths: saved(widths) >= share * network.macs)
            if (most := saved(widths) / network.macs) < share:
                raise UnusableError(f"{flag} is {share:g}, but only {most:.1%} of this model can go. Choose less.")
            return cut(widths)

        return at

    def _quantise(self, network: Network, manifest: Manifest) -> Setter:
        recipe = Recipe.derive(network, observe(network, manifest, self._read(self._frames, manifest.batch)))

        @cache
        def damage() -> dict[Block, float]:
            log.info("Measuring the sensitivity of %d blocks.", len(blocks := network.blocks))
            each = self._damage(
                network, manifest, blocks, lambda one: recipe.apply(network, manifest, [one], DEFAULT_METHOD)
            )
            return dict(zip(blocks, each, strict=True))

        def at(share: float) -> onnx.ModelProto:
            spare = sum(block.share for block in network.blocks) > share
            kept = sensitivity.keep_in_float(damage(), share) if spare else []
            blocks = [block for block in network.blocks if block not in kept]
            return recipe.apply(network, manifest, blocks, DEFAULT_METHOD, self._target)

        return at

    def _damage(
        self,
        network: Network,
        manifest: Manifest,
        parts: Sequence[sensitivity.T],
        changed: Callable[[sensitivity.T], onnx.ModelProto],
    ) -> list[float]:
        frames = evenly(self._frames, 2 * _PROBE_FRAMES)
        found: list[Detections]
        (found,) = detect_together([with_layers(network, network.layers)], self._read(frames, manifest.batch))
        busiest = sensitivity.busiest(found)[:_PROBE_FRAMES]
        batches = partial(self._read, [frames[index] for index in busiest], manifest.batch)
        return sensitivity.measure(parts, changed, batches, [found[index] for index in busiest])
