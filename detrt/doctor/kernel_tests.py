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


def _on_cpu(op: BatchedNMS | MultiLevelRoIAlign, outputs: str, *inputs: np.ndarray) -> list[np.ndarray]:
    """The operator's body in standard ONNX, as an exported file holds it."""
    feed = {f"in{index}": array.astype(np.float32) for index, array in enumerate(inputs)}
    declared = ", ".join(f"float{list(array.shape)} {name}" for name, array in feed.items())
    model = onnx.parser.parse_model(
        f'<ir_version: {IR_VERSION}, opset_import: ["": {OPSET}, "{DOMAIN}": 1]> one ({declared}) => ({outputs}) '
        f"{{ {outputs} = {DOMAIN}.{type(op).__name__} ({', '.join(feed)}) }}"
    )
    return list(open_session(define_operators(model, op)).run(None, feed))


def _difference(case: str, found: np.ndarray, expected: np.ndarray, limit: float) -> float:
    worst = float(np.abs(found.astype(float) - expected).max())
    if not worst <= limit:
        raise DetrtError(f"{case} differs from the CPU's by {worst:.3g}, and {limit:g} is allowed.")
    return worst


def _boxes(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """On a 128x96 canvas and past its borders. Whole numbers, so that no overlap depends on rounding."""
    corner = rng.integers(-8, 100, (*shape, 2))
    return np.concatenate([corner, corner + rng.integers(4, 60, (*shape, 2))], -1).astype(np.float32)


def resize() -> str:
    frame, worst = np.random.default_rng(0).integers(0, 256, (217, 333, 3), np.uint8), 0.0
    for size, antialias in itertools.product([(100, 65), (400, 260)], (False, True)):
        expected = np.zeros((288, 416, 3))
        expected[: size[1], : size[0]] = cpu.resize(frame, size, antialias)
        canvas, written = on_arrays.resize(open_driver(), frame, (416, 288), size, antialias)
        _difference("The size", written, np.array(size), 0)
        worst = max(worst, _difference(f"A resize to {size}, antialias {antialias},", canvas, expected, 2))
    return f"plain and antialiased, up and down: within {worst:.0f} of 255"


def nms() -> str:
    rng, op = np.random.default_rng(0), BatchedNMS(0.45, 0.1, 300)
    boxes, scores = _boxes(rng, 2, 3, 200), (rng.permutation(1200).reshape(2, 3, 200) / 1200).astype(np.float32)
    expected = _on_cpu(op, "boxes, scores, groups, count", boxes, scores)
    for found, wanted in zip(on_arrays.nms(open_driver(), op, boxes, scores), expected, strict=True):
        _difference("NMS", found, wanted, 0)
    return f"the same {expected[3].sum()} of {scores.size} boxes"


def roi_align() -> str:
    rng, worst = np.random.default_rng(0), dict[str, float]()
    boxes = _boxes(rng, 2, 30)
    pyramid = [rng.normal(size=(2, 16, 24 >> level, 32 >> level)).astype(np.float16) for level in range(2)]
    for op in (
        MultiLevelRoIAlign(7, 7, 2, 0, (1 / 4, 1 / 8), (0.0, 900.5)),
        MultiLevelRoIAlign(4, 4, 0, 1, (1 / 4,), (0.0,)),
    ):
        features = pyramid[: len(op.scales)]
        (expected,) = _on_cpu(op, "pooled", boxes, *features)
        for kind, packed, limit in ("float32", "HWC", 1e-4), ("float16", "HWC8", 4e-3):
            for layout in packed, "LINEAR":
                found = on_arrays.roi_align(open_driver(), op, boxes, [each.astype(kind) for each in features], layout)
                case = f"{'Max pooling' if op.max_pooling else 'RoIAlign'} in {kind} {layout}"
                worst[kind] = max(worst.get(kind, 0), _difference(case, found, expected, limit))
    return f"packed and planar: within {worst['float32']:.0e} in FP32 and {worst['float16']:.0e} in FP16"
