"""Checkpoints that `export` reads with no flags: the weights, and every setting that they do not hold."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.ops import FrozenBatchNorm2d

from detrt.core.errors import DetrtError
from detrt.core.files import atomic
from detrt.export.families import DetrFamily, Family, FasterRCNNFamily
from detrt.export.faster_rcnn import features_of
from detrt.export.faster_rcnn_weights import build_faster_rcnn
from detrt.export.pooling import read_pooler
from detrt.export.saved import BOX_FORMAT_KEY, LABELS_KEY, OWN_ARCHITECTURE_KEY, STRETCH_KEY
from detrt.export.settings import Choices
from detrt.families import ModelOptions

_PROBE = 256  # the side of a frame on which to try a model


def configuration_of(family: Family) -> dict[str, Any]:
    """Under the names that docs/checkpoints.md lists."""
    assert isinstance(family, DetrFamily | FasterRCNNFamily)
    norms = (part for part in family.model.modules() if isinstance(part, nn.BatchNorm2d | FrozenBatchNorm2d))
    saved = {
        LABELS_KEY: list(family.labels),
        "min_size": family.resize.short_side,
        "max_size": family.resize.long_side,
        "image_mean": family.mean,
        "image_std": family.std,
        "bn_eps": next((norm.eps for norm in norms), 1e-5),
    }
    if family.resize.stretch:
        saved[STRETCH_KEY] = family.resize.stretch
    if isinstance(family, DetrFamily):
        config, backbone = family.model.config, family.model.backbone
        dilation = any(getattr(part, "dilation", None) == (2, 2) for part in backbone.modules())
        saved |= {"auxiliary_loss": True} if config.norm_each_layer else {}
        saved |= {BOX_FORMAT_KEY: config.box_format} if config.box_format != "cxcywh" else {}
        return saved | {"nheads": config.encoder[1], "decoder_attention_heads": config.decoder[1], "dilation": dilation}
    saved |= _faster_rcnn_settings(family.model)
    return saved if _can_be_rebuilt(family.model, saved) else saved | {OWN_ARCHITECTURE_KEY: True}


@torch.no_grad()
def _faster_rcnn_settings(model: FasterRCNN) -> dict[str, Any]:
    rpn, heads = model.rpn, model.roi_heads
    features = features_of(model.backbone, torch.zeros(1, 3, _PROBE, _PROBE))
    pooler = read_pooler(heads.box_roi_pool, features, (_PROBE, _PROBE))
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


@torch.no_grad()
def _behaviour(model: FasterRCNN) -> tuple[object, list[Tensor]]:
    """Its pooler, and what its dense parts make of a frame of noise."""
    noise = torch.Generator().manual_seed(0)
    heads = model.eval().roi_heads
    features = features_of(model.backbone, torch.randn(1, 3, _PROBE // 2, _PROBE // 2, generator=noise))
    pooler = read_pooler(heads.box_roi_pool, features, (_PROBE // 2, _PROBE // 2))
    pooled = torch.randn(2, model.backbone.out_channels, pooler.output_height, pooler.output_width, generator=noise)
    logits, deltas = model.rpn.head(list(features.values()))
    return pooler, [*features.values(), *logits, *deltas, heads.box_head(pooled)]


def _can_be_rebuilt(model: FasterRCNN, saved: Mapping[str, Any]) -> bool:
    """A model that the user built may have standard tensors and yet compute something else."""
    choices = Choices(ModelOptions())
    choices.learn(saved)
    try:
        pooler, tensors = _behaviour(build_faster_rcnn(model.state_dict(), "The model", choices)[0])
    except DetrtError:
        return False
    own_pooler, own = _behaviour(model)
    return (pooler, [t.shape for t in tensors]) == (own_pooler, [t.shape for t in own]) and all(
        (a - b).abs().max() <= 1e-3 * b.abs().max() for a, b in zip(tensors, own, strict=True)
    )


def save(path: Path, model: nn.Module, configuration: Mapping[str, Any], **more: Any) -> None:
    state = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    try:
        with atomic(path) as draft, draft.open("wb") as file:
            torch.save({"model": state, "config": dict(configuration), **more}, file)
    except RuntimeError as error:  # PyTorch's writer fails again as it closes, which hides the cause
        if not isinstance(cause := error.__context__, OSError):
            raise
        raise DetrtError(f"Cannot write {path}: {cause.strerror}. Make room, and run it again.") from error
