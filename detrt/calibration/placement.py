"""Writes Q/DQ nodes into a graph, where TensorRT or ONNX Runtime fuses them into INT8 kernels.

Both quantise a layer's input and weights, and the other input of a residual addition. TensorRT wants nothing
between a convolution and what it fuses with, symmetric INT8, and a float bias. ONNX Runtime wants the outputs of
convolutions and additions quantised too, and an INT32 bias; its activations are UINT8 with a zero point.

Symmetric INT8 wastes half its values on a ReLU's output. Where no reader pads it, that tensor is instead
lowered by 128 steps through its maker's bias and raised again through its readers'. Q's saturation is then the ReLU.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from detrt.calibration.network import Floats, Layer, Network, selects
from detrt.calibration.ranges import LEVELS
from detrt.calibration.rounding import Rounded, half_exact
from detrt.graph.model import RELU_MARK, replace_all

Range = tuple[float, float]
Edge = tuple[str, str]  # a tensor, and the first output of a node that reads it


def _edges(network: Network, layers: Collection[Layer], target: str) -> set[Edge]:
    """The reads that go through Q/DQ."""
    edges, outputs = set(), set()
    for layer in layers:
        edges.add((layer.input, layer.output))
        if add := network.residual_add(layer):
            edges.update((name, add.output[0]) for name in add.input if name != layer.output)
            outputs.add(network.after_relu(add.output[0]))
        if layer.is_conv:
            outputs.add(network.after_relu(layer.output))
    if target == "cpu":
        for node in network.nodes:
            edges.update((name, node.output[0]) for name in node.input if name in outputs)
            if selects(node) and node.input[0] in outputs:
                outputs.add(node.output[0])
    return edges


def scaled_tensors(network: Network) -> set[str]:
    """All that need a range, for either target and any choice of blocks."""
    layers = [layer for block in network.blocks for layer in block.layers]
    return {network.origin(tensor) for tensor, _ in _edges(network, layers, "cpu")}


def _lowerable(network: Network, layers: Collection[Layer], edges: set[Edge]) -> set[str]:
    """The ReLU outputs that can use all 256 values."""
    unpadded = {layer.output for layer in layers if not layer.padded}
    tensors = set()
    for layer in layers:
        add = network.residual_add(layer)
        if relu := network.sole_reader(add.output[0] if add else layer.output, "Relu"):
            tensor = relu.output[0]
            readers = [(node.output[0], node.op_type) for node in network.readers[tensor]]
            if readers and all((tensor, name) in edges and (op == "Add" or name in unpadded) for name, op in readers):
                tensors.add(tensor)
    return tensors


def _bias(network: Network, layer: Layer, weights: Rounded, lowered: Mapping[str, float]) -> Floats:
    """Undoes the lowering of what the layer reads, and lowers what it makes."""
    add = network.residual_add(layer)
    sums = weights.steps.reshape(len(weights.scale), -1).sum(1) * weights.scale
    residual = sum(lowered.get(name, 0) for name in add.input) if add else 0
    made = network.after_relu(add.output[0] if add else layer.output)
    return (weights.bias + sums * lowered.get(layer.input, 0) + residual - lowered.get(made, 0)).astype(np.float32)


def _grid(limits: Range, target: str) -> tuple[Any, Any]:
    """The scale and the zero point."""
    low, high = limits
    if target == "tensorrt":
        return half_exact(max(-low, high) / LEVELS), np.int8(0)
    scale = np.float32((high - low) / 255)
    return scale, np.uint8(round(-low / scale))


class _Writer:
    def __init__(self, network: Network) -> None:
        self.model = onnx.ModelProto()
        self.model.CopyFrom(network.model)
        self.nodes: list[onnx.NodeProto] = []

    def constant(self, name: str, value: Any) -> str:
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def dequantised(self, name: str, steps: Any, scale: Any) -> str:
        """A constant that is stored as integers, with a scale per output channel."""
        parts = {"steps": steps, "scale": scale, "zero": np.zeros(len(scale), steps.dtype)}
        inputs = [self.constant(f"{name}/{part}", value) for part, value in parts.items()]
        return self._node("DequantizeLinear", inputs, name, onnx.TensorProto.FLOAT, steps.shape, axis=0)

    def pair(self, tensor: str, source: str, shape: list[int], scale: Any, zero: Any) -> str:
        """`source` is the tensor itself or, if Q stands for the ReLU that made it, that ReLU's input."""
        grid = [self.constant(f"{tensor}/scale", scale), self.constant(f"{tensor}/zero", zero)]
        kind, suffix = helper.np_dtype_to_tensor_dtype(zero.dtype), "" if source == tensor else RELU_MARK
        steps = self._node("QuantizeLinear", [source, *grid], f"{tensor}/steps{suffix}", kind, shape)
        return self._node("DequantizeLinear", [steps, *grid], f"{tensor}/rounded", onnx.TensorProto.FLOAT, shape)

    def _node(self, op: str, inputs: list[str], output: str, kind: int, shape: Any, **settings: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [output], output, **settings))
        self.model.graph.value_info.append(helper.make_tensor_value_info(output, kind, shape))
        return output


def with_layers(
    network: Network,
    layers: Mapping[str, Layer],
    rounded: Mapping[str, Rounded] | None = None,
    ranges: Mapping[str, Range] | None = None,
    target: str = "tensorrt",
) -> onnx.ModelProto:
    """The network with the weights of `layers`. Those in `rounded` are INT8, and need `ranges`."""
    rounded, ranges, writer = rounded or {}, ranges or {}, _Writer(network)
    chosen = [layers[name] for name in rounded]
    edges = _edges(network, chosen, target)
    grids = {tensor: _grid(ranges[network.origin(tensor)], target) for tensor, _ in edges}
    lowered = {}
    for tensor in _lowerable(network, chosen, edges) if target == "tensorrt" else ():
        grids[tensor] = half_exact(ranges[tensor][1] / 255), np.int8(0)
        lowered[tensor] = 128 * float(grids[tensor][0])
    pairs: dict[str, str] = {}
    for node in writer.model.graph.node:
        if (name := node.output[0]) in lowered:
            pairs[name] = writer.pair(name, node.input[0], network.shapes[name], *grids[name])
            continue
        for slot, tensor in enumerate(node.input):
            if (tensor, name) in edges:
                if tensor not in pairs:
                    pairs[tensor] = writer.pair(tensor, tensor, network.shapes[tensor], *grids[tensor])
                node.input[slot] = pairs[tensor]
        if name in rounded:
            weights = rounded[name]
            node.input.append(writer.dequantised(f"{name}/weight", weights.steps, weights.scale))
            if target == "cpu":
                scale = weights.scale * grids[layers[name].input][0]
                steps = np.rint(weights.bias.astype(float) / scale).clip(-(2**30), 2**30).astype(np.int32)
                node.input.append(writer.dequantised(f"{name}/bias", steps, scale))
            else:
                node.input.append(writer.constant(f"{name}/bias", _bias(network, layers[name], weights, lowered)))
        elif name in layers:
            node.input.append(writer.constant(f"{name}/weight", layers[name].weight))
            node.input.append(writer.constant(f"{name}/bias", layers[name].bias))
        writer.nodes.append(node)
    graph = writer.model.graph
    replace_all(graph.node, writer.nodes)
    replace_all(graph.value_info, [value for value in graph.value_info if value.name not in lowered])
    return writer.model
