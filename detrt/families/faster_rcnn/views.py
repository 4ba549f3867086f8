"""A frame's way through a Faster R-CNN: anchors, objectness, proposals and detections."""

import math
from dataclasses import dataclass

import numpy as np

from detrt.core.canvas import Size
from detrt.core.detections import Detections, Image, rescale, size_of
from detrt.core.manifest import OUTPUTS
from detrt.core.matching import pairwise_iou
from detrt.core.operators import MASKED, BatchedNMS, MultiLevelRoIAlign
from detrt.datasets.coco import Dataset
from detrt.families.faster_rcnn.anchors import AnchorLevel, Floats, best_overlaps, coverage, levels_of
from detrt.graph.model import attributes
from detrt.inspection.inner_views import InnerViews
from detrt.inspection.results import AnchorCoverage, AnchorShapes
from detrt.inspection.views import COVERING_IOU, PANEL, WHOLE, Findings, Question, View, sheet

BOXES_DRAWN = 200
MIN_DOT_SPACING = 6  # in pixels of the picture


def _sigmoid(logits: Floats) -> Floats:
    return (1 + np.tanh(logits / 2)) / 2


@dataclass(frozen=True)
class _ProposalList:
    title: str
    xyxy: Floats  # in canvas pixels
    logits: Floats  # of their objectness

    def picture(self, view: View) -> Image:
        best = np.argsort(-self.logits, kind="stable")[:BOXES_DRAWN]
        image = view.outline(view.dimmed(), self.xyxy[best], _sigmoid(self.logits[best]))
        key = "objectness from blue, 0, to red, 1"
        return view.titled(image, f"the best {len(best)} of {len(self.xyxy)} {self.title}; {key}")

    def outcome(self, box: Floats) -> str:
        """How well they cover `box` [1, 4]."""
        overlaps = pairwise_iou(box, self.xyxy)[0]
        covering = overlaps >= COVERING_IOU
        if not covering.any():
            return f"none of {len(self.xyxy)} covers it; the best IoU is {overlaps.max(initial=0):.2f}"
        logit = self.logits[covering].max()
        place = 1 + np.count_nonzero(self.logits > logit)
        return (
            f"{np.count_nonzero(covering)} of {len(self.xyxy)} cover it, at an IoU of up to {overlaps.max():.2f}; "
            f"the best objectness among them is {_sigmoid(logit):.2f}, in place {place}"
        )


def _anchor_panel(view: View, level: AnchorLevel, box: Floats) -> Image:
    """The level's grid as dots if they can be told apart, and the anchors of the cell that is nearest to `box`."""
    image = view.dimmed()
    if level.stride * view.gain[0] >= MIN_DOT_SPACING:
        centres = level.anchors[:, :, 0, :2].reshape(-1, 2)
        view.outline(image, np.tile(centres, 2), np.full(len(centres), 0.3))
    anchors = level.nearest(box)[0]
    view.outline(image, anchors, np.full(len(anchors), 0.6))
    shapes = [f"{width:.0f}x{height:.0f}" for width, height in level.sides]
    listed = ", ".join(shapes) if len(shapes) <= 3 else f"{len(shapes)} anchors, {shapes[0]} to {shapes[-1]}"
    return view.titled(image, f"stride {level.stride}: {listed}")


def _objectness_panel(view: View, level: AnchorLevel, logits: Floats, scaled: Size) -> Image:
    cells = _sigmoid(logits).reshape(level.anchors.shape[:3]).max(2)
    columns, rows = (math.ceil(side / level.stride) for side in scaled)  # the rest is padding
    peak = cells[:rows, :columns].max()
    return view.titled(view.heat(cells, level.stride), f"stride {level.stride}: objectness up to {peak:.2f}")


def _place_on_canvas(question: Question, scaled: Size) -> Floats:
    """[1, 4]: the user's box, or else an empty one at the user's point or in the middle of the frame."""
    width, height = size_of(question.frame)
    x, y = question.point or (width / 2, height / 2)
    return rescale(np.array([question.box or (x, y, x, y)], np.float32), (width, height), scaled)


class FasterRCNNViews(InnerViews):
    def stages(self) -> dict[str, set[str]]:
        model = self.model
        proposals, *levels = model.nodes(MultiLevelRoIAlign.__name__, "scores")[0].input
        if len(levels) > 1:  # each level is a convolution of a sum of lateral ones
            laterals = [model.nearest("Conv", model.nearest("Conv", level).input[0]) for level in levels]
            trunk = {"backbone": model.before(*(node.input[0] for node in laterals)), "pyramid": model.before(*levels)}
        else:
            trunk = {"backbone": model.before(*levels)}
        return trunk | {"proposals": model.before(proposals), "box head": model.before(*OUTPUTS)}

    def anchors(self) -> list[AnchorShapes]:
        return [{"stride": level.stride, "sides": level.sides.tolist()} for level in levels_of(self.model)]

    def coverage(self, dataset: Dataset) -> AnchorCoverage:
        return coverage(levels_of(self.model), dataset, self.model.manifest)

    def follow(self, question: Question) -> Findings:
        levels = levels_of(self.model)
        rpn_nms, final_nms = self.model.nodes(BatchedNMS.__name__, "scores")
        wanted = [*rpn_nms.input, *rpn_nms.output, *final_nms.input, *(level.objectness for level in levels)]
        values, found, scaled = self.model.run(question.frame, wanted)

        boxes, logits = (values[name] for name in rpn_nms.input)
        passing = logits > max(attributes(rpn_nms)["score_threshold"], MASKED)
        before = _ProposalList("proposals before NMS", boxes[passing], logits[passing])
        boxes, logits, _, count = (values[name] for name in rpn_nms.output)
        after = _ProposalList("proposals after NMS", boxes[:count], logits[:count])

        whole = View(question, scaled, WHOLE)
        panel = View(question, scaled, PANEL)
        place = _place_on_canvas(question, scaled)
        pictures = {
            "anchors": sheet([_anchor_panel(panel, level, place) for level in levels]),
            "objectness": sheet([_objectness_panel(panel, each, values[each.objectness], scaled) for each in levels]),
            "proposals-before-nms": before.picture(whole),
            "proposals-after-nms": after.picture(whole),
            "detections": whole.confident(found),
        }
        if not question.box:
            return Findings(pictures, {})

        boxes, scores = (values[name] for name in final_nms.input)  # by class, without the background
        groups, rows = np.nonzero(scores > MASKED)
        xyxy = rescale(boxes[groups, rows], scaled, size_of(question.frame))
        from_head = Detections(xyxy, scores[groups, rows], groups.astype(np.int32) + 1, found.class_names)
        overlaps = best_overlaps(levels, place)[0]
        threshold = attributes(final_nms)["score_threshold"]
        trail = {
            "anchors": f"the best has an IoU of {overlaps.max():.2f}, at stride {levels[overlaps.argmax()].stride}",
            before.title: before.outcome(place),
            after.title: after.outcome(place),
            "box head": question.outcome(from_head),
            f"detections, after NMS and over {threshold:.3g}": question.outcome(found),
        }
        return Findings(pictures, trail)
