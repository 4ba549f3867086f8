"""An exported graph as calibration sees it: weighted layers, their cost, and the blocks that they form."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from numpy.typing import NDArray

from detrt.core.manifest import OUTPUTS, PANOPTIC_OUTPUTS
from detrt.graph.half import before_weights
from detrt.graph.index import GraphIndex
from detrt.graph.model import attributes, drop_unused_weights, replace_all

Floats = NDArray[np.float32]

# Shares of all multiply-adds.
MIN_GEMM_BLOCK = 0.005  # below this, quantising around matrix products costs more than it saves
MAX_BLOCK = 0.1


@dataclass(frozen=True, eq=False)
class Layer:
    """A Conv or a Gemm with its weights. The name of its output identifies it."""

    input: str
    output: str
    weight: Floats  # [out, in / groups, ...]
    bias: Floats  # [out]
    groups: int
    macs: int  # multiply-adds, for a whole batch
    padded: bool = False

    @property
    def is_conv(self) -> bool:
        return self.weight.ndim > 2

    def per_input(self, values: Floats) -> Floats:
        """Shapes one value per input channel, so that they can multiply the weights."""
        rows = values.reshape(self.groups, -1).repeat(len(self.weight) // self.groups, 0)
        return rows.reshape(rows.shape + (1,) * (self.weight.ndim - 2))

    def per_output(self, values: Floats) -> Floats:
        """Shapes one value per output channel, so that they can multiply the weights."""
        return values.reshape((-1,) + (1,) * (self.weight.ndim - 1))


@dataclass(frozen=True, eq=False)
class Block:
    """Layers that are INT8 together or not at all: a residual block, or part of a plain chain."""

    name: str
    layers: list[Layer]
    share: float  # of the multiply-adds


def multiply_adds(node: onnx.NodeProto, shapes: Mapping[str, list[int]]) -> int:
    if node.op_type == "Conv":
        per_output_value = math.prod(shapes[node.input[1]][1:])
    elif node.op_type in ("Gemm", "MatMul"):
        per_output_value = shapes[node.input[0]][-1]
    else:
        return 0
    return math.prod(shapes[node.output[0]]) * per_output_value


def selects_values(node: onnx.NodeProto) -> bool:
    """Whether each value of its output is a value of its input, from the same channel."""
    if node.op_type == "Resize":
        return attributes(node).get("mode", b"nearest") == b"nearest"
    return node.op_type == "MaxPool"


class Network(GraphIndex):
    """A graph whose layers' weights are held apart from it, so that it can be written again with other weights.

    `model` is the graph without those weights, and `placement.with_layers` puts them back.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        """Takes the layers' weights out of `model`. Layers that shared theirs can then be rounded apart."""
        original = GraphIndex(model.graph)
        quantisable = _quantisable_tensors(model, original)
        self.macs = sum(multiply_adds(node, original.shapes) for node in model.graph.node)
        self.layers: dict[str, Layer] = {}  # by output, in the graph's order
        for node in model.graph.node:
            if layer := _detach_weights(node, original):
                self.layers[layer.output] = layer
        drop_unused_weights(model.graph)
        self.model = onnx.load_model_from_string(model.SerializeToString())  # protobuf frees nothing in place
        super().__init__(self.model.graph)
        self.blocks = self._blocks(layer for layer in self.layers.values() if layer.output in quantisable)

    @property
    def block_layers(self) -> list[Layer]:
        """The layers that can be INT8."""
        return [layer for block in self.blocks for layer in block.layers]

    def after_relu(self, tensor: str) -> str:
        """The output of the ReLU that alone consumes `tensor`, or else `tensor` itself."""
        relu = self.sole_consumer(tensor, "Relu")
        return relu.output[0] if relu else tensor

    def origin(self, tensor: str) -> str:
        """The tensor whose values this one only selects or repeats. The two share a scale."""
        node = self.producer.get(tensor)
        if node and selects_values(node):
            return self.origin(node.input[0])
        return tensor

    def residual_add(self, layer: Layer) -> onnx.NodeProto | None:
        """The addition that is fused into this convolution. Where two convolutions are added, the first has it."""
        add = self.sole_consumer(layer.output, "Add")
        if not layer.is_conv or add is None:
            return None
        adds_activations = all(name in self.producer for name in add.input)
        if not adds_activations or self.shapes[add.input[0]] != self.shapes[add.input[1]]:
            return None
        first = next(name for name in add.input if name in self.layers and self.sole_consumer(name))
        return add if first == layer.output else None

    def _blocks(self, layers: Iterable[Layer]) -> list[Block]:
        by_next_fork: dict[str, list[Layer]] = defaultdict(list)
        for layer in layers:
            by_next_fork[self._next_fork(layer.output)].append(layer)
        blocks = []
        for chain in by_next_fork.values():
            for members in _cut(chain, MAX_BLOCK * self.macs):
                share = sum(layer.macs for layer in members) / self.macs
                if members[0].is_conv or share >= MIN_GEMM_BLOCK:
                    blocks.append(Block(self._block_name(members), members, share))
        return blocks

    def _next_fork(self, tensor: str) -> str:
        """The first tensor from this one on that has several consumers, or none. A residual block ends in one."""
        while consumer := self.sole_consumer(tensor):
            tensor = consumer.output[0]
        return tensor

    def _block_name(self, members: list[Layer]) -> str:
        """Such as "layers 2-5 (256x200x272)": the layers' numbers, and the shape of the last one's output."""
        order = list(self.layers)
        first = order.index(members[0].output) + 1
        last = order.index(members[-1].output) + 1
        span = f"layer {first}" if first == last else f"layers {first}-{last}"
        shape = self.shapes[members[-1].output]
        if members[-1].is_conv:
            shape = shape[1:]  # without the batch
        return f"{span} ({'x'.join(map(str, shape))})"


def _cut(chain: Iterable[Layer], max_macs: float) -> Iterator[list[Layer]]:
    """Cuts a chain into runs of layers that each have at most `max_macs`, or else a single layer."""
    run: list[Layer] = []
    for layer in chain:
        if run and sum(member.macs for member in run) + layer.macs > max_macs:
            yield run
            run = []
        run.append(layer)
    yield run


def _quantisable_tensors(model: onnx.ModelProto, index: GraphIndex) -> set[str]:
    """All but those of the prediction heads and the mask head.

    The prediction heads cost next to nothing, and their rounding would go straight into the boxes. The masks stay
    in float because only boxes are judged.
    """
    masks = [output.name for output in model.graph.output if output.name in PANOPTIC_OUTPUTS]
    mask_head = index.upstream(masks) - index.upstream(OUTPUTS)
    return before_weights(model) - mask_head


def _detach_weights(node: onnx.NodeProto, index: GraphIndex) -> Layer | None:
    """If `node` is an ordinary Conv or Gemm, takes its weights and bias from its inputs, and returns them."""
    if node.op_type not in ("Conv", "Gemm"):
        return None
    macs = multiply_adds(node, index.shapes)
    settings = attributes(node)
    source, *parameters = (name for name in node.input if name)
    is_plain = settings.get("alpha", 1) == settings.get("beta", 1) == 1 and not settings.get("transA")
    has_constant_weights = all(name in index.constants for name in parameters)
    if not macs or not is_plain or not has_constant_weights or source in index.constants:
        return None

    weight = index.value(parameters[0])
    if node.op_type == "Gemm" and not settings.get("transB"):
        weight = np.ascontiguousarray(weight.T)
    bias = index.value(parameters[1]) if len(parameters) > 1 else np.zeros(len(weight), np.float32)
    if bias.shape != weight.shape[:1]:
        return None

    if node.op_type == "Gemm":
        replace_all(node.attribute, [onnx.helper.make_attribute("transB", 1)])
    del node.input[1:]
    padded = any(settings.get("pads", ())) or settings.get("auto_pad", b"").startswith(b"SAME")
    return Layer(source, node.output[0], weight, bias, settings.get("group", 1), macs, padded)
