"""From a loaded model to a folded, self-contained ONNX model."""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx
import torch
from torch import nn

from detrt import __version__
from detrt.core.canvas import Size
from detrt.core.errors import DetrtError, needs_extra
from detrt.core.manifest import INPUTS, Manifest
from detrt.core.operators import IR_VERSION, OPSET
from detrt.export.loaded import LoadedModel
from detrt.export.ops import OpaqueOperators
from detrt.export.tidying import tidy
from detrt.graph.functions import attach_functions
from detrt.graph.model import tensor_types

log = logging.getLogger(__name__)

MAX_TENSOR_ELEMENTS = 2**31 - 1


def trace(loaded: LoadedModel, canvas: Size, batch: int) -> tuple[onnx.ModelProto, Manifest]:
    """The graph, and the manifest that it is yet to be given."""
    log.info("Exporting on a %dx%d canvas.", *canvas)
    loaded.fit_to(canvas)
    module = loaded.fixed_shape(canvas, OpaqueOperators())
    manifest = loaded.manifest(canvas, batch, max_detections=0)  # which only the graph tells
    model = _to_onnx(module, canvas, batch, manifest.outputs)
    shapes = {name: shape for name, (_, shape) in tensor_types(model.graph).items()}
    largest = max(shapes.values(), key=math.prod)
    if math.prod(largest) > MAX_TENSOR_ELEMENTS:
        raise DetrtError(
            f"The model would hold a tensor of shape {largest}, past TensorRT's limit of 2^31 elements. "
            "Choose a smaller --batch or --size."
        )
    return model, replace(manifest, max_detections=shapes["scores"][1])


def _to_onnx(module: nn.Module, canvas: Size, batch: int, outputs: Sequence[str]) -> onnx.ModelProto:
    with needs_extra("export", "Exporting a model"):
        import onnxsim  # late, since the GPU benchmark uses the models without it

    image = torch.zeros(batch, canvas[1], canvas[0], 3, dtype=torch.uint8)
    size = torch.tensor([canvas] * batch, dtype=torch.int32)
    for chatty in ("torch.onnx", "onnxscript"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module.eval(),
            (image, size),
            input_names=INPUTS,
            output_names=outputs,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    _restore_lost_constants(program.model.graph)
    model = program.model_proto
    del program
    _drop_exporter_notes(model)
    model, _ = onnxsim.simplify(model, skipped_optimizers=["fuse_attention"])  # which only ONNX Runtime could read
    model = tidy(model)
    attach_functions(model)
    model.ir_version = IR_VERSION
    model.producer_name = "detrt"
    model.producer_version = __version__
    return model


def _restore_lost_constants(graph: Any) -> None:
    """ONNX Script names a Clip's new bounds after its input, and loses one pair if a tensor is clipped twice."""
    for node in graph:
        for value in node.inputs:
            if value and value.const_value is not None and not value.producer() and not value.is_initializer():
                graph.register_initializer(value)


def _drop_exporter_notes(model: onnx.ModelProto) -> None:
    """The notes hold stack traces with the user's paths, and need a newer IR version than we write."""
    graph = model.graph
    item: Any
    for item in (model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        item.ClearField("metadata_props")
        item.ClearField("doc_string")
