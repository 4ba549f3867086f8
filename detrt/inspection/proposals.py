"""A frame's way through a Faster R-CNN: anchors, objectness, proposals and detections."""

import numpy as np

from detrt.core.canvas import Size
from detrt.core.detections import Detections, Image, rescale, size_of
from detrt.core.matching import pairwise_iou
from detrt.core.operators import MASKED, BatchedNMS
from detrt.graph.model import attributes
from detrt.inspection.anatomy import Anatomy
from detrt.inspection.anchors import AnchorLevel, Floats, best_overlaps, levels_of
from detrt.inspection.views import PANEL, WHOLE, Findings, Question, View, sheet

BOXES_DRAWN = 200
MIN_DOT_SPACING = 6  # in pixels of the picture


def _sigmoid(logits: Floats) -> Floats:
    return (1 + np.tanh(logits / 2)) / 2


def _anchor_panel(view: View, level: AnchorLevel, around: Floats) -> Image:
    """The level's grid as dots if they can be told apart, and the anchors of the cell that is nearest to a box."""
    image, anchors = view.dimmed(), level.nearest(around)[0]
    if level.stride * view.gain[0] >= MIN_DOT_SPACING:
        centres = level.anchors[:, :, 0, :2].reshape(-1, 2)
        view.outline(image, np.tile(centres, 2), np.full(len(centres), 0.3))
    view.outline(image, anchors, np.full(len(anchors), 0.6))
    shapes = [f"{width:.0f}x{height:.0f}" for width, height in level.sides]
    listed = ", ".join(shapes) if len(shapes) <= 3 else f"{len(shapes)} anchors, {shapes[0]} to {shapes[-1]}"
    return view.titled(image, f"stride {level.stride}: {listed}")


def _objectness_panel(view: View, level: AnchorLevel, logits: Floats, scaled: Size) -> Image:
    cells = _sigmoid(logits).reshape(level.anchors.shape[:3]).max(2)
    peak = cells[: -(-scaled[1] // level.stride), : -(-scaled[0] // level.stride)].max()
    return view.titled(view.heat(cells, level.stride), f"stride {level.stride}: objectness up to {peak:.2f}")


def _boxes_picture(view: View, xyxy: Floats, logits: Floats, title: str) -> Image:
    best = np.argsort(-logits, kind="stable")[:BOXES_DRAWN]
    image = view.outline(view.dimmed(), xyxy[best], _sigmoid(logits[best]))
    return view.titled(image, f"the best {len(best)} of {len(xyxy)} {title}; objectness from blue, 0, to red, 1")


def _covering(box: Floats, xyxy: Floats, logits: Floats) -> str:
    overlaps = pairwise_iou(box, xyxy)[0]
    if not (covering := overlaps >= 0.5).any():
        return f"none of {len(xyxy)} covers it; the best IoU is {overlaps.max(initial=0):.2f}"
    rank = 1 + (logits > (logit := logits[covering].max())).sum()
    return (
        f"{covering.sum()} of {len(xyxy)} cover it, at an IoU of up to {overlaps.max():.2f}; "
        f"the best objectness among them is {_sigmoid(logit):.2f}, in place {rank}"
    )


def follow_faster_rcnn(model: Anatomy, question: Question) -> Findings:
    levels, (first, last) = levels_of(model), model.nodes(BatchedNMS.__name__, "scores")
    (boxes, logits), (kept, kept_logits, _, count), (class_boxes, class_scores) = first.input, first.output, last.input
    wanted = [*first.input, *first.output, *last.input, *(level.objectness for level in levels)]
    floor, (values, found, scaled) = attributes(last)["score_threshold"], model.run(question.frame, wanted)

    real = values[logits] > max(attributes(first)["score_threshold"], MASKED)
    before = values[boxes][real], values[logits][real]
    after = values[kept][: values[count]], values[kept_logits][: values[count]]
    frame, whole, panel = size_of(question.frame), View(question, scaled, WHOLE), View(question, scaled, PANEL)
    place = question.box or 2 * (question.point or (frame[0] / 2, frame[1] / 2))
    box, shown = rescale(np.array([place], np.float32), frame, scaled), found[found.confidence >= question.conf]
    pictures = {
        "anchors": sheet([_anchor_panel(panel, level, box) for level in levels]),
        "objectness": sheet([_objectness_panel(panel, level, values[level.objectness], scaled) for level in levels]),
        "proposals-before-nms": _boxes_picture(whole, *before, "proposals before NMS"),
        "proposals-after-nms": _boxes_picture(whole, *after, "proposals after NMS"),
        "detections": whole.titled(whole.detections(shown), f"{len(shown)} detections of {question.conf:g} or more"),
    }
    if not question.box:
        return Findings(pictures, {})

    overlaps = best_overlaps(levels, box)[0]
    classes, rows = np.nonzero(values[class_scores] > MASKED)
    xyxy, scores = rescale(values[class_boxes][classes, rows], scaled, frame), values[class_scores][classes, rows]
    trail = {
        "anchors": f"the best has an IoU of {overlaps.max():.2f}, at stride {levels[overlaps.argmax()].stride}",
        "proposals before NMS": _covering(box, *before),
        "proposals after NMS": _covering(box, *after),
        "box head": question.outcome(Detections(xyxy, scores, classes.astype(np.int32) + 1, found.class_names)),
        f"detections, after NMS and over {floor:.3g}": question.outcome(found),
    }
    return Findings(pictures, trail)
