"""The settings that a fine-tuned Faster R-CNN is saved with, under the names that docs/checkpoints.md lists."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN

from detrt.core.errors import DetrtError
from detrt.core.operators import MultiLevelRoIAlign
from detrt.export.grey import takes_luma
from detrt.export.saved import OWN_ARCHITECTURE_KEY
from detrt.export.settings import Choices
from detrt.families.faster_rcnn.network import features_of
from detrt.families.faster_rcnn.options import FasterRCNNOptions
from detrt.families.faster_rcnn.pooling import read_pooler
from detrt.families.faster_rcnn.weights import build_faster_rcnn

# The sides of the frames on which a model is tried.
_BLANK_SIDE = 256
_NOISE_SIDE = 128


def settings_to_save(model: FasterRCNN, shared: Mapping[str, Any]) -> dict[str, Any]:
    """The model is marked as the user's own if these and the `shared` settings do not rebuild it."""
    settings = _settings_of(model)
    if takes_luma(model):  # one number each, as torchvision needs for these weights
        settings |= {name: shared[name][:1] for name in ("image_mean", "image_std")}
    if not _can_be_rebuilt(model, {**shared, **settings}):
        settings[OWN_ARCHITECTURE_KEY] = True
    return settings


@torch.no_grad()
def _settings_of(model: FasterRCNN) -> dict[str, Any]:
    rpn = model.rpn
    heads = model.roi_heads
    features = features_of(model.backbone, torch.zeros(1, 3, _BLANK_SIDE, _BLANK_SIDE))
    pooler = read_pooler(heads.box_roi_pool, features, (_BLANK_SIDE, _BLANK_SIDE))
    return {
        "anchor_sizes": [list(map(float, level)) for level in rpn.anchor_generator.sizes],
        "aspect_ratios": [list(map(float, level)) for level in rpn.anchor_generator.aspect_ratios],
        "roi_pooling": "max" if pooler.max_pooling else "align",
        "backbone_stride": 32 if pooler.scales[0] < 1 / 16 else 16,
        "featmap_names": list(getattr(heads.box_roi_pool, "featmap_names", features)),
        "sampling_ratio": pooler.sampling_ratio,
        "bbox_reg_weights": list(map(float, heads.box_coder.weights)),
        "rpn_pre_nms_top_n_test": rpn._pre_nms_top_n["testing"],
        "rpn_post_nms_top_n_test": rpn._post_nms_top_n["testing"],
        "rpn_nms_thresh": float(rpn.nms_thresh),
        "rpn_score_thresh": float(rpn.score_thresh),
        "box_score_thresh": float(heads.score_thresh),
        "box_nms_thresh": float(heads.nms_thresh),
        "box_detections_per_img": heads.detections_per_img,
    }


@dataclass(frozen=True)
class _Behaviour:
    """A model's pooler, and what its dense parts make of noise."""

    pooler: MultiLevelRoIAlign
    tensors: list[Tensor]

    def matches(self, other: "_Behaviour") -> bool:
        if self.pooler != other.pooler or len(self.tensors) != len(other.tensors):
            return False
        return all(
            ours.shape == theirs.shape and (ours - theirs).abs().max() <= 1e-3 * theirs.abs().max()
            for ours, theirs in zip(self.tensors, other.tensors, strict=True)
        )


@torch.no_grad()
def _behaviour_of(model: FasterRCNN) -> _Behaviour:
    noise = torch.Generator().manual_seed(0)
    heads = model.eval().roi_heads
    features = features_of(model.backbone, torch.randn(1, 3, _NOISE_SIDE, _NOISE_SIDE, generator=noise))
    pooler = read_pooler(heads.box_roi_pool, features, (_NOISE_SIDE, _NOISE_SIDE))
    pooled = torch.randn(2, model.backbone.out_channels, pooler.output_height, pooler.output_width, generator=noise)
    logits, deltas = model.rpn.head(list(features.values()))
    return _Behaviour(pooler, [*features.values(), *logits, *deltas, heads.box_head(pooled)])


def _can_be_rebuilt(model: FasterRCNN, saved: Mapping[str, Any]) -> bool:
    """A model that the user built may have standard tensors and yet compute something else."""
    choices = Choices(FasterRCNNOptions())
    choices.learn(saved)
    try:
        rebuilt, _ = build_faster_rcnn(model.state_dict(), "The model", choices)
        behaviour = _behaviour_of(rebuilt)
    except DetrtError:
        return False
    return behaviour.matches(_behaviour_of(model))
