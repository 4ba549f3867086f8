"""Opens ONNX Runtime sessions, with the settings that suit the model and this CPU."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime
from onnx import numpy_helper

from detrt.core.manifest import Quantization
from detrt.core.operators import IR_VERSION, OPSET
from detrt.cuda.machine import is_jetson
from detrt.graph.integrity import GraphError

_MIN_LIFTED_VALUES = 1 << 14  # in a tensor
_LIFTED_TYPES = onnx.TensorProto.FLOAT, onnx.TensorProto.INT8, onnx.TensorProto.UINT8, onnx.TensorProto.INT64

# Entries of a session's configuration.
SIMULATED_INT8 = "disable_quant_qdq"  # Q and DQ round, and the layers between them run in float
_EXACT_INT8 = "x64quantprecision"  # for CPUs whose fast INT8 kernels saturate
_ALWAYS_ON = ("set_denormal_as_zero", "force_spinning_stop")  # the second frees idle cores


@contextmanager
def _as_graph_error(action: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise GraphError(
            f"ONNX Runtime {onnxruntime.__version__} cannot {action} the model",
            str(error),
            "If memory is short, close other programs. Else try another release of onnxruntime.",
        ) from error


class Session(onnxruntime.InferenceSession):
    """An ONNX Runtime session on the CPU, whose failures are DetrtErrors."""

    def __init__(self, model: str | bytes, options: onnxruntime.SessionOptions) -> None:
        slower = ["SkipLayerNormFusion"]  # than the two nodes that it replaces
        with _as_graph_error("load"):
            super().__init__(model, options, providers=["CPUExecutionProvider"], disabled_optimizers=slower)

    def run(self, outputs: Sequence[str] | None, inputs: Mapping[str, Any]) -> list[Any]:
        with _as_graph_error("run"):
            return super().run(outputs, inputs)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _lift_weights(model: onnx.ModelProto) -> dict[str, onnxruntime.OrtValue]:
    """Takes the large weights out of `model`, to be handed to ONNX Runtime as arrays.

    Serialising them, for ONNX Runtime to parse again, would take a second.
    """
    lifted = {}
    used = {name for node in model.graph.node for name in node.input}
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) >= _MIN_LIFTED_VALUES and tensor.data_type in _LIFTED_TYPES:
            if tensor.name in used:
                lifted[tensor.name] = onnxruntime.OrtValue.ortvalue_from_numpy(numpy_helper.to_array(tensor))
            tensor.CopyFrom(onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type))
            tensor.data_location = tensor.EXTERNAL
            tensor.external_data.add(key="location", value="memory")
    return lifted


def _make_weights_unsigned(graph: onnx.GraphProto) -> None:
    """Adds 128 to INT8 weights and their zero points, which selects kernels that cannot saturate.

    ONNX Runtime would do so itself, but fails on a tensor that two layers share.
    """
    with_zero_point = [node for node in graph.node if node.op_type == "DequantizeLinear" and len(node.input) == 3]
    dequantised = {name for node in with_zero_point for name in node.input}
    for tensor in graph.initializer:
        if tensor.data_type == tensor.INT8 and tensor.name in dequantised:
            unsigned = numpy_helper.to_array(tensor).astype(np.int16) + 128
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(unsigned, np.uint8), tensor.name))


def open_session(model: str | bytes | onnx.ModelProto, settings: Sequence[str] = (), **more: Any) -> Session:
    """Opens a model's path, bytes or graph. A graph loses its weights, so do not use it again.

    `settings` are the entries of the session's configuration to switch on, and `more` are its options.
    """
    options = _session_options(settings, more)
    if not isinstance(model, onnx.ModelProto):
        return Session(model, options)
    if _EXACT_INT8 in settings:
        _make_weights_unsigned(model.graph)
    lifted = _lift_weights(model)  # they must live until the session has copied them, as it opens
    if lifted:
        options.add_external_initializers(list(lifted), list(lifted.values()))
    return Session(model.SerializeToString(), options)


def _session_options(settings: Sequence[str], more: Mapping[str, Any]) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors reach us as exceptions
    # It would pin a thread to every core of the host, also to those that a Jetson's power mode has switched off.
    if usable_cores() < (os.cpu_count() or 0) or is_jetson():
        options.intra_op_num_threads = usable_cores()
    for setting in (*_ALWAYS_ON, *settings):
        options.add_session_config_entry(f"session.{setting}", "1")
    for name, value in more.items():
        setattr(options, name, value)
    return options


@cache
def _saturates() -> bool:
    """Whether the fast INT8 kernels sum in 16 bits here, as on x86 without VNNI."""
    probe = onnx.parser.parse_model(
        f'<ir_version: {IR_VERSION}, opset_import: ["": {OPSET}]> probe (uint8[4, 64] a) => (int32[4, 4] c) '
        f"<int8[64, 4] b = {{{', '.join(['127'] * 256)}}}> {{ c = MatMulInteger(a, b) }}"
    )
    (sums,) = open_session(probe.SerializeToString()).run(None, {"a": np.full((4, 64), 255, np.uint8)})
    exact = 64 * 255 * 127
    return bool((sums != exact).any())


def settings_for(quantization: Quantization | None) -> list[str]:
    """The entries to switch on in the session of a model that is quantised in this way."""
    if quantization is None:
        return []
    if quantization.target == "tensorrt":  # simulated in float: the CPU's integer kernels round elsewhere
        return [SIMULATED_INT8]
    return [_EXACT_INT8] if _saturates() else []
