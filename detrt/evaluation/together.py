"""Runs several variants of a model as one graph, in which whatever they have in common is computed once a frame."""

import hashlib
from collections.abc import Iterable, Mapping

import onnx
from onnx import helper

from detrt.core.detections import Detections, Image
from detrt.core.manifest import INPUTS
from detrt.graph.model import manifest_of, replace_all
from detrt.runtime.cpu.backend import open_model, run_frames


def detect_together(models: Iterable[onnx.ModelProto], batches: Iterable[list[Image]]) -> list[list[Detections]]:
    """Each model's detections in each frame, on the CPU.

    The models must share a canvas and a resize rule. They are taken apart, so do not use them again.
    """
    merged = _MergedModel()
    outputs_by_model = []
    for model in models:
        manifest = manifest_of(model)
        new_names = merged.add(model)
        outputs_by_model.append([new_names[name] for name in manifest.outputs])
        del model  # frees its weights before the next one is made
    merged.set_outputs({name for outputs in outputs_by_model for name in outputs})
    session = open_model(merged.model, manifest, enable_mem_pattern=False)
    del merged

    found_by_model: list[list[Detections]] = [[] for _ in outputs_by_model]
    for frames in batches:
        results = run_frames(session, manifest, frames)
        for found, outputs in zip(found_by_model, outputs_by_model, strict=True):
            found.extend(results.detections(outputs))
    return found_by_model


def _digest(message: onnx.TensorProto | onnx.NodeProto) -> str:
    return hashlib.sha1(message.SerializeToString()).hexdigest()


class _MergedModel:
    """Several graphs as one. Each tensor is named by a digest of how it is computed, so equal ones become one."""

    def __init__(self) -> None:
        self.model = onnx.ModelProto()
        self._digests: set[str] = set()  # of its constants and nodes

    def add(self, model: onnx.ModelProto) -> dict[str, str]:
        """Adds the parts of `model` that are new, and returns the new name of each of its tensors."""
        graph = model.graph
        self.model.ir_version = model.ir_version
        replace_all(self.model.graph.input, list(graph.input))
        new_names = {name: name for name in (*INPUTS, "")}  # "" is an optional input that is left out
        types = {value.name: value.type for value in (*graph.value_info, *graph.output)}
        for tensor in graph.initializer:
            self._add_constant(tensor, new_names)
        for node in graph.node:
            self._add_node(node, new_names, types)

        functions = {function.name for function in self.model.functions}
        self.model.functions.extend(function for function in model.functions if function.name not in functions)
        domains = {opset.domain for opset in self.model.opset_import}
        self.model.opset_import.extend(opset for opset in model.opset_import if opset.domain not in domains)
        return new_names

    def set_outputs(self, tensors: set[str]) -> None:
        graph = self.model.graph
        graph.output.extend(value for value in graph.value_info if value.name in tensors)

    def _add_constant(self, tensor: onnx.TensorProto, new_names: dict[str, str]) -> None:
        old_name = tensor.name
        tensor.ClearField("name")
        tensor.name = _digest(tensor)
        new_names[old_name] = tensor.name
        if tensor.name not in self._digests:
            self._digests.add(tensor.name)
            self.model.graph.initializer.append(tensor)

    def _add_node(self, node: onnx.NodeProto, new_names: dict[str, str], types: Mapping[str, onnx.TypeProto]) -> None:
        old_outputs = list(node.output)
        node.input[:] = [new_names[name] for name in node.input]
        node.output[:] = [""] * len(old_outputs)
        node.ClearField("name")
        node.name = _digest(node)
        for slot, name in enumerate(old_outputs):
            node.output[slot] = new_names.setdefault(name, f"{node.name}/{slot}")
        if node.name in self._digests:
            return
        self._digests.add(node.name)
        self.model.graph.node.append(node)
        for name in old_outputs:
            if name in types:
                self.model.graph.value_info.append(helper.make_value_info(new_names[name], types[name]))
