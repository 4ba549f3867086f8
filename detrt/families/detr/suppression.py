"""NMS after DETR. Its last decoder layers are what removes duplicates, so a shortened decoder needs it."""

import torch
from torch import Tensor, nn

from detrt.core.operators import MASKED, BatchedNMS
from detrt.export.ops import Operators, Outputs
from detrt.families.detr.network import Detr


class Suppressed(nn.Module):
    def __init__(self, model: Detr, iou: float, ops: Operators) -> None:
        super().__init__()
        self.model = model
        self.ops = ops
        self.nms = BatchedNMS(iou, 0.0, model.config.detections)

    def forward(self, image: Tensor, size: Tensor) -> Outputs:
        boxes, scores, classes, _ = self.model(image, size)
        groups = torch.arange(self.model.config.classes, dtype=torch.int32, device=classes.device)
        scores = torch.where(classes[:, None] == groups[:, None], scores[:, None], MASKED)  # [B, classes, K]
        return self.ops.nms(self.nms, boxes[:, None].expand(-1, len(groups), -1, -1), scores)
