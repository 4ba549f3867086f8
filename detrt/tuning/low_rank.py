"""Splits a 3x3 convolution into a 3x1 and a 1x3, with few channels between them (Jaderberg et al., 2014).

Its weights, as a matrix from input channel and row to output channel and column, are cut to a lower rank. The error
is weighed by what the frames put in and by what the next layer takes out.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from detrt.calibration.network import Floats, Layer, Network
from detrt.calibration.placement import with_layers
from detrt.calibration.statistics import Observed
from detrt.graph.model import attributes
from detrt.graph.writer import NodeWriter
from detrt.tuning.allotment import MIN_SHARE, STEP, Curve
from detrt.tuning.bundles import RIDGE, Matrix, error_metric, random_rotation

_PIXEL_CORRELATION = 0.5  # of adjacent pixels. Measuring it in full lowers the error by only a fifth
_TAP_DISTANCES = np.abs(np.subtract.outer(range(3), range(3)))
_TAP_ROOT = np.linalg.cholesky(_PIXEL_CORRELATION**_TAP_DISTANCES)
_MAX_COST = 0.9  # of the two halves, as a share of the whole layer's multiply-adds
_MIN_ACTIVE = 0.01  # a channel may be silent only because the frames lack what it responds to
_NEUTRAL_SETTINGS = {"strides": 1, "dilations": 1, "kernel_shape": 1, "pads": 0}


def separable(network: Network) -> list[Layer]:
    """The large, plain 3x3 convolutions."""
    layers = []
    for layer in network.block_layers:
        is_plain_3x3 = layer.weight.shape[2:] == (3, 3) and layer.groups == 1
        is_large = layer.macs >= MIN_SHARE * network.macs and min(layer.weight.shape[:2]) >= STEP
        states_its_pads = attributes(network.producer[layer.output]).get("auto_pad", b"NOTSET") == b"NOTSET"
        if is_plain_3x3 and is_large and states_its_pads:
            layers.append(layer)
    return layers


def _root_over_taps(moment: Matrix) -> Matrix:
    """A Cholesky factor of the matrix that extends `moment` from channels to channels and three taps."""
    ridge = (RIDGE * moment.diagonal().mean() + 1e-30) * np.eye(len(moment))
    return np.kron(np.linalg.cholesky(moment + ridge), _TAP_ROOT)


def _input_moment(seen: Observed) -> Matrix:
    """E[x xᵀ]. Channels whose covariance was not measured count as independent."""
    mean = seen.mean
    covariance = seen.covariance
    if covariance is None:
        return np.eye(len(mean)) + np.outer(mean, mean)
    return covariance.astype(float) + np.outer(mean, mean)


def _output_metric(network: Network, layer: Layer, observed: Mapping[str, Observed]) -> Matrix:
    """What an error in the layer's output costs. A ReLU lets it through only as often as the channel is above zero."""
    identity = np.eye(len(layer.weight))
    hidden = network.after_relu(layer.output)
    next_layers = [other for other in network.layers.values() if other.input == hidden and other.groups == 1]
    has_relu = hidden != layer.output
    feeds_only_layers = 0 < len(next_layers) == len(network.consumers(hidden))
    if not (has_relu and feeds_only_layers):
        return identity
    seen = observed[hidden].distribution()
    active = np.bincount(seen.channels, seen.counts, len(identity)) / max(observed[hidden].count, 1)
    active = active.clip(_MIN_ACTIVE)
    both_active = np.outer(active, active) + np.diag(active * (1 - active))
    return both_active * np.mean([error_metric(other, identity) for other in next_layers], 0)


def _macs_per_rank(network: Network, layer: Layer) -> float:
    """What each channel between the two halves costs."""
    outputs, inputs = layer.weight.shape[:2]
    # The first half runs at the input's width, even if the layer has a stride.
    width_ratio = network.shapes[layer.input][3] / network.shapes[layer.output][3]
    return layer.macs / 3 * (width_ratio / outputs + 1 / inputs)


@dataclass(frozen=True, eq=False)
class Factors(Curve):
    """A convolution's two halves at the highest useful rank, most important channel first. Its widths are ranks."""

    first: Floats  # [rank, in, 3, 1]
    second: Floats  # [out, rank, 1, 3]
    input_mean: Floats

    @classmethod
    def of(cls, network: Network, layer: Layer, observed: Mapping[str, Observed]) -> "Factors":
        outputs, inputs = layer.weight.shape[:2]
        weight = layer.weight.transpose(1, 2, 0, 3).reshape(3 * inputs, 3 * outputs).astype(float)
        input_weighted = _root_over_taps(_input_moment(observed[layer.input])).T @ weight
        output_root = _root_over_taps(_output_metric(network, layer, observed))
        left, singular, right = np.linalg.svd(input_weighted @ output_root, full_matrices=False)

        macs_per_rank = _macs_per_rank(network, layer)
        rank_limit = min(_MAX_COST * layer.macs / macs_per_rank, len(singular))
        ranks = np.arange(STEP, rank_limit, STEP).astype(np.intp)
        lost_energy = (singular[::-1] ** 2).cumsum()[::-1]  # by rank
        errors = lost_energy[ranks] / max(singular @ singular, 1e-30)

        rank = ranks.max(initial=0)
        scale = np.sqrt(singular[:rank, None] + 1e-6 * singular[0] + 1e-30)
        first = (right[:rank] @ output_root.T @ weight.T / scale).reshape(rank, inputs, 3, 1)
        second = (left[:, :rank].T @ input_weighted / scale).reshape(rank, outputs, 1, 3).swapaxes(0, 1)
        return cls(
            layer=layer,
            widths=np.append(ranks, 3 * inputs),
            macs=np.append(ranks * macs_per_rank, layer.macs),
            errors=np.append(errors, 0),
            first=first.astype(np.float32),
            second=second.astype(np.float32),
            input_mean=observed[layer.input].mean,
        )

    def at(self, rank: int) -> tuple[Floats, Layer]:
        """The first half's weights at this rank, and the second half, whose bias takes up the mean error."""
        rotation = random_rotation(rank).astype(np.float32)
        first = np.tensordot(rotation, self.first[:rank], 1)
        second = np.ascontiguousarray(np.tensordot(rotation, self.second[:, :rank], (1, 1)).swapaxes(0, 1))
        gain = np.float32(1 / max(np.linalg.norm(first) / rank**0.5, 1e-30))  # keeps what lies between in FP16's range
        first *= gain
        second /= gain
        lost = self.layer.weight.sum((2, 3)) - second.sum((2, 3)) @ first.sum((2, 3))  # [out, in]
        return first, replace(self.layer, weight=second, bias=self.layer.bias + lost @ self.input_mean)


def saved_by_splitting(ranks: Mapping[Factors, int]) -> float:
    """The multiply-adds that `separated` saves."""
    return sum(factors.layer.macs - factors.macs[factors.widths == rank].item() for factors, rank in ranks.items())


def separated(network: Network, ranks: Mapping[Factors, int]) -> onnx.ModelProto:
    """The model in which each of these convolutions is split at that rank."""
    layers = dict(network.layers)
    first_halves = {}
    for factors, rank in ranks.items():
        first_half, second_half = factors.at(rank)
        first_halves[second_half.output] = first_half
        layers[second_half.output] = second_half
    model = with_layers(network, layers)
    writer = NodeWriter(model.graph)
    for node in model.graph.node:
        if node.output[0] in first_halves:
            _write_halves(network, writer, node, first_halves[node.output[0]])
        else:
            writer.keep(node)
    writer.finish()
    return model


def _write_halves(network: Network, writer: NodeWriter, node: onnx.NodeProto, first_weight: Floats) -> None:
    """Writes the two convolutions that replace `node`, which has the second one's weights already."""
    source, *second_parameters = node.input
    output = node.output[0]
    settings = attributes(node)
    rank = len(first_weight)
    batch, _, output_height, _ = network.shapes[output]
    input_width = network.shapes[source][3]

    between = f"{output}/columns"
    weight = writer.constant(f"{between}/weight", first_weight)
    bias = writer.constant(f"{between}/bias", np.zeros(rank, np.float32))
    writer.add("Conv", source, weight, bias, output=between, **_along(settings, axis=0))
    writer.declare(between, onnx.TensorProto.FLOAT, [batch, rank, output_height, input_width])
    writer.add("Conv", between, *second_parameters, output=output, **_along(settings, axis=1))


def _along(settings: Mapping[str, list[int]], axis: int) -> dict[str, Any]:
    """A convolution's settings for its height (axis 0) or its width (axis 1), with the other left alone."""
    return {
        name: [value if position % 2 == axis else neutral for position, value in enumerate(settings[name])]
        for name, neutral in _NEUTRAL_SETTINGS.items()
        if name in settings
    }
