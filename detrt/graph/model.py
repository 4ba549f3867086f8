"""Reading an exported model, and small helpers for rewriting its graph."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx

from detrt.core.files import require_file
from detrt.core.manifest import Manifest
from detrt.core.operators import DOMAIN
from detrt.graph import integrity

TensorType = tuple[int, list[int]]  # element type, shape

QDQ = {"QuantizeLinear", "DequantizeLinear"}
RELU_MARK = "/relu"  # ends the output's name of a Q whose saturation at -128 stands for a ReLU


def load_model(path: Path) -> tuple[onnx.ModelProto, Manifest]:
    require_file(path)
    model, unsealed = integrity.parse(path)
    manifest = manifest_of(model, path)
    integrity.require_self_contained(model, path)
    if unsealed:
        integrity.require_well_formed(unsealed, path)
    integrity.require_match(model, manifest, path)
    return model, manifest


def manifest_of(model: onnx.ModelProto, path: Path = Path("model.onnx")) -> Manifest:
    return Manifest.from_metadata({entry.key: entry.value for entry in model.metadata_props}, path)


def tensor_types(graph: onnx.GraphProto) -> dict[str, TensorType]:
    types = {tensor.name: (tensor.data_type, list(tensor.dims)) for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        types[value.name] = tensor.elem_type, [dim.dim_value for dim in tensor.shape.dim]
    return types


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def detection_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in model.graph.node if node.domain == DOMAIN]


def upstream(graph: onnx.GraphProto, tensors: Iterable[str]) -> set[str]:
    """These tensors, and all that they are computed from."""
    found = set(tensors)
    for node in reversed(graph.node):
        if found.intersection(node.output):
            found.update(node.input)
    return found


def replace_all(field: Any, items: list[Any]) -> None:
    """Replaces the contents of a repeated protobuf field."""
    del field[:]
    field.extend(items)


def drop_unused_weights(graph: onnx.GraphProto) -> None:
    used = {name for node in graph.node for name in node.input}
    replace_all(graph.initializer, [tensor for tensor in graph.initializer if tensor.name in used])


def with_manifest(model: onnx.ModelProto, manifest: Manifest) -> onnx.ModelProto:
    onnx.helper.set_model_props(model, manifest.to_metadata())
    return model
