"""Each family as the training loop sees it: a new head, a loss and detections."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.image_list import ImageList
from torchvision.ops.misc import FrozenBatchNorm2d

from detrt.core.detections import Detections
from detrt.core.errors import DetrtError
from detrt.export.families import DetrFamily, Family, FasterRCNNFamily
from detrt.export.faster_rcnn import features_of, xyxy_to_cxcywh
from detrt.export.layers import Normalize, corners_of
from detrt.export.pooling import pool_on_canvas
from detrt.training.data import Batch
from detrt.training.set_loss import set_loss

BACKBONE_RATE, HEAD_RATE = 0.1, 10.0  # of the learning rate
BOXES_PER_IMAGE = 128  # that the box head learns from, as in Fast R-CNN's batch; torchvision takes 512

Found = tuple[Tensor, Tensor, Tensor]  # boxes in canvas pixels, scores, classes


def _resized(layer: nn.Linear, classes: int, known: Mapping[int, int], rows: int = 1) -> nn.Linear:
    """A layer with `rows` outputs for each class. `known` gives the old id of those that keep their weights."""
    new = nn.Linear(layer.in_features, classes * rows)
    nn.init.normal_(new.weight, std=0.001)
    nn.init.zeros_(new.bias)
    for ours, theirs in (new.weight, layer.weight), (new.bias, layer.bias):
        ours.data.unflatten(0, (-1, rows))[list(known)] = theirs.data.unflatten(0, (-1, rows))[list(known.values())]
    return new


class Learner(ABC):
    """Changes the family's model, in place, into one with the classes `names`."""

    model: nn.Module
    body: nn.Module  # the backbone, without any pyramid
    head: nn.Module  # the layers that have a part for each class

    def __init__(self, family: Family, names: Sequence[str]) -> None:
        self.family, self.normalize = family, Normalize(family.mean, family.std)
        family.labels = ["background"] * family.has_background + list(names)

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor: ...

    @abstractmethod
    def _find(self, batch: Batch) -> list[Found]: ...

    def parameter_groups(self, rate: float, freeze_backbone: bool) -> list[dict[str, Any]]:
        """Batch norm is always frozen, since a few frames give no statistics. So is a ResNet's first stage."""
        self.model.requires_grad_(True)
        self.body.requires_grad_(not freeze_backbone)
        early = [part for name, part in self.body.named_children() if name in ("conv1", "layer1")]
        for part in (*early, *self._norms()):
            part.requires_grad_(False)
        factors = dict.fromkeys(self.model.parameters(), 1.0)
        factors |= dict.fromkeys(self.body.parameters(), BACKBONE_RATE)
        factors |= dict.fromkeys(self.head.parameters(), HEAD_RATE)
        return [
            {"params": [p for p, its in factors.items() if its == factor and p.requires_grad], "lr": factor * rate}
            for factor in (BACKBONE_RATE, 1.0, HEAD_RATE)
        ]

    def _norms(self) -> list[nn.Module]:
        return [part for part in self.model.modules() if isinstance(part, nn.BatchNorm2d | FrozenBatchNorm2d)]

    def to(self, device: str) -> None:
        self.model.to(device)
        self.normalize.to(device)

    def train(self) -> None:
        self.model.train()
        for norm in self._norms():
            norm.eval()

    def _pixels(self, batch: Batch) -> Tensor:
        return self.normalize(batch.image, batch.size).contiguous(memory_format=torch.channels_last)

    @torch.no_grad()
    def detect(self, batch: Batch) -> list[Detections]:
        self.model.eval()
        return [
            Detections(boxes.cpu().numpy(), scores.cpu().numpy(), classes.int().cpu().numpy()).rescaled((w, h), frame)
            for (boxes, scores, classes), (w, h), frame in zip(
                self._find(batch), batch.size.tolist(), batch.frames, strict=True
            )
        ]


class FasterRCNNLearner(Learner):
    def __init__(self, family: FasterRCNNFamily, names: Sequence[str], known: Mapping[int, int]) -> None:
        super().__init__(family, names)
        self.model, heads = family.model, family.model.roi_heads
        self.body, self.head = getattr(self.model.backbone, "body", self.model.backbone), heads.box_predictor
        if type(self.head) is not FastRCNNPredictor:
            raise DetrtError(f"{family.source} has a box predictor of its own, to which detrt cannot add classes.")
        self.head.cls_score = _resized(self.head.cls_score, len(family.labels), {**known, 0: 0})
        self.head.bbox_pred = _resized(self.head.bbox_pred, len(family.labels), {**known, 0: 0}, rows=4)
        heads.fg_bg_sampler.batch_size_per_image = min(heads.fg_bg_sampler.batch_size_per_image, BOXES_PER_IMAGE)

    def _run(self, batch: Batch, targets: list[dict[str, Tensor]] | None) -> tuple[list[dict[str, Tensor]], Tensor]:
        """torchvision's own forward, after our preprocessing."""
        pixels, heads = self._pixels(batch), self.model.roi_heads
        images = ImageList(pixels, [(height, width) for width, height in batch.size.tolist()])
        features = features_of(self.model.backbone, pixels)
        proposals, rpn_losses = self.model.rpn(images, features, targets)
        with torch.no_grad():
            pool_on_canvas(heads.box_roi_pool, features, pixels.new_ones(1, 4), (pixels.shape[3], pixels.shape[2]))
        found, box_losses = heads(features, proposals, images.image_sizes, targets)
        return found, sum((rpn_losses | box_losses).values())

    def loss(self, batch: Batch) -> Tensor:
        return self._run(batch, [{"boxes": boxes, "labels": classes} for boxes, classes in batch.truth])[1]

    def _find(self, batch: Batch) -> list[Found]:
        return [(found["boxes"], found["scores"], found["labels"]) for found in self._run(batch, None)[0]]


class DetrLearner(Learner):
    def __init__(self, family: DetrFamily, names: Sequence[str], known: Mapping[int, int]) -> None:
        super().__init__(family, names)
        self.model = model = family.model
        if family.nms_iou is not None or model.config.detections != model.config.queries:
            raise DetrtError("DETR is trained on all its queries. Give --detections and --nms-iou to the export.")
        self.body = model.backbone
        self.head = _resized(model.class_labels_classifier, len(names) + 1, {**known, len(names): -1})
        model.class_labels_classifier, model.config = self.head, replace(model.config, classes=len(names))

    def loss(self, batch: Batch) -> Tensor:
        model = self.model
        states = model.decode_each(*model.encode(self._pixels(batch), batch.size))
        logits, cxcywh = model.read_out(model.decoder_norm(torch.stack(states)))
        frames = zip(batch.truth, corners_of(batch.size), strict=True)
        with torch.autocast(logits.device.type, enabled=False):
            return set_loss(logits, cxcywh, [(xyxy_to_cxcywh(xyxy) / frame, ids) for (xyxy, ids), frame in frames])

    def _find(self, batch: Batch) -> list[Found]:
        outputs = self.model.select(*self.model.predict(self._pixels(batch), batch.size), batch.size)
        return list(zip(*outputs[:3], strict=True))


def learner_for(family: Family, names: Sequence[str], known: Mapping[int, int]) -> Learner:
    """`known` maps the new id of each class that the model has already to its old one."""
    if isinstance(family, FasterRCNNFamily):
        return FasterRCNNLearner(family, names, known)
    if type(family) is not DetrFamily:
        raise DetrtError(f"{family.source} is a panoptic DETR, and detrt trains no masks. Start from a plain DETR.")
    return DetrLearner(family, names, known)
