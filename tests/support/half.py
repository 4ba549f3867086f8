"""FP16 on the CPU. ONNX Runtime computes it in FP32, so each result is rounded by a pair of casts."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from detrt.core.matching import ENGINE, compare
from detrt.graph import half
from detrt.graph.model import load_model
from detrt.graph.writer import NodeWriter
from detrt.runtime.backend import detect_each
from detrt.runtime.cpu.backend import CpuBackend, paint_canvas
from detrt.runtime.cpu.session import open_session


def half_tensors(model: onnx.ModelProto) -> list[str]:
    return [value.name for value in model.graph.value_info if value.type.tensor_type.elem_type == TensorProto.FLOAT16]


def simulate_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """Every weight and tensor that an engine holds in FP16 is rounded to it, and overflows as it would."""
    half.mark_trunk(model)
    half.convert_trunk(model)
    rounded = set(half_tensors(model))
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    writer = NodeWriter(model.graph)
    for node in model.graph.node:
        writer.keep(node)
        if node.op_type == "Cast" and node.attribute[0].i == TensorProto.FLOAT16:
            node.attribute[0].i = TensorProto.FLOAT
        name = node.output[0]
        if name in rounded:
            node.name = node.output[0] = f"{name}_exact"
            as_half = writer.add("Cast", node.output[0], output=f"{name}_rounded", to=TensorProto.FLOAT16)
            writer.add("Cast", as_half, output=name, to=TensorProto.FLOAT)
    writer.finish()
    del model.graph.value_info[:]
    return model


def largest_half_values(path, frames):
    """The largest magnitude that each tensor of FP16 must hold, on one batch."""
    converted, _ = load_model(path)
    half.mark_trunk(converted)
    half.convert_trunk(converted)
    names = {name.removesuffix("_as_float16") for name in half_tensors(converted)}
    model, manifest = load_model(path)
    model.graph.output.extend(value for value in model.graph.value_info if value.name in names)
    values = open_session(model.SerializeToString()).run(None, paint_canvas(manifest, frames))
    return {output.name: np.abs(value).max() for output, value in zip(model.graph.output, values, strict=True)}


def agreement_in_half(path, frames, folder, min_score=ENGINE["fp16"].min_score):
    """The engine's check, of the model with every FP16 tensor rounded, against the model."""
    model, manifest = load_model(path)
    onnx.save(simulate_half(model), folder / "rounded.onnx")
    sides = (detect_each(CpuBackend(file, as_is=True), frames) for file in (path, folder / "rounded.onnx"))
    return compare(zip(*sides, strict=True), replace(ENGINE["fp16"], min_score=min_score), manifest.max_detections)
