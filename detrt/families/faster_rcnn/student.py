"""The student that `distill` makes by default: a small Faster R-CNN, and how it learns from little in minutes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign
from torchvision.transforms.functional import normalize

from detrt.core.detections import Image, size_of
from detrt.distillation.design import Design
from detrt.export.backbones import batch_norms
from detrt.export.colours import IMAGENET_MEAN, IMAGENET_STD
from detrt.export.loaded import LoadedModel
from detrt.families.faster_rcnn import mobilenet
from detrt.families.faster_rcnn.learner import FasterRCNNLearner
from detrt.families.faster_rcnn.loaded import LoadedFasterRCNN
from detrt.families.faster_rcnn.student_loss import student_loss
from detrt.runtime.cpu.backend import resize
from detrt.training.data import Batch

PYRAMID_CHANNELS = 48
HEAD_WIDTH = 256
POOLED_SIDE = 7
MIN_PROPOSALS = 64
PROPOSALS_PER_OBJECT = 6
MAX_PROPOSALS = 1000
RARE = -4.6  # the logit of 1%, at which objectness starts

FROZEN_BLOCKS = 4  # those at strides 2 and 4, which would take a third of each step
BACKBONE_RATE = 0.2  # a multiple of the learning rate


def _pixels(frame: Image, design: Design) -> Tensor:
    scaled = resize(frame, design.rule.scaled(size_of(frame)), design.rule.antialias)
    rgb = torch.from_numpy(scaled).permute(2, 0, 1).flip(0)[None] / 255
    return normalize(rgb, IMAGENET_MEAN, IMAGENET_STD)


def new_student(design: Design, frames: Iterable[Image], most_objects: int) -> LoadedModel:
    """With ImageNet's weights in its backbone. `frames` are a few typical ones, of up to `most_objects` each."""
    strides = design.strides
    backbone = BackboneWithFPN(
        mobilenet.pretrained(strides[-1], (_pixels(frame, design) for frame in frames)),
        return_layers={str(mobilenet.LAST_BLOCKS[stride]): str(level) for level, stride in enumerate(strides)},
        in_channels_list=[mobilenet.CHANNELS[stride] for stride in strides],
        out_channels=PYRAMID_CHANNELS,
        norm_layer=nn.BatchNorm2d,
    )
    proposals = min(max(PROPOSALS_PER_OBJECT * most_objects, MIN_PROPOSALS), MAX_PROPOSALS)
    model = FasterRCNN(
        backbone,
        min_size=design.rule.short_side,
        max_size=design.rule.long_side,
        rpn_anchor_generator=AnchorGenerator(design.anchor_sizes, (design.aspect_ratios,) * len(design.anchor_sizes)),
        rpn_pre_nms_top_n_test=3 * proposals,
        rpn_post_nms_top_n_test=proposals,
        rpn_pre_nms_top_n_train=100,
        rpn_post_nms_top_n_train=24,
        box_roi_pool=MultiScaleRoIAlign([str(level) for level in range(len(strides))], POOLED_SIDE, 2),
        box_head=TwoMLPHead(PYRAMID_CHANNELS * POOLED_SIDE**2, HEAD_WIDTH),
        box_predictor=FastRCNNPredictor(HEAD_WIDTH, 2),
        box_score_thresh=0.02,
        box_nms_thresh=0.55,
        box_detections_per_img=max(100, min(2 * most_objects, MAX_PROPOSALS)),
    )
    nn.init.constant_(model.rpn.head.cls_logits.bias, RARE)
    loaded = LoadedFasterRCNN(model, "the student")
    loaded.labels = ["background", "N/A"]  # it knows no class yet
    loaded.architecture = f"Faster R-CNN {mobilenet.TITLE}"
    return loaded


def is_student(loaded: LoadedModel) -> bool:
    return loaded.architecture.endswith(mobilenet.TITLE)


class StudentLearner(FasterRCNNLearner):
    """Its backbone is yet to learn detection and all else is new, so it learns fast."""

    ignores_unsure = True
    rate = 2e-3
    batch = 8

    def parameter_groups(self, rate: float, freeze_backbone: bool) -> list[dict[str, Any]]:
        self.model.requires_grad_(True)
        self.body.requires_grad_(not freeze_backbone)
        for part in list(self.body.children())[:FROZEN_BLOCKS]:
            part.requires_grad_(False)
        in_body = set(self.body.parameters())
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return [
            {"params": [parameter for parameter in trained if parameter in in_body], "lr": BACKBONE_RATE * rate},
            {"params": [parameter for parameter in trained if parameter not in in_body], "lr": rate},
        ]

    def to(self, device: str) -> None:
        super().to(device)
        self.model.to(memory_format=torch.channels_last)

    def train(self) -> None:
        self.model.train()
        for norm in batch_norms(self.body):  # on a batch's own statistics, rare features explode once those are fixed
            norm.eval()

    def loss(self, batch: Batch) -> Tensor:
        return student_loss(self.model, self.pixels(batch), batch)
