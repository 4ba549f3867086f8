"""DETR's set loss (Carion et al., 2020, section 3.1). Boxes are cxcywh, as shares of the frame."""

from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torchvision.ops import generalized_box_iou

from detrt.export.layers import cxcywh_to_xyxy

L1_WEIGHT = 5.0
GIOU_WEIGHT = 2.0
NO_OBJECT_WEIGHT = 0.1


def _box_costs(predicted: Tensor, true: Tensor) -> Tensor:
    """[Q, objects]: eq. 10, for every pair."""
    overlap = generalized_box_iou(cxcywh_to_xyxy(predicted), cxcywh_to_xyxy(true))
    return L1_WEIGHT * (predicted[:, None] - true).abs().sum(2) + GIOU_WEIGHT * (1 - overlap)


def set_loss(logits: Tensor, cxcywh: Tensor, truth: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """From logits [layers, B, Q, classes + 1], boxes [layers, B, Q, 4], and each frame's true boxes and classes.

    Each decoder layer is matched and scored on its own, and the losses are summed.
    """
    layers, _, queries, slots = logits.shape
    wanted = torch.full(logits.shape[:3], slots - 1, device=logits.device)
    box_loss = cxcywh.new_zeros(())
    for frame, (boxes, classes) in enumerate(truth):
        box_costs = _box_costs(cxcywh[:, frame].flatten(0, 1), boxes).unflatten(0, (layers, queries))
        costs = (box_costs - logits[:, frame].softmax(-1)[..., classes]).detach()  # eq. 1
        for layer, cost in enumerate(costs.nan_to_num(0, 0, 0).cpu().numpy()):  # a NaN still reaches the loss
            rows, columns = linear_sum_assignment(cost)
            wanted[layer, frame, rows] = classes[columns]
            box_loss = box_loss + box_costs[layer, rows, columns].sum()
    weights = logits.new_tensor([1.0] * (slots - 1) + [NO_OBJECT_WEIGHT])
    class_loss = sum(
        nn.functional.cross_entropy(ours.flatten(0, 1), theirs.flatten(), weights)
        for ours, theirs in zip(logits, wanted, strict=True)
    )
    return class_loss + box_loss / max(sum(len(classes) for _, classes in truth), 1)  # eq. 2
