"""Writes Q/DQ nodes into a graph, where TensorRT or ONNX Runtime fuses them into INT8 kernels.

Both quantise a layer's input and weights, and the other input of a residual addition. TensorRT wants nothing
between a convolution and what it fuses with, symmetric INT8, and a float bias. ONNX Runtime wants the outputs of
convolutions and additions quantised too, and an INT32 bias; its activations are UINT8 with a zero point.

Symmetric INT8 wastes half its values on a ReLU's output. Where no consumer pads it, that tensor is instead shifted
down by 128 steps through its producer's bias, and up again through its consumers'. Q's saturation is then the ReLU.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from detrt.calibration.network import Floats, Layer, Network, selects_values
from detrt.calibration.ranges import LEVELS, ValueRange
from detrt.calibration.rounding import Rounded, half_exact
from detrt.graph.model import RELU_MARK, remove_where
from detrt.graph.writer import NodeWriter


class _Edge(NamedTuple):
    """One use of a tensor."""

    tensor: str
    consumer: str  # the first output of the node that reads it


class _QuantisationGrid(NamedTuple):
    scale: Any  # float32
    zero_point: Any  # int8 or uint8, which is then the type of the quantised tensor


def with_layers(
    network: Network,
    layers: Mapping[str, Layer],
    rounded: Mapping[str, Rounded] | None = None,
    ranges: Mapping[str, ValueRange] | None = None,
    target: str = "tensorrt",
) -> onnx.ModelProto:
    """The network as a model, with the weights of `layers`. Those in `rounded` are INT8, and need `ranges`."""
    return _Placement(network, layers, rounded or {}, ranges or {}, target).write()


def scaled_tensors(network: Network) -> set[str]:
    """The tensors that need a range, for either target and any choice of blocks."""
    return {network.origin(edge.tensor) for edge in _quantised_edges(network, network.block_layers, "cpu")}


def _quantised_edges(network: Network, int8_layers: Collection[Layer], target: str) -> set[_Edge]:
    """The uses of tensors that go through Q/DQ."""
    edges = set()
    results = set()  # of the fused kernels
    for layer in int8_layers:
        edges.add(_Edge(layer.input, layer.output))
        if add := network.residual_add(layer):
            edges.update(_Edge(name, add.output[0]) for name in add.input if name != layer.output)
            results.add(network.after_relu(add.output[0]))
        if layer.is_conv:
            results.add(network.after_relu(layer.output))
    if target == "cpu":
        for node in network.graph.node:
            edges.update(_Edge(name, node.output[0]) for name in node.input if name in results)
            if selects_values(node) and node.input[0] in results:
                results.add(node.output[0])
    return edges


def _fused_output(network: Network, layer: Layer) -> str:
    """The layer's output, after its residual addition if it has one."""
    add = network.residual_add(layer)
    return add.output[0] if add else layer.output


def _shiftable(network: Network, int8_layers: Collection[Layer], edges: set[_Edge]) -> set[str]:
    """The ReLU outputs that can use all 256 values."""
    unpadded = {layer.output for layer in int8_layers if not layer.padded}

    def can_undo_shift(consumer: onnx.NodeProto, tensor: str) -> bool:
        is_quantised = _Edge(tensor, consumer.output[0]) in edges
        return is_quantised and (consumer.op_type == "Add" or consumer.output[0] in unpadded)

    tensors = set()
    for layer in int8_layers:
        if relu := network.sole_consumer(_fused_output(network, layer), "Relu"):
            tensor = relu.output[0]
            consumers = network.consumers(tensor)
            if consumers and all(can_undo_shift(consumer, tensor) for consumer in consumers):
                tensors.add(tensor)
    return tensors


def _grid_for(limits: ValueRange, target: str) -> _QuantisationGrid:
    low, high = limits
    if target == "tensorrt":
        return _QuantisationGrid(half_exact(max(-low, high) / LEVELS), np.int8(0))
    scale = np.float32((high - low) / 255)
    return _QuantisationGrid(scale, np.uint8(round(-low / scale)))


class _Placement:
    """Decides where Q/DQ nodes go for one choice of INT8 layers, and writes that model."""

    def __init__(
        self,
        network: Network,
        layers: Mapping[str, Layer],
        rounded: Mapping[str, Rounded],
        ranges: Mapping[str, ValueRange],
        target: str,
    ) -> None:
        self._network = network
        self._layers = layers
        self._rounded = rounded
        self._target = target

        int8_layers = [layers[name] for name in rounded]
        self._edges = _quantised_edges(network, int8_layers, target)
        self._grids = {tensor: _grid_for(ranges[network.origin(tensor)], target) for tensor, _ in self._edges}
        self._shifts: dict[str, float] = {}  # by how much each shifted tensor is lower than it was
        if target == "tensorrt":
            for tensor in _shiftable(network, int8_layers, self._edges):
                _, high = ranges[tensor]
                scale = half_exact(high / 255)
                self._grids[tensor] = _QuantisationGrid(scale, np.int8(0))
                self._shifts[tensor] = 128 * float(scale)

        self._model = onnx.ModelProto()
        self._model.CopyFrom(network.model)
        self._writer = NodeWriter(self._model.graph)
        self._dequantised: dict[str, str] = {}  # for each tensor that has its Q and DQ, the DQ's output

    def write(self) -> onnx.ModelProto:
        for node in self._model.graph.node:
            output = node.output[0]
            if output in self._shifts:  # this ReLU gives way to a Q that saturates
                self._write_pair(output, source=node.input[0], mark=RELU_MARK)
                continue
            for slot, tensor in enumerate(node.input):
                if _Edge(tensor, output) in self._edges:
                    if tensor not in self._dequantised:
                        self._write_pair(tensor, source=tensor)
                    node.input[slot] = self._dequantised[tensor]
            if output in self._layers:
                node.input.extend(self._write_parameters(self._layers[output]))
            self._writer.keep(node)
        self._writer.finish()
        remove_where(self._model.graph.value_info, lambda value: value.name in self._shifts)
        return self._model

    def _write_pair(self, tensor: str, source: str, mark: str = "") -> None:
        """Writes the Q and the DQ that give the rounded `tensor` from `source`. `mark` ends the name of Q's output."""
        writer = self._writer
        grid = self._grids[tensor]
        shape = self._network.shapes[tensor]
        scale = writer.constant(f"{tensor}/scale", grid.scale)
        zero_point = writer.constant(f"{tensor}/zero", grid.zero_point)
        steps = writer.add("QuantizeLinear", source, scale, zero_point, output=f"{tensor}/steps{mark}")
        writer.declare(steps, helper.np_dtype_to_tensor_dtype(grid.zero_point.dtype), shape)
        rounded = writer.add("DequantizeLinear", steps, scale, zero_point, output=f"{tensor}/rounded")
        writer.declare(rounded, TensorProto.FLOAT, shape)
        self._dequantised[tensor] = rounded

    def _write_parameters(self, layer: Layer) -> list[str]:
        """Writes the layer's weights and bias, and returns their names."""
        weight = f"{layer.output}/weight"
        bias = f"{layer.output}/bias"
        rounded = self._rounded.get(layer.output)
        if rounded is None:
            self._writer.constant(weight, layer.weight)
            self._writer.constant(bias, layer.bias)
            return [weight, bias]
        self._write_integer_constant(weight, rounded.steps, rounded.scale)
        if self._target == "cpu":
            scale = rounded.scale * self._grids[layer.input].scale
            steps = np.rint(rounded.bias.astype(float) / scale).clip(-(2**30), 2**30).astype(np.int32)
            self._write_integer_constant(bias, steps, scale)
        else:
            self._writer.constant(bias, self._shifted_bias(layer, rounded))
        return [weight, bias]

    def _write_integer_constant(self, name: str, steps: NDArray[Any], scale: Floats) -> None:
        """Writes a constant that is stored as integers, with a scale per output channel."""
        writer = self._writer
        inputs = [
            writer.constant(f"{name}/steps", steps),
            writer.constant(f"{name}/scale", scale),
            writer.constant(f"{name}/zero", np.zeros(len(scale), steps.dtype)),
        ]
        writer.add("DequantizeLinear", *inputs, output=name, axis=0)
        writer.declare(name, TensorProto.FLOAT, steps.shape)

    def _shifted_bias(self, layer: Layer, rounded: Rounded) -> Floats:
        """The bias that undoes the shifts of the layer's input and residual, and applies that of its result."""
        shifts = self._shifts
        weight_sums = rounded.steps.reshape(len(rounded.scale), -1).sum(1) * rounded.scale
        input_shift = weight_sums * shifts.get(layer.input, 0)
        add = self._network.residual_add(layer)
        residual_shift = sum(shifts.get(name, 0) for name in add.input) if add else 0
        result = self._network.after_relu(_fused_output(self._network, layer))
        return (rounded.bias + input_shift + residual_shift - shifts.get(result, 0)).astype(np.float32)
