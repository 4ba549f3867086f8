"""All that is learnt from the frames: factors, ranges by every method, and rounded weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from detrt.calibration.equalisation import choose_factors, equalised
from detrt.calibration.network import Block, Floats, Network
from detrt.calibration.placement import Range, with_layers
from detrt.calibration.ranges import METHODS, choose_range
from detrt.calibration.rounding import Rounded, round_layer
from detrt.calibration.statistics import Observed
from detrt.core.manifest import Manifest, Quantization
from detrt.graph.model import with_manifest


@dataclass(frozen=True)
class Recipe:
    factors: dict[str, Floats]  # by tensor
    ranges: dict[str, dict[str, Range]]  # by method, then by tensor; after equalisation
    rounded: dict[str, Rounded]  # by layer

    @classmethod
    def derive(cls, network: Network, observed: Mapping[str, Observed]) -> "Recipe":
        recipe = cls(choose_factors(network, observed), {method: {} for method in METHODS}, {})
        for tensor, seen in observed.items():
            channels, values, counts = seen.distribution()
            if tensor in recipe.factors:
                values = values / recipe.factors[tensor][channels]
            for method in METHODS:
                recipe.ranges[method][tensor] = choose_range(values, counts, method)
        for layer in (layer for block in network.blocks for layer in block.layers):
            seen = observed[layer.input]
            factor, covariance = recipe.factors.get(layer.input, np.ones_like(seen.mean)), seen.covariance
            covariance = None if covariance is None else covariance / np.outer(factor, factor)
            recipe.rounded[layer.output] = round_layer(equalised(layer, recipe.factors), seen.mean / factor, covariance)
        return recipe

    def apply(
        self, network: Network, manifest: Manifest, blocks: Iterable[Block], method: str, target: str = "tensorrt"
    ) -> onnx.ModelProto:
        """The model with `blocks` in INT8."""
        blocks = list(blocks)
        rounded = {layer.output: self.rounded[layer.output] for block in blocks for layer in block.layers}
        layers = {name: equalised(layer, self.factors) for name, layer in network.layers.items()}
        quantization = Quantization(target, method, round(sum(block.share for block in blocks), 4))
        manifest = replace(manifest, quantization=quantization, accuracy={})
        return with_manifest(with_layers(network, layers, rounded, self.ranges[method], target), manifest)

    def save(self, path: Path) -> None:
        arrays = {f"factors {name}": value for name, value in self.factors.items()}
        for method, ranges in self.ranges.items():
            arrays |= {f"{method} {name}": np.array(limits) for name, limits in ranges.items()}
        for name, weights in self.rounded.items():
            arrays |= {f"{part} {name}": value for part, value in vars(weights).items()}
        np.savez(path, **arrays)  # type: ignore[arg-type]

    @classmethod
    def load(cls, path: Path) -> "Recipe":
        with np.load(path) as file:

            def part(title: str) -> dict[str, np.ndarray]:
                return {key.partition(" ")[2]: file[key] for key in file if key.startswith(f"{title} ")}

            ranges = {method: {name: (low, high) for name, (low, high) in part(method).items()} for method in METHODS}
            scales, biases = part("scale"), part("bias")
            rounded = {name: Rounded(steps, scales[name], biases[name]) for name, steps in part("steps").items()}
            return cls(part("factors"), ranges, rounded)
