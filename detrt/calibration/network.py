"""An exported graph as calibration sees it: weighted layers, their cost, and the blocks that they form."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from detrt.core.manifest import OUTPUTS, PANOPTIC_OUTPUTS
from detrt.graph.half import before_weights
from detrt.graph.model import attributes, drop_unused_weights, replace_all, tensor_types, upstream

Floats = NDArray[np.float32]

# Shares of all multiply-adds. Below the first, quantising around matrix products costs more than it saves.
MIN_GEMM_BLOCK, MAX_BLOCK = 0.005, 0.1


@dataclass(frozen=True, eq=False)
class Layer:
    """A Conv or a Gemm. It is known by its output."""

    input: str
    output: str
    weight: Floats  # [out, in / groups, ...]
    bias: Floats  # [out]
    groups: int
    macs: int
    padded: bool = False

    @property
    def is_conv(self) -> bool:
        return self.weight.ndim > 2

    def per_input(self, values: Floats) -> Floats:
        """One value per input channel, shaped to multiply the weights."""
        rows = values.reshape(self.groups, -1).repeat(len(self.weight) // self.groups, 0)
        return rows.reshape(rows.shape + (1,) * (self.weight.ndim - 2))

    def per_output(self, values: Floats) -> Floats:
        return values.reshape((-1,) + (1,) * (self.weight.ndim - 1))


@dataclass(frozen=True, eq=False)
class Block:
    """Layers that are INT8 together or not at all: a residual block, or part of a plain chain."""

    name: str
    layers: list[Layer]
    share: float  # of the multiply-adds


def multiply_adds(node: onnx.NodeProto, shapes: dict[str, list[int]]) -> int:
    if node.op_type not in ("Conv", "Gemm", "MatMul"):
        return 0
    first, second = (shapes[name] for name in node.input[:2])
    return math.prod(shapes[node.output[0]]) * (math.prod(second[1:]) if node.op_type == "Conv" else first[-1])


class Network:
    def __init__(self, model: onnx.ModelProto) -> None:
        """Takes the layers' weights out of `model`. Layers that shared theirs can then be rounded apart."""
        graph = model.graph
        self.shapes = {name: shape for name, (_, shape) in tensor_types(graph).items()}
        self.layers: dict[str, Layer] = {}
        inner, constants = before_weights(model), {tensor.name: tensor for tensor in graph.initializer}
        if masks := [output.name for output in graph.output if output.name in PANOPTIC_OUTPUTS]:
            inner -= upstream(graph, masks) - upstream(graph, OUTPUTS)  # the gate judges boxes, so masks stay in float
        self.macs = 0
        for node in graph.node:
            if macs := multiply_adds(node, self.shapes):
                self.macs += macs
                if layer := _detach(node, constants, macs):
                    self.layers[layer.output] = layer
        drop_unused_weights(graph)
        self.model = onnx.load_model_from_string(model.SerializeToString())  # protobuf frees nothing in place
        self.nodes = list(self.model.graph.node)
        self.producer = {name: node for node in self.nodes for name in node.output}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.readers[name].append(node)
        # The prediction heads cost next to nothing, and their rounding would go straight into the boxes.
        self.blocks = self._blocks([layer for layer in self.layers.values() if layer.output in inner])

    def sole_reader(self, tensor: str, op_type: str | None = None) -> onnx.NodeProto | None:
        readers = self.readers[tensor]
        return readers[0] if len(readers) == 1 and op_type in (None, readers[0].op_type) else None

    def after_relu(self, tensor: str) -> str:
        relu = self.sole_reader(tensor, "Relu")
        return relu.output[0] if relu else tensor

    def origin(self, tensor: str) -> str:
        """The tensor whose values this one only selects or repeats. The two share a scale."""
        node = self.producer.get(tensor)
        return self.origin(node.input[0]) if node and selects(node) else tensor

    def residual_add(self, layer: Layer) -> onnx.NodeProto | None:
        """The addition that is fused into this convolution. Of two that meet in one, the first takes it."""
        add = self.sole_reader(layer.output, "Add") if layer.is_conv else None
        if add is None or any(name not in self.producer for name in add.input):
            return None
        if self.shapes[add.input[0]] != self.shapes[add.input[1]]:
            return None
        first = next(name for name in add.input if name in self.layers and self.sole_reader(name))
        return add if first == layer.output else None

    def _blocks(self, layers: list[Layer]) -> list[Block]:
        chains: dict[str, list[list[Layer]]] = {}  # by the first tensor after them that is read twice
        for layer in layers:
            end = layer.output
            while reader := self.sole_reader(end):
                end = reader.output[0]
            chain = chains.setdefault(end, [[]])
            if chain[-1] and sum(other.macs for other in [*chain[-1], layer]) > MAX_BLOCK * self.macs:
                chain.append([])
            chain[-1].append(layer)
        numbers = {name: number for number, name in enumerate(self.layers, 1)}
        blocks = []
        for members in (members for chain in chains.values() for members in chain):
            share = sum(layer.macs for layer in members) / self.macs
            if members[0].is_conv or share >= MIN_GEMM_BLOCK:
                first, last = numbers[members[0].output], numbers[members[-1].output]
                span = f"layer {first}" if first == last else f"layers {first}-{last}"
                shape = "x".join(map(str, self.shapes[members[-1].output][members[-1].is_conv :]))
                blocks.append(Block(f"{span} ({shape})", members, share))
        return blocks


def selects(node: onnx.NodeProto) -> bool:
    return node.op_type == "MaxPool" or (
        node.op_type == "Resize" and attributes(node).get("mode", b"nearest") == b"nearest"
    )


def _detach(node: onnx.NodeProto, constants: dict[str, onnx.TensorProto], macs: int) -> Layer | None:
    """Leaves the node with its data input alone, unless it is not an ordinary weighted layer."""
    settings, (data, *parameters) = attributes(node), filter(None, node.input)
    plain = settings.get("alpha", 1) == settings.get("beta", 1) == 1 and not settings.get("transA")
    if node.op_type == "MatMul" or not plain or data in constants or not constants.keys() >= set(parameters):
        return None
    weight, *rest = (numpy_helper.to_array(constants[name]) for name in parameters)
    if node.op_type == "Gemm" and not settings.get("transB"):
        weight = np.ascontiguousarray(weight.T)
    bias = rest[0] if rest else np.zeros(len(weight), np.float32)
    if bias.shape != weight.shape[:1]:
        return None
    if node.op_type == "Gemm":
        replace_all(node.attribute, [onnx.helper.make_attribute("transB", 1)])
    del node.input[1:]
    padded = any(settings.get("pads", ())) or settings.get("auto_pad", b"").startswith(b"SAME")
    return Layer(data, node.output[0], weight, bias, settings.get("group", 1), macs, padded)
