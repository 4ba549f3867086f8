"""Where a DETR looks: the attention of its last encoder layer and its last decoder layer, as the mean of the heads."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detrt.core.detections import Detections, Image, rescale, size_of
from detrt.core.operators import BatchedNMS
from detrt.inspection.anatomy import Anatomy
from detrt.inspection.views import PANEL, WHOLE, Findings, Question, View, sheet

MAX_PANELS, MIN_PANELS = 100, 4  # near misses make up the number


def last_cross_attention(model: Anatomy) -> tuple[str, str]:
    """The tensor of its weights, and that of the encoder's result, which it reads."""
    weights = [node.output[0] for node in model.nodes("Softmax", "scores") if len(model.shapes[node.output[0]]) == 4]
    (product,) = model.readers(weights[-1:])
    return weights[-1], model.nearest("LayerNormalization", product.input[1]).output[0]


def follow_detr(model: Anatomy, question: Question) -> Findings:
    decoder, memory = last_cross_attention(model)
    encoder, (scores, order) = model.nodes("Softmax", memory)[-1].output[0], model.nodes("TopK", "scores")[0].output
    before_nms = [name for node in model.model.graph.node if node.op_type == BatchedNMS.__name__ for name in node.input]
    values, found, scaled = model.run(question.frame, [encoder, decoder, scores, order, *before_nms])
    canvas, frame = model.manifest.canvas, size_of(question.frame)
    stride = math.isqrt(math.prod(canvas) // values[decoder].shape[2])
    whole, panel = View(question, scaled, WHOLE), View(question, scaled, PANEL)

    def heat(view: View, weights: NDArray[Any]) -> Image:
        cells = weights.mean(0).reshape(-1, canvas[0] // stride)
        return view.heat(cells / cells.max(), stride)

    x1, y1, x2, y2 = question.box or found.xyxy[0].tolist()
    point = question.point or ((x1 + x2) / 2, (y1 + y2) / 2)
    column, row = (
        min(int(at * ours / side), ours - 1) // stride for at, ours, side in zip(point, scaled, frame, strict=True)
    )
    around = whole.cross(heat(whole, values[encoder][:, row * (canvas[0] // stride) + column]), point)

    shown = found[found.confidence >= question.conf]
    rows = list(range(min(max(len(shown), MIN_PANELS), len(found), MAX_PANELS)))
    if question.box:
        rows = list(dict.fromkeys([question.best_match(found)[0], *rows]))
    panels = []
    for index in rows:
        query = values[order][np.abs(values[scores] - found.confidence[index]).argmin()]  # NMS may have moved it up
        only = replace(found[index], segments=None)
        image = panel.detections(only, heat(panel, values[decoder][:, query]))
        panels.append(panel.titled(image, f"query {query}" + ", under --conf" * (index >= len(shown))))
    pictures = {
        "encoder-attention": whole.titled(around, f"what the encoder attends to from {point[0]:.0f}, {point[1]:.0f}"),
        "decoder-attention": sheet(panels),
        "detections": whole.titled(whole.detections(shown), f"{len(shown)} detections of {question.conf:g} or more"),
    }
    if not question.box:
        return Findings(pictures, {})
    width, height = np.subtract((x2, y2), (x1, y1)) * scaled / frame / stride
    size = f"it spans {width:.1f} by {height:.1f} cells of the encoder's grid"
    if not before_nms:
        return Findings(pictures, {"size": size, "queries": question.outcome(found)})
    boxes, by_class = (values[name] for name in before_nms)
    classes = by_class.argmax(0).astype(np.int32)
    queries = Detections(rescale(boxes[0], scaled, frame), by_class.max(0), classes, found.class_names)
    trail = {"size": size, "queries": question.outcome(queries), "detections, after NMS": question.outcome(found)}
    return Findings(pictures, trail)
