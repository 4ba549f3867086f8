"""Looks things up in an ONNX graph: which nodes produce and consume a tensor, its type, and its value if constant."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from detrt.graph.model import tensor_types


class GraphIndex:
    """A graph's tensors, by name. It describes the graph as it was given, so make another after a change."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.types = tensor_types(graph)
        self.shapes = {name: tensor.shape for name, tensor in self.types.items()}
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.producer: dict[str, onnx.NodeProto] = {}  # in the order in which the tensors are computed
        self._consumers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._consumers[name].append(node)
            for name in node.output:
                self.producer[name] = node

    def value(self, constant: str) -> NDArray[Any]:
        return numpy_helper.to_array(self.constants[constant])

    def consumers(self, tensor: str) -> list[onnx.NodeProto]:
        """The nodes that have `tensor` as an input, in order. Those in the body of a loop do not count."""
        return self._consumers.get(tensor, [])

    def sole_consumer(self, tensor: str, op_type: str | None = None) -> onnx.NodeProto | None:
        """The node that consumes `tensor`, if there is exactly one and, given an `op_type`, it is of that type."""
        consumers = self.consumers(tensor)
        if len(consumers) == 1 and op_type in (None, consumers[0].op_type):
            return consumers[0]
        return None

    def chain(self, tensor: str, *op_types: str) -> list[onnx.NodeProto]:
        """The producer of `tensor`, the producer of that node's first input, and so on: one for each of `op_types`.

        It is empty if the nodes are not of those types.
        """
        nodes = []
        for op_type in op_types:
            node = self.producer.get(tensor)
            if node is None or node.op_type != op_type:
                return []
            nodes.append(node)
            tensor = node.input[0]
        return nodes

    def upstream(self, tensors: Iterable[str]) -> set[str]:
        """These tensors, and all that they are computed from."""
        found = set(tensors)
        for node in reversed(self.graph.node):
            if found.intersection(node.output):
                found.update(node.input)
        return found
