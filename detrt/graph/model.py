"""Reads an exported model, its manifest, and the types and attributes in its graph."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from detrt.core.files import require_file
from detrt.core.manifest import Manifest
from detrt.core.operators import DOMAIN
from detrt.graph import integrity

QDQ = {"QuantizeLinear", "DequantizeLinear"}
RELU_MARK = "/relu"  # ends the output's name of a Q whose saturation at -128 stands for a ReLU

# Permutations for Transpose, between [B, C, H, W] and [B, H, W, C].
TO_CHANNELS_LAST = [0, 2, 3, 1]
TO_CHANNELS_FIRST = [0, 3, 1, 2]


class TensorType(NamedTuple):
    element_type: int  # such as onnx.TensorProto.FLOAT
    shape: list[int]


def load_model(path: Path) -> tuple[onnx.ModelProto, Manifest]:
    """Reads a file that detrt exported. It refuses one that is damaged or that refers to anything outside itself."""
    require_file(path)
    model, unsealed_bytes = integrity.parse(path)
    manifest = manifest_of(model, path)
    integrity.require_self_contained(model, path)
    if unsealed_bytes:
        integrity.require_well_formed(unsealed_bytes, path)
    integrity.require_match(model, manifest, path)
    return model, manifest


def manifest_of(model: onnx.ModelProto, path: Path = Path("model.onnx")) -> Manifest:
    """The manifest in the model's metadata. `path` names the model in errors."""
    return Manifest.from_metadata({entry.key: entry.value for entry in model.metadata_props}, path)


def with_manifest(model: onnx.ModelProto, manifest: Manifest) -> onnx.ModelProto:
    """Makes `manifest` the metadata of `model`, and returns that model."""
    onnx.helper.set_model_props(model, manifest.to_metadata())
    return model


def tensor_types(graph: onnx.GraphProto) -> dict[str, TensorType]:
    """The types that the graph records, by the tensor's name."""
    types = {tensor.name: TensorType(tensor.data_type, list(tensor.dims)) for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        types[value.name] = TensorType(tensor.elem_type, [dim.dim_value for dim in tensor.shape.dim])
    return types


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def detection_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The BatchedNMS and MultiLevelRoIAlign nodes."""
    return [node for node in model.graph.node if node.domain == DOMAIN]


def replace_all(field: Any, items: list[Any]) -> None:
    """Replaces the contents of a repeated protobuf field."""
    del field[:]
    field.extend(items)


def remove_where(field: Any, unwanted: Callable[[Any], bool]) -> None:
    """Removes items from a repeated protobuf field, without copying the others."""
    for position in reversed(range(len(field))):
        if unwanted(field[position]):
            del field[position]


def drop_unused_weights(graph: onnx.GraphProto) -> None:
    used = {name for node in graph.node for name in node.input}
    remove_where(graph.initializer, lambda tensor: tensor.name not in used)
