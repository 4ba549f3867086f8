"""Replaces nodes of a graph, one at a time, by others that give the same tensor."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from detrt.graph.model import replace_all, tensor_types


class Writer:
    def __init__(self, graph: onnx.GraphProto, prefix: str) -> None:
        self._graph, self._prefix = graph, prefix
        self._makers = {name: node for node in graph.node for name in node.output}
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self.types, self.nodes, self.looked_at = tensor_types(graph), list[onnx.NodeProto](), set[str]()

    def traced(self, tensor: str, *kinds: str) -> list[onnx.NodeProto]:
        """The nodes that made it, back along their first inputs, if they are of these kinds. Else none."""
        nodes = []
        for kind in kinds:
            if (node := self._makers.get(tensor)) is None or node.op_type != kind:
                return []
            nodes.append(node)
            self.looked_at.add(tensor)
            tensor = node.input[0]
        return nodes

    def is_constant(self, tensor: str) -> bool:
        return tensor in self._constants

    def value(self, tensor: str) -> NDArray[Any]:
        return numpy_helper.to_array(self._constants[tensor])

    def constant(self, name: str, value: Any) -> str:
        if (name := f"{self._prefix}/{name}") not in self._constants:
            self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
            self._constants[name] = self._graph.initializer[-1]
        return name

    def step(self, op: str, *inputs: str, **settings: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [name := f"{self._prefix}/{len(self.nodes)}"], name, **settings))
        return name

    def shaped(self, tensor: str, *shape: int, op: str = "Reshape") -> str:
        return self.step(op, tensor, self.constant(str(shape), np.array(shape, np.int64)))


def rewrite(model: onnx.ModelProto, rule: Callable[[Writer, onnx.NodeProto], str | None]) -> None:
    """`rule` returns None to keep a node, or else its last step, which then takes the name of the node's output."""
    graph = model.graph
    writer = Writer(graph, rule.__name__)
    for node in graph.node:
        if rule(writer, node):
            writer.nodes[-1].output[0] = node.output[0]
        else:
            writer.nodes.append(node)
    kept, read = [], {output.name for output in graph.output}
    for node in reversed(writer.nodes):  # ONNX Runtime would run the traced nodes that nothing reads any more
        if read.intersection(node.output) or node.output[0] not in writer.looked_at:
            kept.append(node)
            read.update(node.input)
    replace_all(graph.node, kept[::-1])
