"""Turns the two detection operators into the nodes by which TensorRT's parser finds our plugins."""

import onnx
from onnx import helper

from detrt.engines.plugins import PLUGIN_NAMESPACE, PLUGINS, field_values, plugin_name
from detrt.graph.lowering import operator_of
from detrt.graph.model import detection_nodes, replace_all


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
