"""From a fixed-shape module to a folded, self-contained ONNX model."""

import logging
import warnings
from typing import Any

import onnx
import torch
from torch import nn

from detrt import __version__
from detrt.core.canvas import Size
from detrt.core.errors import needs_extra
from detrt.core.manifest import INPUTS, OUTPUTS, PANOPTIC_OUTPUTS
from detrt.core.operators import IR_VERSION, OPSET
from detrt.export.panoptic import PanopticDetr
from detrt.graph.functions import attach_functions


def trace(module: nn.Module, canvas: Size, batch: int) -> onnx.ModelProto:
    with needs_extra("export", "Exporting a model"):
        import onnxsim  # late, since the GPU benchmark uses the models without it

    image = torch.zeros(batch, canvas[1], canvas[0], 3, dtype=torch.uint8)
    size = torch.tensor([canvas] * batch, dtype=torch.int32)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module.eval(),
            (image, size),
            input_names=INPUTS,
            output_names=OUTPUTS + PANOPTIC_OUTPUTS * isinstance(module, PanopticDetr),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    model = program.model_proto
    del program
    _drop_exporter_notes(model)
    model, _ = onnxsim.simplify(model)
    attach_functions(model)
    model.ir_version = IR_VERSION
    model.producer_name, model.producer_version = "detrt", __version__
    return model


def _drop_exporter_notes(model: onnx.ModelProto) -> None:
    """They hold stack traces with the user's paths, and need a newer IR version than we write."""
    graph = model.graph
    item: Any
    for item in (model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        item.ClearField("metadata_props")
        item.ClearField("doc_string")
