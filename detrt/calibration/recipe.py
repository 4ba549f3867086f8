"""All that calibration learns from the frames: equalising factors, ranges by every method, and rounded weights."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from detrt.calibration.equalisation import choose_factors, equalised
from detrt.calibration.network import Block, Floats, Layer, Network
from detrt.calibration.placement import with_layers
from detrt.calibration.ranges import METHODS, ValueRange, choose_range
from detrt.calibration.rounding import Rounded, round_layer
from detrt.calibration.statistics import Observed
from detrt.core.manifest import Manifest, Quantization
from detrt.graph.model import with_manifest


@dataclass(frozen=True)
class Recipe:
    """Makes INT8 models of one network, for any choice of blocks, method and target."""

    factors: dict[str, Floats]  # by tensor
    ranges: dict[str, dict[str, ValueRange]]  # by method, then by tensor; after equalisation
    rounded: dict[str, Rounded]  # by layer

    @classmethod
    def derive(cls, network: Network, observed: Mapping[str, Observed]) -> "Recipe":
        factors = choose_factors(network, observed)
        ranges: dict[str, dict[str, ValueRange]] = {method: {} for method in METHODS}
        for tensor, statistics in observed.items():
            channels, values, counts = statistics.distribution()
            if tensor in factors:
                values = values / factors[tensor][channels]
            for method in METHODS:
                ranges[method][tensor] = choose_range(values, counts, method)
        rounded = {layer.output: _round(layer, observed[layer.input], factors) for layer in network.block_layers}
        return cls(factors, ranges, rounded)

    def apply(
        self, network: Network, manifest: Manifest, blocks: Iterable[Block], method: str, target: str = "tensorrt"
    ) -> onnx.ModelProto:
        """The model with `blocks` in INT8."""
        blocks = list(blocks)
        layers = {name: equalised(layer, self.factors) for name, layer in network.layers.items()}
        rounded = {layer.output: self.rounded[layer.output] for block in blocks for layer in block.layers}
        model = with_layers(network, layers, rounded, self.ranges[method], target)
        share = round(sum(block.share for block in blocks), 4)
        return with_manifest(model, replace(manifest, quantization=Quantization(target, method, share), accuracy={}))

    def save(self, path: Path) -> None:
        """Writes an .npz file. Each key is what the array is, a space, and the name of its tensor or layer."""
        arrays = {f"factors {tensor}": factors for tensor, factors in self.factors.items()}
        for method, ranges in self.ranges.items():
            arrays |= {f"{method} {tensor}": np.array(limits) for tensor, limits in ranges.items()}
        for layer, rounded in self.rounded.items():
            arrays |= {f"{field} {layer}": value for field, value in vars(rounded).items()}
        np.savez(path, **arrays)  # type: ignore[arg-type]

    @classmethod
    def load(cls, path: Path) -> "Recipe":
        arrays: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        with np.load(path) as file:
            for key in file:
                kind, _, name = key.partition(" ")
                arrays[kind][name] = file[key]
        ranges = {}
        for method in METHODS:
            ranges[method] = {tensor: ValueRange(*limits) for tensor, limits in arrays[method].items()}
        rounded = {}
        for layer, steps in arrays["steps"].items():
            rounded[layer] = Rounded(steps, arrays["scale"][layer], arrays["bias"][layer])
        return cls(arrays["factors"], ranges, rounded)


def _round(layer: Layer, seen: Observed, factors: Mapping[str, Floats]) -> Rounded:
    """Rounds the equalised layer. `seen` has the statistics of its input before equalisation."""
    input_factors = factors.get(layer.input, np.ones_like(seen.mean))
    covariance = seen.covariance
    if covariance is not None:
        covariance = (covariance / np.outer(input_factors, input_factors)).astype(np.float32, copy=False)
    return round_layer(equalised(layer, factors), seen.mean / input_factors, covariance)
