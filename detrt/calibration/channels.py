"""Finds the groups of tensors that share their channels, so that a change to the channels of one must reach all.

Equalisation scales the channels of a group, and pruning removes some.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx

from detrt.calibration.network import Layer, Network, selects_values
from detrt.core.operators import MultiLevelRoIAlign
from detrt.graph.model import attributes

_REARRANGING = ("Reshape", "Transpose", MultiLevelRoIAlign.__name__)


@dataclass(frozen=True, eq=False)
class ChannelGroup:
    """Tensors that only `producers` write and only `consumers` read. The nodes between treat each channel alike."""

    axes: dict[str, int]  # the channel axis of each tensor
    producers: list[Layer]
    consumers: list[Layer]
    linear: bool  # whether its channels may be mixed, and not only scaled or chosen among
    rearranged: bool  # whether a node between the layers changes the layout, so that axis 1 may not be the channels

    @property
    def channels(self) -> int:
        return len(self.producers[0].weight)

    @property
    def layers(self) -> list[Layer]:
        return [*self.producers, *self.consumers]

    @property
    def macs(self) -> int:
        return sum(layer.macs for layer in self.layers)


def channel_groups(network: Network) -> list[ChannelGroup]:
    """The groups whose channels can change with no effect outside their own layers."""
    axes = dict.fromkeys(network.layers, 1)
    group_of = {name: frozenset([name]) for name in network.layers}
    fixed = {output.name for output in network.graph.output}  # tensors whose channels must stay as they are
    for node in network.graph.node:
        output = node.output[0]
        if output in network.layers:
            if axes.get(node.input[0]) != 1:
                fixed.add(node.input[0])
            continue
        axis = _output_axis(network, node, axes)
        if axis is None:
            fixed.update(node.input)
            continue
        axes[output] = axis
        joined = frozenset([output]).union(*(group_of[name] for name in _feature_inputs(node)))
        group_of.update(dict.fromkeys(joined, joined))

    groups = []
    for tensors in dict.fromkeys(group_of.values()):
        if tensors.isdisjoint(fixed):
            group = _describe(network, {name: axes[name] for name in tensors})
            producers_agree = all(len(layer.weight) == group.channels for layer in group.producers)
            if group.consumers and producers_agree:
                groups.append(group)
    return groups


def _feature_inputs(node: onnx.NodeProto) -> list[str]:
    """The inputs whose channels may pass through the node, as opposed to its boxes, shapes or scales."""
    if node.op_type == MultiLevelRoIAlign.__name__:
        return node.input[1:]
    if node.op_type == "Add":
        return node.input[:]
    return node.input[:1]


def _output_axis(network: Network, node: onnx.NodeProto, axes: Mapping[str, int]) -> int | None:
    """The channel axis of the node's output, if it passes channels through. `axes` has those of earlier tensors."""
    inputs = _feature_inputs(node)
    if not inputs or any(name not in axes for name in inputs):
        return None
    axis = axes[inputs[0]]
    before = network.shapes[inputs[0]]
    if node.op_type == "Relu" or selects_values(node):
        return axis
    if node.op_type == "Transpose":
        return attributes(node)["perm"].index(axis)
    if node.op_type == "Add":
        other = network.shapes[inputs[1]]
        channels_meet = axes[inputs[1]] == axis and other[: axis + 1] == before[: axis + 1]
        return axis if channels_meet else None
    if node.op_type == MultiLevelRoIAlign.__name__:
        return len(network.shapes[node.output[0]]) - 1
    if node.op_type == "Reshape":  # in the last axis, the channels of several positions may follow one another
        after = network.shapes[node.output[0]]
        channels_stay_last = axis == len(before) - 1 and after[-1] % before[-1] == 0
        return len(after) - 1 if channels_stay_last else None
    return None


def _describe(network: Network, axes: dict[str, int]) -> ChannelGroup:
    between = [network.producer[name] for name in axes if name not in network.layers]
    return ChannelGroup(
        axes,
        producers=[layer for layer in network.layers.values() if layer.output in axes],
        consumers=[layer for layer in network.layers.values() if layer.input in axes],
        linear=all(_is_linear(node) for node in between),
        rearranged=any(node.op_type in _REARRANGING for node in between),
    )


def _is_linear(node: onnx.NodeProto) -> bool:
    """For a node that passes channels through."""
    if node.op_type == MultiLevelRoIAlign.__name__:
        return not attributes(node)["max_pooling"]
    if node.op_type == "MaxPool":
        return max(attributes(node)["kernel_shape"]) == 1  # it then only skips pixels
    return node.op_type != "Relu"
