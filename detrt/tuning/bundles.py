"""Gives a channel group fewer channels, and refits the layers around it by least squares."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import onnx
from numpy.typing import NDArray

from detrt.calibration.channels import ChannelGroup, channel_groups
from detrt.calibration.network import Floats, Layer, Network
from detrt.calibration.placement import with_layers
from detrt.calibration.probes import sample_rows
from detrt.core.detections import Image
from detrt.core.manifest import Manifest
from detrt.graph.model import drop_unused_weights
from detrt.graph.writer import NodeWriter

Matrix = NDArray[np.float64]

RIDGE = 1e-5  # of a channel's mean energy, so that one that was silent on these frames is not divided by
_ROWS_PER_FRAME = 512
_SHAPE_INPUT = {"Reshape": 1, "Resize": 3}  # the position of the input that spells out the output's shape


def resizable_groups(network: Network) -> list[ChannelGroup]:
    """The channel groups whose width can change: those with no grouped convolution."""
    return [group for group in channel_groups(network) if all(layer.groups == 1 for layer in group.layers)]


def second_moments(
    network: Network, manifest: Manifest, groups: Iterable[ChannelGroup], batches: Iterable[list[Image]]
) -> dict[str, Matrix]:
    """E[x xᵀ] of the input of each consumer. It is not centred, so the zeros around a padded map stay zeros."""
    widths = {layer.input: group.channels for group in groups for layer in group.consumers}
    moments = {tensor: np.zeros((width, width)) for tensor, width in widths.items()}
    counts = dict.fromkeys(widths, 0)
    for sampled in sample_rows(network, manifest, batches, widths, lambda _: _ROWS_PER_FRAME):
        for tensor, rows in sampled.items():
            values = rows.reshape(-1, widths[tensor]).astype(np.float32)
            moments[tensor] += values.T @ values
            counts[tensor] += len(values)
    for tensor, moment in moments.items():
        moment /= max(counts[tensor], 1)
        moment[np.diag_indices(len(moment))] += RIDGE * moment.diagonal().mean() + 1e-12
    return moments


def _inputs_last(layer: Layer, channels: int) -> Floats:
    """The weights as [..., input channel]. A Gemm may read the channels of several positions."""
    if layer.is_conv:
        return np.moveaxis(layer.weight, 1, -1)
    return layer.weight.reshape(len(layer.weight), -1, channels)


def error_metric(layer: Layer, moment: Matrix) -> Matrix:
    """The M for which an error e in the layer's input costs eᵀ M e, as a share of its output's energy."""
    channels = len(moment)
    rows = _inputs_last(layer, channels).reshape(-1, channels)
    gram = (rows.T @ rows).astype(float)
    output_energy = np.vdot(gram, moment)
    return gram / max(output_energy, 1e-30)


def random_rotation(channels: int) -> Matrix:
    """Rotating the channels between two linear layers changes nothing but evens out their ranges, which INT8 needs."""
    rotation, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(channels, channels)))
    return rotation


def refitted(
    layers: Mapping[str, Layer], group: ChannelGroup, basis: Matrix, moments: Mapping[str, Matrix]
) -> dict[str, Layer]:
    """`layers`, changed so that the group holds `basis` [new, old] times its channels.

    Its consumers read the least-squares estimate of the old channels from the new.
    """
    layers = dict(layers)
    for producer in group.producers:
        layer = layers[producer.output]
        weight = np.tensordot(basis.astype(np.float32), layer.weight, 1)
        bias = (basis @ layer.bias).astype(np.float32)
        layers[layer.output] = replace(layer, weight=weight, bias=bias)
    for consumer in group.consumers:
        layer = layers[consumer.output]
        cross_moment = basis @ moments[layer.input]  # [new, old]
        estimate = np.linalg.solve(cross_moment @ basis.T, cross_moment).T.astype(np.float32)  # [old, new]
        weight = np.tensordot(_inputs_last(layer, group.channels), estimate, 1)
        weight = np.moveaxis(weight, -1, 1) if layer.is_conv else weight.reshape(len(weight), -1)
        layers[layer.output] = replace(layer, weight=np.ascontiguousarray(weight))
    return layers


def rebuilt(network: Network, layers: Mapping[str, Layer], groups: Iterable[ChannelGroup]) -> onnx.ModelProto:
    """The network as a model with `layers`, which have changed the widths of `groups`."""
    new_shapes = {}
    for group in groups:
        width = len(layers[group.producers[0].output].weight)
        for tensor, axis in group.axes.items():
            shape = list(network.shapes[tensor])
            shape[axis] = shape[axis] // group.channels * width
            new_shapes[tensor] = shape
    model = with_layers(network, layers)
    _set_shapes(model.graph, new_shapes)
    return model


def _set_shapes(graph: onnx.GraphProto, shapes: Mapping[str, list[int]]) -> None:
    """Changes the shapes of these tensors wherever the graph states them."""
    for value in graph.value_info:
        for dimension, size in zip(value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False):
            dimension.dim_value = size
    writer = NodeWriter(graph)
    for node in graph.node:
        name = node.output[0]
        slot = _SHAPE_INPUT.get(node.op_type)
        if name in shapes and slot is not None and slot < len(node.input):
            node.input[slot] = writer.constant(f"{name}/shape{shapes[name]}", shapes[name])
    drop_unused_weights(graph)
