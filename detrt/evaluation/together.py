"""Runs several variants of a model as one graph, in which whatever they have in common is computed once a frame."""

import hashlib
from collections.abc import Iterable

import onnx
from onnx import helper

from detrt.core.detections import Detections, Image
from detrt.core.manifest import INPUTS
from detrt.graph.model import manifest_of, replace_all
from detrt.runtime.cpu.backend import paint_canvas, unpack_canvas
from detrt.runtime.cpu.rewrites import speed_up
from detrt.runtime.cpu.session import open_session, settings_for


def _digest(message: onnx.TensorProto | onnx.NodeProto) -> str:
    return hashlib.sha1(message.SerializeToString()).hexdigest()


def _absorb(merged: onnx.ModelProto, model: onnx.ModelProto, known: set[str]) -> list[str]:
    """Names each tensor after how it is computed, and adds those that are new. Returns the outputs' names."""
    graph, names = model.graph, {name: name for name in (*INPUTS, "")}
    types = {value.name: value.type for value in (*graph.value_info, *graph.output)}
    for tensor in graph.initializer:
        name = tensor.name
        tensor.ClearField("name")
        tensor.name = names[name] = _digest(tensor)
        if tensor.name not in known:
            merged.graph.initializer.append(tensor)
            known.add(tensor.name)
    for node in graph.node:
        outputs = list(node.output)
        replace_all(node.input, [names[name] for name in node.input])
        replace_all(node.output, [""] * len(outputs))
        node.ClearField("name")
        node.name = _digest(node)
        replace_all(node.output, [names.setdefault(name, f"{node.name}/{i}") for i, name in enumerate(outputs)])
        if node.name not in known:
            merged.graph.node.append(node)
            merged.graph.value_info.extend(helper.make_value_info(names[n], types[n]) for n in outputs if n in types)
            known.add(node.name)
    merged.functions.extend(each for each in model.functions if each.name not in {f.name for f in merged.functions})
    domains = {opset.domain for opset in merged.opset_import}
    merged.opset_import.extend(opset for opset in model.opset_import if opset.domain not in domains)
    return [names[name] for name in manifest_of(model).outputs]


def detect_together(models: Iterable[onnx.ModelProto], batches: Iterable[list[Image]]) -> list[list[Detections]]:
    """Each model's detections in each frame, on the CPU. They share a canvas and a resize rule, and are used up."""
    merged, known, outputs = onnx.ModelProto(), set[str](), []
    for model in models:
        manifest, merged.ir_version = manifest_of(model), model.ir_version
        replace_all(merged.graph.input, list(model.graph.input))
        outputs.append(_absorb(merged, model, known))
        del model
    wanted = list(dict.fromkeys(name for names in outputs for name in names))
    merged.graph.output.extend(value for value in merged.graph.value_info if value.name in wanted)
    session = open_session(speed_up(merged), settings_for(manifest.quantization), enable_mem_pattern=False)
    del merged
    found: list[list[Detections]] = [[] for _ in outputs]
    for frames in batches:
        inputs = paint_canvas(manifest, frames)
        results = dict(zip(wanted, session.run(wanted, inputs), strict=True))
        for each, names in zip(found, outputs, strict=True):
            each += unpack_canvas(manifest, [results[name] for name in names], inputs, frames)
    return found
