"""A Faster R-CNN's loss for labels that a model made, and for few steps.

Unlike torchvision's, it leaves out what lies on an unsure box, learns from every anchor, and teaches a box's score
to be its overlap with the object (Li et al., 2020), so that the better box survives NMS. That score is
scaled by the teacher's certainty, or a poster that the teacher half believes in would outrank real objects.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import concat_box_prediction_layers
from torchvision.ops import box_iou, generalized_box_iou_loss

from detrt.export.layers import cxcywh_to_xyxy, xyxy_to_cxcywh
from detrt.families.faster_rcnn.network import features_of
from detrt.families.faster_rcnn.pooling import pool_on_canvas
from detrt.training.data import Batch

ANCHORS_PER_OBJECT = 9  # its best ones are taught to find it
LEAST_ANCHOR_IOU = 0.3
OBJECT_IOU = 0.5  # a proposal is on an object from this overlap
UNSURE_IOU = 0.4  # and is left out from this overlap with an unsure box
SHAKEN_COPIES = 2  # of each object's box, which join the proposals
SHAKE = 0.12  # their deviation, as a share of the box's sides
BOX_WEIGHT = 2.0


class _Targets(NamedTuple):
    """For each of N anchors or proposals."""

    xyxy: Tensor  # [N, 4]: the object that it overlaps most
    classes: Tensor  # [N]: that object's class, or 0 if it is not to find it
    certainty: Tensor  # [N]: the teacher's, of that object
    counts: Tensor  # [N]: false for background that lies on an unsure box


def _targets(boxes: Tensor, batch: Batch, frame: int, are_anchors: bool) -> _Targets:
    xyxy, classes = batch.truth[frame]
    is_sure = (box_iou(batch.unsure[frame], boxes) < UNSURE_IOU).all(0)
    if not len(xyxy):
        return _Targets(boxes, classes.new_zeros(len(boxes)), boxes.new_zeros(len(boxes)), is_sure)
    overlaps = box_iou(xyxy, boxes)  # [objects, N]
    if are_anchors:
        best = overlaps.topk(min(ANCHORS_PER_OBJECT, len(boxes))).values
        least = best[:, -1:].clamp(min=LEAST_ANCHOR_IOU).minimum(best[:, :1])
        overlap, nearest = (overlaps * (overlaps >= least)).max(0)
        is_object = overlap > 0
    else:
        overlap, nearest = overlaps.max(0)
        is_object = overlap >= OBJECT_IOU
    return _Targets(xyxy[nearest], classes[nearest] * is_object, batch.certainty[frame][nearest], is_object | is_sure)


def _batch_targets(boxes: list[Tensor], batch: Batch, are_anchors: bool) -> _Targets:
    frames = [_targets(own, batch, frame, are_anchors) for frame, own in enumerate(boxes)]
    return _Targets(*map(torch.cat, zip(*frames, strict=True)))


def _box_loss(found: Tensor, targets: _Targets) -> tuple[Tensor, Tensor]:
    """The summed loss of the boxes that were `found` for the objects, and the score that each of the N deserves."""
    is_object = targets.classes > 0
    certainty = targets.certainty[is_object]
    losses = generalized_box_iou_loss(found, targets.xyxy[is_object])
    scores = certainty * (1 - losses.detach()).clamp(min=0)
    wanted = torch.zeros_like(targets.certainty).masked_scatter(is_object, scores)
    return BOX_WEIGHT * (certainty * losses).sum(), wanted


def _rpn_loss(logits: Tensor, boxes: Tensor, targets: _Targets) -> Tensor:
    """The quality focal loss, and the boxes'."""
    is_object = targets.classes > 0
    box_loss, wanted = _box_loss(boxes[is_object], targets)
    focus = (logits.sigmoid() - wanted).square() * targets.counts
    score_loss = (focus * functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")).sum()
    return (score_loss + box_loss) / is_object.sum().clamp(min=ANCHORS_PER_OBJECT)


def _shaken(xyxy: Tensor) -> Tensor:
    centre, sides = xyxy_to_cxcywh(xyxy.repeat(SHAKEN_COPIES, 1)).split(2, -1)
    centre = centre + SHAKE * sides * torch.randn_like(centre)
    sides = sides * (SHAKE * torch.randn_like(sides)).exp()
    return cxcywh_to_xyxy(torch.cat([centre, sides], -1))


def _head_loss(logits: Tensor, boxes: Tensor, targets: _Targets) -> Tensor:
    """`boxes` are [R, classes, 4]. What a box lacks of a perfect overlap is taught as background."""
    is_object = targets.classes > 0
    box_loss, wanted = _box_loss(boxes[is_object, targets.classes[is_object]], targets)
    odds = logits.log_softmax(1)
    losses = -wanted * odds.gather(1, targets.classes[:, None])[:, 0] - (1 - wanted) * odds[:, 0]
    return ((losses * targets.counts).sum() + 2 * box_loss) / is_object.sum().clamp(min=SHAKEN_COPIES)


def student_loss(model: FasterRCNN, pixels: Tensor, batch: Batch) -> Tensor:
    rpn = model.rpn
    heads = model.roi_heads
    images = ImageList(pixels, [(height, width) for width, height in batch.size.tolist()])
    features = features_of(model.backbone, pixels)
    maps = list(features.values())
    logits_by_level, deltas_by_level = rpn.head(maps)
    with torch.autocast(pixels.device.type, enabled=False):
        anchors = rpn.anchor_generator(images, [level.float() for level in maps])
        logits, deltas = (each.float() for each in concat_box_prediction_layers(logits_by_level, deltas_by_level))
        boxes = rpn.box_coder.decode(deltas, anchors)[:, 0]  # [B * anchors, 4]
        rpn_loss = _rpn_loss(logits[:, 0], boxes, _batch_targets(anchors, batch, are_anchors=True))
        with torch.no_grad():
            counts = [level[0].numel() for level in logits_by_level]
            proposed, _ = rpn.filter_proposals(boxes.view(len(pixels), -1, 4), logits, images.image_sizes, counts)
            proposals = [torch.cat([own, _shaken(xyxy)]) for own, (xyxy, _) in zip(proposed, batch.truth, strict=True)]
            pool_on_canvas(heads.box_roi_pool, features, pixels.new_ones(1, 4), (pixels.shape[3], pixels.shape[2]))

    logits, deltas = heads.box_predictor(heads.box_head(heads.box_roi_pool(features, proposals, images.image_sizes)))
    with torch.autocast(pixels.device.type, enabled=False):
        boxes = heads.box_coder.decode(deltas.float(), proposals)
        return rpn_loss + _head_loss(logits.float(), boxes, _batch_targets(proposals, batch, are_anchors=False))
