"""Evens out the channels of each tensor, so that one scale suits them all. The model's function is unchanged.

A channel can be divided by a positive factor in the layers that produce it and multiplied by it in the layers that
consume it, wherever only ReLUs, additions and pooling lie between (Nagel et al., 2019). Weights have a scale per
output channel, so the producers lose nothing; the consumers' weights grow uneven, which rounding then compensates.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from detrt.calibration.channels import channel_groups
from detrt.calibration.network import Floats, Layer, Network
from detrt.calibration.statistics import Observed

STRENGTH = 0.5  # 1 would make all channels' peaks equal
MAX_SPREAD = 32  # between peaks. A quieter channel may only be so because the frames lack what it responds to


def choose_factors(network: Network, observed: Mapping[str, Observed]) -> dict[str, Floats]:
    """What to divide each channel by, for the tensors that allow it."""
    int8_inputs = {layer.input for layer in network.block_layers}
    factors: dict[str, Floats] = {}
    for group in channel_groups(network):
        quantised = int8_inputs.intersection(group.axes)
        if group.rearranged or not quantised:
            continue
        peaks = np.full(group.channels, 1 / MAX_SPREAD, np.float32)  # as shares of their tensor's peak
        for tensor in quantised:
            seen = observed[tensor].distribution()
            magnitudes = np.abs(seen.values)
            np.maximum.at(peaks, seen.channels, magnitudes / magnitudes.max(initial=1e-30))
        group_factors = (peaks / np.median(peaks)) ** np.float32(STRENGTH)
        factors.update(dict.fromkeys(group.axes, group_factors))
    return factors


def equalised(layer: Layer, factors: Mapping[str, Floats]) -> Layer:
    """The layer for an input and an output that are divided by their `factors`."""
    weight = layer.weight
    bias = layer.bias
    if layer.input in factors:
        weight = weight * layer.per_input(factors[layer.input])
    if layer.output in factors:
        weight = weight / layer.per_output(factors[layer.output])
        bias = bias / factors[layer.output]
    return replace(layer, weight=weight, bias=bias)
