"""Replaces the two detection operators with what TensorRT can build: plugins, or standard operators."""

from collections.abc import Sequence
from dataclasses import fields

import numpy as np
import onnx
import onnx.inliner
import onnx.parser
from onnx import helper

from detrt.engines import half
from detrt.engines.graph import attributes, detection_nodes, replace_all, tensor_types
from detrt.engines.plugin_free.nms import nms_graph
from detrt.engines.plugin_free.roi_align import MAX_GATHERED, roi_align_graph
from detrt.engines.plugins import PLUGIN_NAMESPACE, PLUGINS, field_values, plugin_name
from detrt.engines.rewriting import Writer
from detrt.errors import DetrtError
from detrt.manifest import OUTPUTS
from detrt.operators import DOMAIN, OPSET, BatchedNMS, MultiLevelRoIAlign


def operator_of(node: onnx.NodeProto) -> BatchedNMS | MultiLevelRoIAlign:
    settings = attributes(node)
    for kind in (BatchedNMS, MultiLevelRoIAlign):
        if node.op_type == kind.__name__ and settings.keys() == {field.name for field in fields(kind)}:
            return kind(**settings)
    raise DetrtError(f"The model has a {node.op_type} node that this detrt does not know. Upgrade detrt.")


def to_plugins(model: onnx.ModelProto) -> dict[str, str]:
    """Rewrites `model` in place, and returns the names and versions of the plugins that it now needs."""
    for node in detection_nodes(model):
        op = operator_of(node)
        node.op_type = plugin_name(type(op))
        settings = {
            **field_values(type(op), op),
            "plugin_version": PLUGINS[node.op_type],
            "plugin_namespace": PLUGIN_NAMESPACE,
        }
        replace_all(node.attribute, [helper.make_attribute(*setting) for setting in settings.items()])
    del model.functions[:]
    return {node.op_type: PLUGINS[node.op_type] for node in detection_nodes(model)}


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
