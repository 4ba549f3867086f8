"""Writes nodes and constants into an ONNX graph, and replaces nodes by rule."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from detrt.graph.index import GraphIndex
from detrt.graph.model import replace_all


class NodeWriter:
    """Builds a new list of nodes for a graph, from old nodes and new ones. `finish` puts it in the graph.

    Constants and types go into the graph at once. `prefix` starts the names of constants and of unnamed tensors.
    """

    def __init__(self, graph: onnx.GraphProto, prefix: str = "") -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._graph = graph
        self._prefix = f"{prefix}/" if prefix else ""
        self._constants = {tensor.name for tensor in graph.initializer}

    def keep(self, *nodes: onnx.NodeProto) -> None:
        self.nodes.extend(nodes)

    def add(self, op_type: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        """Adds a node, and returns the name of its output. The node has that name too."""
        output = output or f"{self._prefix}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [output], output, **attributes))
        return output

    def rename_outputs(self, *outputs: str) -> None:
        """Makes these the outputs of the last node."""
        self.nodes[-1].output[:] = outputs

    def constant(self, name: str, value: Any) -> str:
        """Adds a constant, unless the graph has one of that name, and returns its full name."""
        name = self._prefix + name
        if name not in self._constants:
            self._constants.add(name)
            self._graph.initializer.add().CopyFrom(numpy_helper.from_array(np.asarray(value), name))
        return name

    def shape(self, *sizes: int) -> str:
        """A constant that holds a shape."""
        return self.constant(str(sizes), np.array(sizes, np.int64))

    def reshape(self, tensor: str, *sizes: int) -> str:
        return self.add("Reshape", tensor, self.shape(*sizes))

    def declare(self, tensor: str, element_type: int, shape: Sequence[int]) -> None:
        """Records the type of a new tensor."""
        self._graph.value_info.append(helper.make_tensor_value_info(tensor, element_type, shape))

    def finish(self) -> None:
        replace_all(self._graph.node, self.nodes)


# A rule returns None to keep the node. Or it writes nodes that compute the same, and returns the last one's output.
Rule = Callable[[GraphIndex, NodeWriter, onnx.NodeProto], str | None]


def rewrite(model: onnx.ModelProto, *rules: Rule) -> None:
    """Applies each rule to every node, one rule after another. New nodes are named after their rule."""
    index = None
    for rule in rules:
        index = index or GraphIndex(model.graph)
        if _apply(rule, index):
            index = None  # it is out of date


def _apply(rule: Rule, index: GraphIndex) -> bool:
    """Returns whether the graph changed."""
    writer = NodeWriter(index.graph, rule.__name__)
    changed = False
    for node in index.graph.node:
        if rule(index, writer, node):
            writer.rename_outputs(node.output[0])
            changed = True
        else:
            writer.keep(node)
    if changed:
        writer.nodes = _without_orphans(writer.nodes, index)
        writer.finish()
    return changed


def _without_orphans(nodes: list[onnx.NodeProto], before: GraphIndex) -> list[onnx.NodeProto]:
    """Leaves out the nodes that have lost all their consumers, since ONNX Runtime would still run them."""
    needed = {output.name for output in before.graph.output}
    kept = []
    for node in reversed(nodes):
        is_orphan = needed.isdisjoint(node.output) and any(before.consumers(name) for name in node.output)
        if not is_orphan:
            kept.append(node)
            needed.update(node.input)
    return kept[::-1]
