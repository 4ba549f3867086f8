"""Each CUDA kernel against the CPU's form of it. A test returns what it saw, or raises."""

import itertools

import numpy as np
import onnx.parser

from detrt.core.errors import DetrtError
from detrt.core.operators import DOMAIN, IR_VERSION, OPSET, BatchedNMS, MultiLevelRoIAlign
from detrt.cuda import on_arrays
from detrt.cuda.machine import open_driver
from detrt.doctor.tiny_model import define_operators
from detrt.runtime.cpu import backend as cpu
from detrt.runtime.cpu.session import open_session

_RESIZE_TOLERANCE = 2  # of 255
_ROI_ALIGN_TOLERANCES = {"float32": 1e-4, "float16": 4e-3}
_PACKED_LAYOUTS = {"float32": "HWC", "float16": "HWC8"}


def _on_cpu(op: BatchedNMS | MultiLevelRoIAlign, outputs: str, *inputs: np.ndarray) -> list[np.ndarray]:
    """Runs the operator's body in standard ONNX, as an exported file holds it. `outputs` lists their names."""
    feed = {f"in{index}": array.astype(np.float32) for index, array in enumerate(inputs)}
    declared = ", ".join(f"float{list(array.shape)} {name}" for name, array in feed.items())
    model = onnx.parser.parse_model(
        f'<ir_version: {IR_VERSION}, opset_import: ["": {OPSET}, "{DOMAIN}": 1]> one ({declared}) => ({outputs}) '
        f"{{ {outputs} = {DOMAIN}.{type(op).__name__} ({', '.join(feed)}) }}"
    )
    return list(open_session(define_operators(model, op)).run(None, feed))


def _difference(case: str, found: np.ndarray, expected: np.ndarray, limit: float) -> float:
    """The largest difference. One that is over `limit`, or NaN, is an error."""
    worst = float(np.abs(found.astype(float) - expected).max())
    if not worst <= limit:
        raise DetrtError(f"{case} differs from the CPU's by {worst:.3g}, and {limit:g} is allowed.")
    return worst


def _boxes(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Boxes on a 128x96 canvas and past its borders. Whole numbers, so no overlap depends on rounding."""
    corner = rng.integers(-8, 100, (*shape, 2))
    return np.concatenate([corner, corner + rng.integers(4, 60, (*shape, 2))], -1).astype(np.float32)


def resize() -> str:
    frame = np.random.default_rng(0).integers(0, 256, (217, 333, 3), np.uint8)
    canvas_width, canvas_height = 416, 288
    worst = 0.0
    for size, antialias in itertools.product([(100, 65), (400, 260)], (False, True)):
        width, height = size
        expected = np.zeros((canvas_height, canvas_width, 3))
        expected[:height, :width] = cpu.resize(frame, size, antialias)
        canvas, written_size = on_arrays.resize(open_driver(), frame, (canvas_width, canvas_height), size, antialias)
        _difference("The size", written_size, np.array(size), 0)
        case = f"A resize to {size}, antialias {antialias},"
        worst = max(worst, _difference(case, canvas, expected, _RESIZE_TOLERANCE))
    return f"plain and antialiased, up and down: within {worst:.0f} of 255"


def nms() -> str:
    rng = np.random.default_rng(0)
    op = BatchedNMS(iou_threshold=0.45, score_threshold=0.1, max_output=300)
    boxes = _boxes(rng, 2, 3, 200)
    scores = (rng.permutation(1200).reshape(2, 3, 200) / 1200).astype(np.float32)  # no two are equal
    expected = _on_cpu(op, "boxes, scores, groups, count", boxes, scores)
    for found, wanted in zip(on_arrays.nms(open_driver(), op, boxes, scores), expected, strict=True):
        _difference("NMS", found, wanted, 0)
    counts = expected[-1]
    return f"the same {counts.sum()} of {scores.size} boxes"


def roi_align() -> str:
    rng = np.random.default_rng(0)
    boxes = _boxes(rng, 2, 30)
    pyramid = [rng.normal(size=(2, 16, height, width)).astype(np.float16) for height, width in [(24, 32), (12, 16)]]
    operators = {
        "RoIAlign": MultiLevelRoIAlign(7, 7, 2, max_pooling=0, scales=(1 / 4, 1 / 8), min_areas=(0.0, 900.5)),
        "Max pooling": MultiLevelRoIAlign(4, 4, 0, max_pooling=1, scales=(1 / 4,), min_areas=(0.0,)),
    }
    worst = dict.fromkeys(_ROI_ALIGN_TOLERANCES, 0.0)
    for name, op in operators.items():
        levels = pyramid[: len(op.scales)]
        (expected,) = _on_cpu(op, "pooled", boxes, *levels)
        for dtype, tolerance in _ROI_ALIGN_TOLERANCES.items():
            features = [level.astype(dtype) for level in levels]
            for layout in _PACKED_LAYOUTS[dtype], "LINEAR":
                found = on_arrays.roi_align(open_driver(), op, boxes, features, layout)
                difference = _difference(f"{name} in {dtype} {layout}", found, expected, tolerance)
                worst[dtype] = max(worst[dtype], difference)
    return f"packed and planar: within {worst['float32']:.0e} in FP32 and {worst['float16']:.0e} in FP16"
