"""Splits a 3x3 convolution into a 3x1 and a 1x3, with few channels between them (Jaderberg et al., 2014).

Its weights, as a matrix from input channel and row to output channel and column, are cut to a lower rank. The error
is weighed by what the frames put in and by what the next layer takes out.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from detrt.calibration.network import Floats, Layer, Network
from detrt.calibration.placement import with_layers
from detrt.calibration.statistics import Observed
from detrt.graph.model import attributes, replace_all
from detrt.tuning.allotment import MIN_SHARE, STEP, Curve
from detrt.tuning.bundles import RIDGE, Matrix, demand, rotation

_NEIGHBOURS = 0.5  # the correlation of adjacent pixels. Measuring it in full lowers the error by only a fifth
_TAPS = np.linalg.cholesky(_NEIGHBOURS ** np.abs(np.subtract.outer(range(3), range(3))))


def separable(network: Network) -> list[Layer]:
    layers = (layer for block in network.blocks for layer in block.layers if layer.macs >= MIN_SHARE * network.macs)
    return [
        layer
        for layer in layers
        if layer.weight.shape[2:] == (3, 3) and layer.groups == 1 and min(layer.weight.shape[:2]) >= STEP
        if attributes(network.producer[layer.output]).get("auto_pad", b"NOTSET") == b"NOTSET"
    ]


def _root(moment: Matrix) -> Matrix:
    ridge = (RIDGE * moment.diagonal().mean() + 1e-30) * np.eye(len(moment))
    return np.kron(np.linalg.cholesky(moment + ridge), _TAPS)


def _wanted(network: Network, layer: Layer, observed: Mapping[str, Observed]) -> Matrix:
    """What an error in its output costs. A ReLU lets it through only as often as the channel is above zero."""
    hidden, alike = network.after_relu(layer.output), np.eye(len(layer.weight))
    readers = [each for each in network.layers.values() if each.input == hidden and each.groups == 1]
    if hidden == layer.output or len(readers) < max(len(network.readers[hidden]), 1):
        return alike
    channels, _, counts = observed[hidden].distribution()
    active = np.bincount(channels, counts, len(alike)) / max(observed[hidden].count, 1)
    active = active.clip(0.01)  # one that was silent may only have lacked its stimulus
    both = np.outer(active, active) + np.diag(active * (1 - active))
    return both * np.mean([demand(reader, alike) for reader in readers], 0)


@dataclass(frozen=True, eq=False)
class Factors(Curve):
    first: Floats  # [rank, in, 3, 1], the most needed first
    second: Floats  # [out, rank, 1, 3]
    mean: Floats  # of its input

    @classmethod
    def of(cls, network: Network, layer: Layer, observed: Mapping[str, Observed]) -> "Factors":
        (outputs, inputs), seen = layer.weight.shape[:2], observed[layer.input]
        mean, covariance = seen.mean, np.eye(inputs) if seen.covariance is None else seen.covariance
        weight = layer.weight.transpose(1, 2, 0, 3).reshape(3 * inputs, -1).astype(float)
        fed = _root(covariance.astype(float) + np.outer(mean, mean)).T @ weight
        read = _root(_wanted(network, layer, observed))
        left, values, right = np.linalg.svd(fed @ read, full_matrices=False)

        # The first half runs at the input's width, even if the layer has a stride.
        wider = network.shapes[layer.input][3] / network.shapes[layer.output][3]
        each = layer.macs / 3 * (wider / outputs + 1 / inputs)
        ranks = np.arange(STEP, min(0.9 * layer.macs / each, len(values)), STEP).astype(np.intp)
        errors = (values[::-1] ** 2).cumsum()[::-1][ranks] / max(values @ values, 1e-30)
        most = ranks.max(initial=0)
        scale = np.sqrt(values[:most, None] + 1e-6 * values[0] + 1e-30)
        first = (right[:most] @ read.T @ weight.T / scale).reshape(most, inputs, 3, 1)
        second = (left[:, :most].T @ fed / scale).reshape(most, outputs, 1, 3).swapaxes(0, 1)
        curve = np.append(ranks, 3 * inputs), np.append(ranks * each, layer.macs), np.append(errors, 0)
        return cls(layer, *curve, first.astype(np.float32), second.astype(np.float32), mean)

    def at(self, rank: int) -> tuple[Floats, Layer]:
        """The first half's weights, and the second half."""
        turn = rotation(rank).astype(np.float32)
        first = np.tensordot(turn, self.first[:rank], 1)
        first *= (gain := np.float32(1 / max(np.linalg.norm(first) / rank**0.5, 1e-30)))  # for FP16's range
        second = np.ascontiguousarray(np.tensordot(turn, self.second[:, :rank], (1, 1)).swapaxes(0, 1)) / gain
        lost = self.layer.weight.sum((2, 3)) - second.sum((2, 3)) @ first.sum((2, 3))
        return first, replace(self.layer, weight=second, bias=self.layer.bias + lost @ self.mean)


def saved_by_splitting(ranks: Mapping[Factors, int]) -> float:
    return sum(each.layer.macs - each.macs[each.widths == rank].item() for each, rank in ranks.items())


def _along(settings: Mapping[str, list[int]], axis: int) -> dict[str, Any]:
    """A convolution's settings for one of its axes, with the other left alone."""
    neutral = {"strides": 1, "dilations": 1, "kernel_shape": 1, "pads": 0}
    return {
        name: [value if index % 2 == axis else neutral[name] for index, value in enumerate(settings[name])]
        for name in neutral
        if name in settings
    }


def separated(network: Network, ranks: Mapping[Factors, int]) -> onnx.ModelProto:
    halves = {each.layer.output: each.at(rank) for each, rank in ranks.items()}
    model = with_layers(network, network.layers | {name: second for name, (_, second) in halves.items()})
    graph, nodes = model.graph, []
    for node in graph.node:
        if (name := node.output[0]) in halves:
            first, source, settings, between = halves[name][0], node.input[0], attributes(node), f"{name}/columns"
            constants = {f"{between}/weight": first, f"{between}/bias": np.zeros(len(first), np.float32)}
            graph.initializer.extend(numpy_helper.from_array(value, key) for key, value in constants.items())
            shape = [network.shapes[name][0], len(first), network.shapes[name][2], network.shapes[source][3]]
            graph.value_info.append(helper.make_tensor_value_info(between, onnx.TensorProto.FLOAT, shape))
            nodes.append(helper.make_node("Conv", [source, *constants], [between], between, **_along(settings, 0)))
            node = helper.make_node("Conv", [between, *node.input[1:]], [name], node.name, **_along(settings, 1))
        nodes.append(node)
    replace_all(graph.node, nodes)
    return model
