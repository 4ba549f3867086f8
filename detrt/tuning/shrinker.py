"""Applies the levers that are fitted to frames. What a lever has learnt of a model serves all its settings."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx

from detrt.calibration.network import Network
from detrt.calibration.options import DEFAULT_METHOD
from detrt.calibration.quantiser import Quantiser
from detrt.calibration.sensitivity import BatchReader, DamageProbe
from detrt.calibration.statistics import observe
from detrt.core.detections import Image
from detrt.core.errors import DetrtError
from detrt.core.manifest import Manifest
from detrt.datasets.sampling import evenly
from detrt.evaluation.passes import batches_of
from detrt.graph.model import manifest_of, with_manifest
from detrt.tuning.allotment import C, allot, places
from detrt.tuning.bundles import second_moments
from detrt.tuning.levers import FITTED, SAVED_SHARES, Levers, UnusableError, in_order
from detrt.tuning.low_rank import Factors, saved_by_splitting, separable, separated
from detrt.tuning.pruning import Ranking, prunable, pruned, saved_by_pruning
from detrt.tuning.pyramid import narrowed, pyramid_of

log = logging.getLogger(__name__)

FITTING_FRAMES = 32

ModelAt = Callable[[float], onnx.ModelProto]  # gives the model for a setting of one lever


@dataclass(frozen=True)
class _FittedLever:
    earlier: Levers  # those of the model that it was fitted to
    model_at: ModelAt


class Shrinker:
    """Makes the variants of one model. `trace` gives the model for the levers that are not FITTED."""

    def __init__(
        self,
        trace: Callable[[Levers], onnx.ModelProto],
        frames: Sequence[Path],
        target: str,
        read: BatchReader = batches_of,
    ) -> None:
        self._trace = trace
        self._frames = evenly(frames, FITTING_FRAMES)
        self._target = target
        self._read = read
        self._probe = DamageProbe(self._frames, candidates=10, used=5, read=read)
        self._latest_fit: dict[str, _FittedLever] = {}  # by lever
        self.sensitivities: dict[str, float] = {}  # by flag and layer; they serve for every variant

    def make(self, levers: Levers) -> onnx.ModelProto:
        fitted = [name for name in FITTED if name in levers]
        if not fitted:
            return self._trace(levers)
        last = fitted[-1]
        earlier = {name: value for name, value in levers.items() if name != last}
        model = self._fit(last, earlier)(levers[last])
        return _with_lever_recorded(model, earlier, last, levers[last])

    def _fit(self, lever: str, earlier: Levers) -> ModelAt:
        """Fits `lever` to the model with the `earlier` levers, unless its latest fit was to that model."""
        is_fitted = lever in self._latest_fit and self._latest_fit[lever].earlier == earlier
        if not is_fitted:
            self._latest_fit.pop(lever, None)  # frees its memory first
            fit = {
                "pyramid_channels": self._fit_pyramid,
                "prune": self._fit_pruning,
                "low_rank": self._fit_low_rank,
                "int8_share": self._fit_int8,
            }[lever]
            model = self.make(earlier)
            self._latest_fit[lever] = _FittedLever(earlier, fit(Network(model), manifest_of(model)))
        return self._latest_fit[lever].model_at

    def _batches(self, manifest: Manifest) -> Iterable[list[Image]]:
        return self._read(self._frames, manifest.batch)

    def _fit_pyramid(self, network: Network, manifest: Manifest) -> ModelAt:
        bundles = pyramid_of(network)
        if not bundles:
            raise DetrtError("--pyramid-channels needs a plain feature pyramid, and this model has none. Leave it out.")
        present = max(bundle.channels for bundle in bundles)
        moments = second_moments(network, manifest, bundles, self._batches(manifest))

        def model_at(channels: float) -> onnx.ModelProto:
            if channels >= present:
                raise DetrtError(f"--pyramid-channels is {channels}, and the pyramid has {present}. Choose fewer.")
            return narrowed(network, moments, int(channels))

        return model_at

    def _fit_pruning(self, network: Network, manifest: Manifest) -> ModelAt:
        bundles = prunable(network)
        if not bundles:
            raise UnusableError("--prune finds no hidden layer of 32 channels or more in this model. Leave it out.")
        moments = second_moments(network, manifest, bundles, self._batches(manifest))
        rankings = [Ranking.of(bundle, moments) for bundle in bundles]
        return self._fit_widths("--prune", network, rankings, partial(pruned, network, moments), saved_by_pruning)

    def _fit_low_rank(self, network: Network, manifest: Manifest) -> ModelAt:
        layers = separable(network)
        if not layers:
            raise UnusableError("--low-rank finds no large, plain 3x3 convolution in this model. Leave it out.")
        observed = observe(network, manifest, self._batches(manifest))
        factors = (Factors.of(network, layer, observed) for layer in layers)
        worthwhile = [each for each in factors if len(each.widths) > 1]
        return self._fit_widths("--low-rank", network, worthwhile, partial(separated, network), saved_by_splitting)

    def _fit_int8(self, network: Network, manifest: Manifest) -> ModelAt:
        quantiser = Quantiser(network, manifest, self._frames, self._probe, DEFAULT_METHOD, self._read)
        return lambda share: quantiser.quantise(share, self._target).model

    def _fit_widths(
        self,
        flag: str,
        network: Network,
        curves: Sequence[C],
        with_widths: Callable[[dict[C, int]], onnx.ModelProto],
        saved_macs: Callable[[dict[C, int]], float],
    ) -> ModelAt:
        """For a lever that saves a share of the multiply-adds by narrowing layers, where that harms least."""
        weights = self._sensitivities_of(flag, network, curves, with_widths)

        def model_at(share: float) -> onnx.ModelProto:
            widths = allot(curves, weights, lambda widths: saved_macs(widths) >= share * network.macs)
            saved_share = saved_macs(widths) / network.macs
            if saved_share < share:
                raise UnusableError(
                    f"{flag} is {share:g}, but only {saved_share:.1%} of this model can go. Choose less."
                )
            return with_widths(widths)

        return model_at

    def _sensitivities_of(
        self, flag: str, network: Network, curves: Sequence[C], with_widths: Callable[[dict[C, int]], onnx.ModelProto]
    ) -> list[float]:
        """Each layer's damage to the detections, per unit of error in its own output."""
        layer_places = places(network, (curve.layer for curve in curves))
        keys = {curve: f"{flag} {place}" for curve, place in zip(curves, layer_places, strict=True)}
        unmeasured = [curve for curve in curves if keys[curve] not in self.sensitivities]

        def with_one_narrowed(curve: C) -> onnx.ModelProto:
            return with_widths({curve: int(curve.widths[curve.probe])})

        if unmeasured:
            log.info("Measuring the sensitivity of %d layers.", len(unmeasured))
            damages = self._probe.damage(network, unmeasured, with_one_narrowed)
            for curve, damage in zip(unmeasured, damages, strict=True):
                self.sensitivities[keys[curve]] = damage / max(float(curve.errors[curve.probe]), 1e-6)
        return [self.sensitivities[key] for key in keys.values()]


def _with_lever_recorded(model: onnx.ModelProto, earlier: Levers, lever: str, value: float) -> onnx.ModelProto:
    manifest = manifest_of(model)
    is_applied_again = lever in SAVED_SHARES and lever in manifest.levers
    if is_applied_again:
        share_left = (1 - value) * (1 - manifest.levers[lever])
        value = round(1 - share_left, 4)
    levers = in_order({**earlier, **manifest.levers, lever: value})
    return with_manifest(model, replace(manifest, levers=levers, accuracy={}))
