"""Removes channels that are dead on the data or that others predict, and refits the next layer (He et al., 2017)."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from numpy.typing import NDArray

from detrt.calibration.channels import ChannelGroup
from detrt.calibration.network import Layer, Network
from detrt.tuning.allotment import MIN_SHARE, STEP, Curve
from detrt.tuning.bundles import Matrix, error_metric, rebuilt, refitted, resizable_groups


def prunable(network: Network) -> list[ChannelGroup]:
    """The large hidden layers. A residual sum is left whole, since no layer could be refitted in its shortcuts."""
    groups = []
    for group in resizable_groups(network):
        is_hidden_layer = len(group.producers) == 1 and not group.linear
        is_large = group.channels >= 2 * STEP and group.macs >= MIN_SHARE * network.macs
        if is_hidden_layer and is_large:
            groups.append(group)
    return groups


@dataclass(frozen=True, eq=False)
class Ranking(Curve):
    """A group's channels in order of importance, and what keeping only the first of them costs."""

    group: ChannelGroup
    order: NDArray[np.intp]

    @classmethod
    def of(cls, group: ChannelGroup, moments: Mapping[str, Matrix]) -> "Ranking":
        moment = moments[group.consumers[0].input]
        metric = np.mean([error_metric(layer, moments[layer.input]) for layer in group.consumers], 0)
        order, factor = _pivoted_cholesky(moment, metric.diagonal())
        gains = ((factor @ metric) * factor).sum(1)  # what each channel explains that those before it do not
        error_by_width = np.append(gains[::-1].cumsum()[::-1], 0)
        widths = np.append(np.arange(STEP, group.channels, STEP), group.channels)
        return cls(
            layer=group.producers[0],
            widths=widths,
            macs=widths / group.channels * group.macs,
            errors=error_by_width[widths],
            group=group,
            order=order,
        )


def _pivoted_cholesky(moment: Matrix, importance: Matrix) -> tuple[NDArray[np.intp], Matrix]:
    """The channels' order and the factor. Each step takes the channel that those before it explain least."""
    unexplained = moment.diagonal().copy()
    factor = np.zeros_like(moment)
    order = []
    for step in range(len(moment)):
        pivot = int(np.argmax(unexplained * (importance + 1e-30)))
        order.append(pivot)
        residual = moment[pivot] - factor[:step, pivot] @ factor[:step]
        factor[step] = residual / np.sqrt(max(residual[pivot], 1e-30))
        unexplained -= factor[step] ** 2
        unexplained[pivot] = -np.inf
    return np.array(order), factor


def pruned(network: Network, moments: Mapping[str, Matrix], widths: Mapping[Ranking, int]) -> onnx.ModelProto:
    """The model in which each of these groups keeps that many of its most important channels."""
    layers = network.layers
    for ranking, width in widths.items():
        kept = np.sort(ranking.order[:width])
        selection = np.eye(ranking.group.channels)[kept]
        layers = refitted(layers, ranking.group, selection, moments)
    return rebuilt(network, layers, [ranking.group for ranking in widths])


def saved_by_pruning(widths: Mapping[Ranking, int]) -> float:
    """The multiply-adds that `pruned` saves. A layer may lose channels of both its input and its output."""
    share_left: dict[Layer, float] = {}
    for ranking, width in widths.items():
        for layer in ranking.group.layers:
            share_left[layer] = share_left.get(layer, 1.0) * width / ranking.group.channels
    return sum(layer.macs * (1 - share) for layer, share in share_left.items())
