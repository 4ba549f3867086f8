"""A two-stage detector of coloured squares, with weights set by rule, and scenes for it. It needs no PyTorch.

It has each kind of layer that matters: convolutions and matrix products that can be FP16 or INT8, both NMS stages
and RoIAlign on two levels. No score lies near another that competes with it, so rounding changes no choice.
"""

from dataclasses import asdict

import numpy as np
import onnx
import onnx.parser
from onnx import helper

from detrt.core.canvas import ResizeRule
from detrt.core.detections import Image
from detrt.core.manifest import Manifest
from detrt.core.operators import DOMAIN, IR_VERSION, OPSET, BatchedNMS, MultiLevelRoIAlign
from detrt.graph.functions import attach_functions
from detrt.graph.model import detection_nodes, with_manifest
from detrt.graph.writer import NodeWriter

LABELS = ("blue", "green", "red")
CELL = 32  # the side of a cell of the canvas, in pixels. Each holds one square
COLUMNS = 4
ROWS = 3
CELLS = COLUMNS * ROWS
CANVAS = (COLUMNS * CELL, ROWS * CELL)

_CHANNELS = 32  # of each feature map
_HIDDEN = 64  # channels of the box head
_POOLED = 2  # the side of RoIAlign's output
_PROPOSALS = 2 * CELLS
_DETECTIONS = 40
_SCORE_THRESHOLD = 0.2
# Each cell's anchors, by side and by the bias of their score. The first suppresses the second; the third is small.
_ANCHORS = {26: 0.0, 28: -1.0, 14: -2.0}

_GRAPH = f"""
<ir_version: {IR_VERSION}, opset_import: ["": {OPSET}, "{DOMAIN}": 1]>
squares (uint8[1, {CANVAS[1]}, {CANVAS[0]}, 3] image, int32[1, 2] size) => (
    float[1, {_DETECTIONS}, 4] boxes, float[1, {_DETECTIONS}] scores, int32[1, {_DETECTIONS}] classes, int32[1] count
) <
    float[1, {_PROPOSALS}, 4] proposals, float[1, {_PROPOSALS}] ranks, int32[1, {_PROPOSALS}] levels, int32[1] kept,
    float[1, {_PROPOSALS}, {_POOLED}, {_POOLED}, {_CHANNELS}] pooled
> {{
    pixels = Cast <to = 1> (image)
    planes = Transpose <perm = [0, 3, 1, 2]> (pixels)
    scaled = Div (planes, white)
    stem_sum = Conv <strides = [2, 2]> (scaled, stem_weight, stem_bias)
    stem = Relu (stem_sum)
    fine_sum = Conv <strides = [2, 2]> (stem, fine_weight, fine_bias)
    fine = Relu (fine_sum)
    coarse_sum = Conv <strides = [2, 2]> (fine, coarse_weight, coarse_bias)
    coarse = Relu (coarse_sum)

    anchor_logits = Conv <strides = [4, 4]> (coarse, anchor_weight, anchor_bias)
    anchor_row = Reshape (anchor_logits, one_group)
    objectness = Sigmoid (anchor_row)
    sides = Cast <to = 1> (size)
    limits = Concat <axis = 1> (sides, sides)
    clipped = Min (anchors, limits)
    proposals, ranks, levels, kept = {DOMAIN}.BatchedNMS (clipped, objectness)

    pooled = {DOMAIN}.MultiLevelRoIAlign (proposals, fine, coarse)
    rows = Reshape (pooled, per_proposal)
    hidden_sum = Gemm <transB = 1> (rows, hidden_weight, hidden_bias)
    hidden = Relu (hidden_sum)
    logits = Gemm <transB = 1> (hidden, class_weight, class_bias)
    chances = Sigmoid (logits)
    by_class = Transpose <perm = [1, 0]> (chances)
    class_scores = Reshape (by_class, per_class)
    class_boxes = Expand (proposals, boxes_per_class)
    boxes, scores, classes, count = {DOMAIN}.BatchedNMS (class_boxes, class_scores)
}}
"""
_SHAPES = {
    "one_group": (1, 1, -1),
    "per_proposal": (_PROPOSALS, -1),
    "per_class": (1, len(LABELS), _PROPOSALS),
    "boxes_per_class": (1, len(LABELS), _PROPOSALS, 4),
}
_OPERATORS = (
    BatchedNMS(iou_threshold=0.7, score_threshold=0.05, max_output=_PROPOSALS),
    MultiLevelRoIAlign(
        _POOLED, _POOLED, sampling_ratio=2, max_pooling=0, scales=(1 / 4, 1 / 8), min_areas=(0.0, 400.0)
    ),
    BatchedNMS(iou_threshold=0.5, score_threshold=_SCORE_THRESHOLD, max_output=_DETECTIONS),
)


def _averaging(outputs: int, inputs: int, places: int, rng: np.random.Generator) -> np.ndarray:
    """[outputs, inputs, places]. Channel c carries colour c % 3, and is an uneven mean of that colour's channels."""
    same_colour = np.arange(outputs)[:, None] % 3 == np.arange(inputs) % 3
    weights = same_colour[..., None] * rng.uniform(0.5, 1, (outputs, inputs, places))
    return weights / weights.sum((1, 2), keepdims=True)


def _anchors() -> np.ndarray:
    """[1, 1, anchors, 4], xyxy: a square of each side around the centre of each cell."""
    centres = CELL * np.array([(column + 0.5, row + 0.5) for row in range(ROWS) for column in range(COLUMNS)])
    by_side = [np.hstack([centres - side / 2, centres + side / 2]) for side in _ANCHORS]
    return np.vstack(by_side)[None, None]


def _weights() -> dict[str, np.ndarray]:
    """The graph's float constants."""
    rng = np.random.default_rng(0)
    weights: dict[str, np.ndarray] = {}
    for name, inputs in ("stem", 3), ("fine", _CHANNELS), ("coarse", _CHANNELS):
        weights[f"{name}_weight"] = _averaging(_CHANNELS, inputs, 4, rng).reshape(_CHANNELS, inputs, 2, 2)
        weights[f"{name}_bias"] = np.full(_CHANNELS, 0.01)
    return weights | {
        "white": np.array(255),
        "anchor_weight": np.full((len(_ANCHORS), _CHANNELS, 4, 4), 4 / (16 * _CHANNELS)),
        "anchor_bias": np.array(list(_ANCHORS.values())),
        "anchors": _anchors(),
        "hidden_weight": _averaging(_HIDDEN, _CHANNELS, _POOLED**2, rng).transpose(0, 2, 1).reshape(_HIDDEN, -1),
        "hidden_bias": np.zeros(_HIDDEN),
        "class_weight": 8 * _averaging(len(LABELS), _HIDDEN, 1, rng)[..., 0],
        "class_bias": np.full(len(LABELS), -4.0),
    }


def define_operators(model: onnx.ModelProto, *operators: BatchedNMS | MultiLevelRoIAlign) -> onnx.ModelProto:
    """Gives the detection nodes of `model` these settings, in order, and their bodies."""
    for node, op in zip(detection_nodes(model), operators, strict=True):
        node.attribute.extend(helper.make_attribute(name, value) for name, value in asdict(op).items())
    attach_functions(model)
    return model


def tiny_model() -> onnx.ModelProto:
    """The detector, as `detrt export` would write it."""
    model = onnx.parser.parse_model(_GRAPH)
    writer = NodeWriter(model.graph)
    for name, weights in _weights().items():
        writer.constant(name, weights.astype(np.float32))
    for name, shape in _SHAPES.items():
        writer.constant(name, np.array(shape, np.int64))
    for node in model.graph.node:
        node.name = node.output[0]
    model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    define_operators(model, *_OPERATORS)
    width, height = CANVAS
    manifest = Manifest(
        family="faster_rcnn",
        source="self-test",
        labels=LABELS,
        canvas=CANVAS,
        batch=1,
        resize=ResizeRule("torchvision", short_side=height, long_side=width),
        mean=(0, 0, 0),
        std=(1, 1, 1),
        max_detections=_DETECTIONS,
        score_threshold=_SCORE_THRESHOLD,
    )
    return with_manifest(model, manifest)


def scene(seed: int, zoom: int = 2) -> tuple[Image, list[int]]:
    """A frame with one square in each cell, and their classes row by row. The model gives each two boxes."""
    rng = np.random.default_rng(seed)
    width, height = CANVAS
    frame = np.full((height, width, 3), 10, np.uint8)
    classes = rng.integers(len(LABELS), size=CELLS).tolist()
    for cell, colour in enumerate(classes):
        top = CELL * (cell // COLUMNS)
        left = CELL * (cell % COLUMNS)
        frame[top + 1 : top + CELL - 1, left + 1 : left + CELL - 1, colour] = rng.integers(175, 256)
    return frame.repeat(zoom, 0).repeat(zoom, 1), classes
