"""Narrows a feature pyramid. Nothing in it is non-linear, so a projection folds into the weights on either side."""

from collections.abc import Mapping

import numpy as np
import onnx

from detrt.calibration.channels import ChannelGroup
from detrt.calibration.network import Layer, Network
from detrt.tuning.bundles import Matrix, error_metric, random_rotation, rebuilt, refitted, resizable_groups

HEAD_WEIGHT = 2  # the box head's error counts for this many times that of the whole RPN


def pyramid_of(network: Network) -> list[ChannelGroup]:
    """The groups of the pyramid's top-down sums and of its outputs, or none if the model has no pyramid."""

    def has_several_sizes(group: ChannelGroup) -> bool:
        """A MobileNet's residual sums are linear too, but have one size."""
        return len({tuple(network.shapes[layer.output]) for layer in group.producers}) > 1

    return [group for group in resizable_groups(network) if group.linear and has_several_sizes(group)]


def narrowed(network: Network, moments: Mapping[str, Matrix], channels: int) -> onnx.ModelProto:
    """The model with a pyramid of `channels` channels."""
    groups = [group for group in pyramid_of(network) if group.channels > channels]
    order = list(network.layers)
    layers = network.layers
    # The outputs go first, so that the sums are asked only for what the outputs still hold.
    for group in sorted(groups, key=lambda group: order.index(group.producers[-1].output), reverse=True):
        consumers = [layers[layer.output] for layer in group.consumers]
        basis = _principal_basis(_consumer_weights(network, group, consumers), moments, channels)
        layers = refitted(layers, group, basis, moments)
    return rebuilt(network, layers, groups)


def _consumer_weights(network: Network, group: ChannelGroup, consumers: list[Layer]) -> dict[Layer, int]:
    """How much the error of each consumer counts."""
    batch = network.shapes[group.producers[0].output][0]
    weights = {}
    for layer in consumers:
        is_box_head = network.shapes[layer.input][0] != batch  # it has a row for each box
        weights[layer] = HEAD_WEIGHT * len(consumers) if is_box_head else 1
    return weights


def _principal_basis(weights: Mapping[Layer, int], moments: Mapping[str, Matrix], channels: int) -> Matrix:
    """[channels, old channels]: a PCA of what these layers consume, in their own measure of error."""
    weighted_moments = []
    weighted_metrics = []
    for layer, weight in weights.items():
        moment = moments[layer.input]
        weighted_moments.append(weight * moment / moment.trace())
        weighted_metrics.append(weight * error_metric(layer, moment) * moment.trace())
    moment = np.sum(weighted_moments, 0)
    metric = np.sum(weighted_metrics, 0)

    root = np.linalg.cholesky(metric + 1e-9 * metric.trace() * np.eye(len(metric)))
    _, directions = np.linalg.eigh(root.T @ moment @ root)  # the strongest last
    principal = directions[:, -channels:].T @ root.T
    basis = random_rotation(channels) @ principal
    return basis / np.linalg.norm(basis, axis=1).mean()
