"""Replaces the two detection operators with standard ones that TensorRT can build."""

from collections.abc import Sequence
from dataclasses import fields

import numpy as np
import onnx
import onnx.inliner

from detrt.core.errors import DetrtError
from detrt.core.manifest import OUTPUTS
from detrt.core.operators import DOMAIN, BatchedNMS, MultiLevelRoIAlign
from detrt.graph import half
from detrt.graph.functions import attach_own_function
from detrt.graph.model import attributes, detection_nodes, remove_where, tensor_types
from detrt.graph.plugin_free.nms import nms_graph
from detrt.graph.plugin_free.roi_align import MAX_GATHERED, roi_align_graph
from detrt.graph.writer import NodeWriter


def operator_of(node: onnx.NodeProto) -> BatchedNMS | MultiLevelRoIAlign:
    """The operator of a detection node, with the node's settings."""
    settings = attributes(node)
    for operator in (BatchedNMS, MultiLevelRoIAlign):
        if node.op_type == operator.__name__ and settings.keys() == {field.name for field in fields(operator)}:
            return operator(**settings)
    raise DetrtError(f"The model has a {node.op_type} node that this detrt does not know. Upgrade detrt.")


def to_standard_operators(model: onnx.ModelProto, max_gathered: int = MAX_GATHERED) -> onnx.ModelProto:
    """Gives each detection node a body made for its shapes, and inlines it. Do not use `model` again."""
    types = tensor_types(model.graph)
    del model.functions[:]
    settled_flags = []
    for node in detection_nodes(model):
        op = operator_of(node)
        inputs = [types[name] for name in node.input]
        if isinstance(op, BatchedNMS):
            attach_own_function(model, node, nms_graph(op, inputs))
            settled = f"{node.output[0]}_settled"
            node.output.append(settled)
            settled_flags.append(settled)
        else:
            function = attach_own_function(model, node, roi_align_graph(op, inputs, max_gathered))
            if half.TRUNK_MARK in node.name:
                feature_maps = set(function.input[1:])
                half.mark_downstream(function.node, feature_maps)
    if settled_flags:
        _mark_unsettled(model.graph, settled_flags)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    remove_where(model.opset_import, lambda opset: opset.domain == DOMAIN)
    return model


def _mark_unsettled(graph: onnx.GraphProto, settled_flags: Sequence[str]) -> None:
    """Where an NMS ran out of passes, the model's `count` becomes -1 - count."""
    count = graph.output[OUTPUTS.index("count")].name
    unmarked = f"{count}_unmarked"
    for node in graph.node:
        node.input[:] = [unmarked if name == count else name for name in node.input]
        node.output[:] = [unmarked if name == count else name for name in node.output]
    writer = NodeWriter(graph, "settled")
    all_settled = settled_flags[0]
    for settled in settled_flags[1:]:
        all_settled = writer.add("And", all_settled, settled)
    marked = writer.add("Sub", writer.constant("minus_one", np.int32(-1)), unmarked)
    writer.add("Where", all_settled, unmarked, marked)
    writer.rename_outputs(count)
    graph.node.extend(writer.nodes)
