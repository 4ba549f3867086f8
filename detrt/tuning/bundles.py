"""Sets of tensors that share their channels, and how the layers around one are rewritten to give it fewer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from detrt.calibration.network import Layer, Network, selects
from detrt.calibration.placement import with_layers
from detrt.calibration.statistics import sample_rows
from detrt.core.detections import Image
from detrt.core.manifest import Manifest
from detrt.core.operators import MultiLevelRoIAlign
from detrt.graph.model import attributes, drop_unused_weights

Matrix = NDArray[np.float64]

RIDGE = 1e-5  # of a channel's mean energy, so that one that was silent on these frames is not divided by
_POSITIONS_PER_FRAME = 512


@dataclass(frozen=True, eq=False)
class Bundle:
    """Only `makers` write it and only `readers` read it. What lies between them treats each channel alike."""

    axes: dict[str, int]  # the channel axis of each tensor
    makers: list[Layer]
    readers: list[Layer]
    linear: bool  # whether its channels may be mixed, and not only chosen among

    @property
    def channels(self) -> int:
        return len(self.makers[0].weight)

    @property
    def macs(self) -> int:
        return sum(layer.macs for layer in (*self.makers, *self.readers))


def _carried(network: Network, node: onnx.NodeProto, axes: Mapping[str, int]) -> tuple[list[str], int, bool] | None:
    """If the node passes channels through: the inputs that it takes them from, its axis, and whether it is linear."""
    kind, settings = node.op_type, attributes(node)
    pools = kind == MultiLevelRoIAlign.__name__
    data = list(node.input[1:] if pools else node.input if kind == "Add" else node.input[:1])
    if not data or any(name not in axes for name in data):
        return None
    axis, before, after = axes[data[0]], network.shapes[data[0]], network.shapes[node.output[0]]
    if pools:
        return data, len(after) - 1, not settings["max_pooling"]
    if kind == "Reshape":  # the channels stay last, though several places' may follow one another
        return (data, len(after) - 1, True) if axis == len(before) - 1 and after[-1] % before[-1] == 0 else None
    if kind == "Transpose":
        return data, settings["perm"].index(axis), True
    if kind == "Add":
        return (data, axis, True) if network.shapes[data[1]] == before and axes[data[1]] == axis else None
    if kind == "Relu" or selects(node):
        return data, axis, kind != "Relu" and max(settings.get("kernel_shape", [1])) == 1
    return None


def bundles_of(network: Network) -> list[Bundle]:
    axes = dict.fromkeys(network.layers, 1)
    members = {name: {name} for name in network.layers}
    fixed, bent = {output.name for output in network.model.graph.output}, set()
    for node in network.nodes:
        name = node.output[0]
        if layer := network.layers.get(name):
            if layer.groups > 1:
                fixed |= {name, layer.input}
            elif axes.get(layer.input) != 1:
                fixed.add(layer.input)
        elif carried := _carried(network, node, axes):
            data, axes[name], linear = carried
            joined = {name}.union(*(members[tensor] for tensor in data))
            members |= dict.fromkeys(joined, joined)
            bent |= set() if linear else {name}
        else:
            fixed.update(node.input)
    bundles = []
    for names in {id(names): names for names in members.values()}.values():
        makers = [layer for layer in network.layers.values() if layer.output in names]
        readers = [layer for layer in network.layers.values() if layer.input in names]
        if readers and not names & fixed and len({len(layer.weight) for layer in makers}) == 1:
            bundles.append(Bundle({name: axes[name] for name in names}, makers, readers, not names & bent))
    return bundles


def second_moments(
    network: Network, manifest: Manifest, bundles: Iterable[Bundle], batches: Iterable[list[Image]]
) -> dict[str, Matrix]:
    """E[x xᵀ] of what each reader reads. It is not centred, so the zeros around a padded map stay zeros."""
    widths = {layer.input: bundle.channels for bundle in bundles for layer in bundle.readers}
    sums = {tensor: np.zeros((width, width)) for tensor, width in widths.items()}
    counts = dict.fromkeys(widths, 0)
    for sampled in sample_rows(network, manifest, batches, widths, lambda _: _POSITIONS_PER_FRAME):
        for tensor, rows in sampled.items():
            values = rows.reshape(-1, widths[tensor]).astype(np.float32)
            sums[tensor] += values.T @ values
            counts[tensor] += len(values)
    for tensor, moment in sums.items():
        moment /= max(counts[tensor], 1)
        moment[np.diag_indices(len(moment))] += RIDGE * moment.diagonal().mean() + 1e-12
    return sums


def _by_channel(layer: Layer, channels: int) -> NDArray[np.float32]:
    """The weights as [..., input channel]."""
    return np.moveaxis(layer.weight, 1, -1) if layer.is_conv else layer.weight.reshape(len(layer.weight), -1, channels)


def demand(layer: Layer, moment: Matrix) -> Matrix:
    """The M for which an error e in what `layer` reads costs eᵀ M e, as a share of its output's energy."""
    rows = _by_channel(layer, len(moment)).reshape(-1, len(moment))
    gram = (rows.T @ rows).astype(float)
    return gram / max(np.vdot(gram, moment), 1e-30)


def rotation(channels: int) -> Matrix:
    """Any rotation of a linear layer's channels is as good. A random one evens out their ranges, which INT8 needs."""
    return np.linalg.qr(np.random.default_rng(0).normal(size=(channels, channels)))[0]


def refitted(
    layers: Mapping[str, Layer], bundle: Bundle, basis: Matrix, moments: Mapping[str, Matrix]
) -> dict[str, Layer]:
    """`layers`, with the bundle holding `basis` [new, old] times its channels. Its readers make the best of those."""
    layers = dict(layers)
    for layer in (layers[maker.output] for maker in bundle.makers):
        weight = np.tensordot(basis.astype(np.float32), layer.weight, 1)
        layers[layer.output] = replace(layer, weight=weight, bias=(basis @ layer.bias).astype(np.float32))
    for layer in (layers[reader.output] for reader in bundle.readers):
        shared = basis @ moments[layer.input]
        least_squares = np.linalg.solve(shared @ basis.T, shared).T.astype(np.float32)  # [old, new]
        weight = np.tensordot(_by_channel(layer, bundle.channels), least_squares, 1)
        weight = np.moveaxis(weight, -1, 1) if layer.is_conv else weight.reshape(len(weight), -1)
        layers[layer.output] = replace(layer, weight=np.ascontiguousarray(weight))
    return layers


def rebuilt(network: Network, layers: Mapping[str, Layer], bundles: Iterable[Bundle]) -> onnx.ModelProto:
    """The network with `layers`, which have changed the widths of `bundles`."""
    model, shapes = with_layers(network, layers), {}
    for bundle in bundles:
        for tensor, axis in bundle.axes.items():
            shape = shapes[tensor] = list(network.shapes[tensor])
            shape[axis] = shape[axis] // bundle.channels * len(layers[bundle.makers[0].output].weight)
    for value in model.graph.value_info:
        for dimension, size in zip(value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False):
            dimension.dim_value = size
    for node in model.graph.node:
        slot = {"Reshape": 1, "Resize": 3}.get(node.op_type)  # the input that spells out the result's shape
        if (name := node.output[0]) in shapes and slot and slot < len(node.input):
            node.input[slot] = f"{name}/shape{shapes[name]}"
            model.graph.initializer.append(numpy_helper.from_array(np.array(shapes[name]), node.input[slot]))
    drop_unused_weights(model.graph)
    return model
