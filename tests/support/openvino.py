"""OpenVINO as the benchmarks run it."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType


def import_openvino() -> ModuleType:
    sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None  # it and NNCF would report usage
    return importlib.import_module("openvino")


def on_openvino(model: str | bytes) -> Callable[..., tuple]:
    core, settings = import_openvino().Core(), {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True).to_tuple()
