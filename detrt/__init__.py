"""Faster R-CNN, DETR and the newer DETRs, from a PyTorch checkpoint to live detection on TensorRT.

`Detector` runs a model on frames and streams. Each function is one verb of the `detrt` command:

    export_onnx    a checkpoint, a name or a live model to a fixed-shape ONNX file
    calibrate      that file to INT8
    tune           the fastest variant within an accuracy budget
    distill        a small model that has learnt your footage from a large one
    build_engine   an ONNX file to a TensorRT engine
    evaluate       AP, tracking scores, or a comparison of two models
    bench          latency, throughput and energy
    inspect        a model's description, and pictures of its inner steps
    finetune       training on your own classes

Example:
    with detrt.Detector("detr-resnet-50") as detect:
        found = detect(cv2.imread("photo.jpg"))
    print(found.labels, found.xyxy)
"""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detrt.api.bench import bench
    from detrt.api.build import build_engine
    from detrt.api.calibrate import calibrate
    from detrt.api.detector import Detector
    from detrt.api.distill import distill
    from detrt.api.evaluate import evaluate
    from detrt.api.export import export_onnx
    from detrt.api.finetune import finetune
    from detrt.api.inspect import inspect
    from detrt.api.tune import tune
    from detrt.calibration.pipeline import Calibrated
    from detrt.core.detections import Detections
    from detrt.core.errors import DetrtError
    from detrt.core.manifest import Manifest
    from detrt.distillation.results import DistillResult
    from detrt.engines.sidecar import Sidecar
    from detrt.evaluation.results import BenchResult, EvaluateResult
    from detrt.export.pooling import RoIMaxPool
    from detrt.inspection.results import InspectResult
    from detrt.training.results import EpochResult
    from detrt.tuning.results import TuneResult
    from detrt.video.sources import Frame

__version__ = "0.1.0"
__all__ = [
    "BenchResult",
    "Calibrated",
    "Detections",
    "Detector",
    "DetrtError",
    "DistillResult",
    "EpochResult",
    "EvaluateResult",
    "Frame",
    "InspectResult",
    "Manifest",
    "RoIMaxPool",
    "Sidecar",
    "TuneResult",
    "bench",
    "build_engine",
    "calibrate",
    "distill",
    "evaluate",
    "export_onnx",
    "finetune",
    "inspect",
    "tune",
]

# ONNX Runtime reports usage to its maker unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_HOMES = {
    "BenchResult": "detrt.evaluation.results",
    "Calibrated": "detrt.calibration.pipeline",
    "Detections": "detrt.core.detections",
    "Detector": "detrt.api.detector",
    "DetrtError": "detrt.core.errors",
    "DistillResult": "detrt.distillation.results",
    "EpochResult": "detrt.training.results",
    "EvaluateResult": "detrt.evaluation.results",
    "Frame": "detrt.video.sources",
    "InspectResult": "detrt.inspection.results",
    "Manifest": "detrt.core.manifest",
    "RoIMaxPool": "detrt.export.pooling",
    "Sidecar": "detrt.engines.sidecar",
    "TuneResult": "detrt.tuning.results",
    "bench": "detrt.api.bench",
    "build_engine": "detrt.api.build",
    "calibrate": "detrt.api.calibrate",
    "distill": "detrt.api.distill",
    "evaluate": "detrt.api.evaluate",
    "export_onnx": "detrt.api.export",
    "finetune": "detrt.api.finetune",
    "inspect": "detrt.api.inspect",
    "tune": "detrt.api.tune",
}


def __dir__() -> list[str]:
    """`help` loads each of these, and RoIMaxPool needs PyTorch."""
    loadable = [name for name in __all__ if name != "RoIMaxPool" or find_spec("torch")]
    return [*loadable, "__all__", "__doc__", "__version__"]


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        """Each name is loaded on first use, so that importing detrt takes no time."""
        if name not in _HOMES:
            raise AttributeError(f"module 'detrt' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
