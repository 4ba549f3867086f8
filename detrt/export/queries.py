"""What DETR and its descendants share: from queries to detections, and a decoder that can be shortened."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from detrt.core.errors import DetrtError
from detrt.core.operators import MASKED, BatchedNMS
from detrt.export.ops import Operators, Outputs
from detrt.export.settings import Choices
from detrt.tuning.levers import Ladders, Levers

log = logging.getLogger(__name__)

_DUPLICATE_IOU = 0.7


class RankedQueries(NamedTuple):
    """Best first. The first three are [B, K]."""

    scores: Tensor
    classes: Tensor
    queries: Tensor
    counts: Tensor  # [B]


def _occupied(size: Tensor) -> Tensor:
    """[B]: 0 for an unused slot of the batch, which has size 0, and otherwise 1."""
    return (size[:, 0] > 0).int()


def rank_by_softmax(logits: Tensor, size: Tensor, detections: int) -> RankedQueries:
    """Each query gives its best real class. The last slot of `logits` [B, Q, C + 1] is for no object."""
    scores, classes = logits.softmax(-1)[..., :-1].max(-1)
    occupied = _occupied(size)
    scores, order = (scores * occupied[:, None].float()).topk(detections)
    return RankedQueries(scores, classes.int().gather(1, order), order, occupied * detections)


def rank_by_sigmoid(logits: Tensor, size: Tensor, detections: int) -> RankedQueries:
    """The best pairs of a query and a class, so one query may give several. `logits` is [B, Q, C]."""
    classes = logits.shape[2]
    best, pairs = logits.flatten(1).topk(detections)
    queries = ((pairs.float() + 0.5) / classes).long()  # a division of integers would export as ten operators
    occupied = _occupied(size)
    scores = best.sigmoid() * occupied[:, None].float()
    return RankedQueries(scores, (pairs - queries * classes).int(), queries, occupied * detections)


class Suppressed(nn.Module):
    """NMS after a fixed-shape model. The last decoder layers remove duplicates, so a shortened decoder needs it."""

    def __init__(self, model: nn.Module, classes: int, detections: int, iou: float, ops: Operators) -> None:
        super().__init__()
        self.model = model
        self.classes = classes
        self.ops = ops
        self.nms = BatchedNMS(iou, 0.0, detections)

    def forward(self, image: Tensor, size: Tensor) -> Outputs:
        boxes, scores, classes, _ = self.model(image, size)
        groups = torch.arange(self.classes, dtype=torch.int32, device=classes.device)
        scores = torch.where(classes[:, None] == groups[:, None], scores[:, None], MASKED)  # [B, classes, K]
        return self.ops.nms(self.nms, boxes[:, None].expand(-1, len(groups), -1, -1), scores)


def kept_layers(choices: Choices, present: int, source: str) -> int:
    """How many of the decoder's layers the user wants."""
    layers: int = choices.given("decoder_layers", present)
    if layers > present:
        raise DetrtError(f"--decoder-layers is {layers}, but {source} has {present}. Choose at most that.")
    return layers


def decoder_ladders(present: int, given: Levers) -> Ladders:
    ladder: list[Levers] = []
    for layers in range(present - 1, 1, -1):
        levers: dict[str, float] = {"decoder_layers": layers}
        if layers <= present / 2:  # too few are left to remove duplicates
            levers["nms_iou"] = given.get("nms_iou", _DUPLICATE_IOU)
        ladder.append(levers)
    return {"decoder layers": ladder}


def warn_of_crowds(objects: Sequence[int], queries: int) -> None:
    """`objects` is the number in each image to be learnt."""
    if crowded := sum(count > queries for count in objects):
        log.warning("%d image(s) have more objects than DETR's %d queries. Cut them into tiles.", crowded, queries)
