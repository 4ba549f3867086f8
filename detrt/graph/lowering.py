"""Replaces the two detection operators with standard ones that TensorRT can build."""

from collections.abc import Sequence
from dataclasses import fields

import numpy as np
import onnx
import onnx.inliner
import onnx.parser

from detrt.core.errors import DetrtError
from detrt.core.manifest import OUTPUTS
from detrt.core.operators import DOMAIN, OPSET, BatchedNMS, MultiLevelRoIAlign
from detrt.graph import half
from detrt.graph.model import attributes, detection_nodes, replace_all, tensor_types
from detrt.graph.plugin_free.nms import nms_graph
from detrt.graph.plugin_free.roi_align import MAX_GATHERED, roi_align_graph
from detrt.graph.writer import Writer


def operator_of(node: onnx.NodeProto) -> BatchedNMS | MultiLevelRoIAlign:
    settings = attributes(node)
    for kind in (BatchedNMS, MultiLevelRoIAlign):
        if node.op_type == kind.__name__ and settings.keys() == {field.name for field in fields(kind)}:
            return kind(**settings)
    raise DetrtError(f"The model has a {node.op_type} node that this detrt does not know. Upgrade detrt.")


def define(model: onnx.ModelProto, node: onnx.NodeProto, body: str) -> None:
    """Gives `node` a function of its own, from a graph in ONNX's text syntax."""
    function = onnx.parser.parse_function(f'<domain: "{DOMAIN}", opset_import: ["" : {OPSET}]>{body}')
    node.op_type = function.name = f"{function.name}_{len(model.functions)}"
    del node.attribute[:]
    model.functions.append(function)


def _mark_unsettled(graph: onnx.GraphProto, flags: Sequence[str]) -> None:
    """Where an NMS ran out of passes, the model's `count` becomes -1 - count."""
    count = graph.output[OUTPUTS.index("count")].name
    plain = f"{count}_unmarked"
    for node in graph.node:
        node.input[:] = [plain if name == count else name for name in node.input]
        node.output[:] = [plain if name == count else name for name in node.output]
    writer = Writer(graph, "settled")
    settled = flags[0]
    for flag in flags[1:]:
        settled = writer.step("And", settled, flag)
    marked = writer.step("Sub", writer.constant("minus_one", np.int32(-1)), plain)
    writer.step("Where", settled, plain, marked)
    writer.nodes[-1].output[0] = count
    graph.node.extend(writer.nodes)


def to_standard_operators(model: onnx.ModelProto, max_gathered: int = MAX_GATHERED) -> onnx.ModelProto:
    """Gives each node a body made for its shapes, and inlines it. `model` is used up."""
    types = tensor_types(model.graph)
    del model.functions[:]
    settled_flags = []
    for node in detection_nodes(model):
        op = operator_of(node)
        inputs = [types[name] for name in node.input]
        if isinstance(op, BatchedNMS):
            define(model, node, nms_graph(op, inputs))
            settled_flags.append(f"{node.output[0]}_settled")
            node.output.append(settled_flags[-1])
        else:
            define(model, node, roi_align_graph(op, inputs, max_gathered))
            if half.TRUNK_MARK in node.name:
                body = model.functions[-1]
                half.mark_readers(body.node, set(body.input[1:]))
    if settled_flags:
        _mark_unsettled(model.graph, settled_flags)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    replace_all(model.opset_import, [opset for opset in model.opset_import if opset.domain != DOMAIN])
    return model
