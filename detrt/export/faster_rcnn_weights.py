"""Builds the torchvision Faster R-CNN that a state dict belongs to."""

import math
from typing import Any

import torch
import torchvision
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import MultiScaleRoIAlign

from detrt.core.canvas import ResizeRule
from detrt.core.errors import DetrtError
from detrt.export.backbones import resnet_like, set_epsilon
from detrt.export.checkpoints import State, count_of, load_strictly, renamed, shape_of
from detrt.export.pooling import RoIMaxPool
from detrt.export.settings import Choices, show

# Before torchvision 0.13, and still in its first COCO weights.
OLD_NAMES = {
    r"^(backbone\.fpn\.\w+_blocks\.\d+)\.(weight|bias)$": r"\1.0.\2",
    r"^rpn\.head\.conv\.(weight|bias)$": r"rpn.head.conv.0.0.\1",
}
_FPN_SIZES = (32, 64, 128, 256, 512)
_SMALL = "fasterrcnn_mobilenet_v3_large_320_fpn"


def _backbone(state: State, source: str, choices: Choices) -> tuple[nn.Module, str, Any]:
    """The backbone, its name, and the anchor sizes that torchvision gives it, if it gives any."""
    names, models = "\n".join(state), torchvision.models
    if "backbone.fpn." in names:
        levels = count_of(state, "backbone.fpn.inner_blocks")
        shapes = [shape_of(state, f"backbone.fpn.inner_blocks.{i}.0.weight", source) for i in range(levels)]
        norm = nn.BatchNorm2d if "backbone.fpn.inner_blocks.0.1." in names else None

        def pyramid(body: nn.Module, taps: list[str]) -> nn.Module:
            outputs = {tap: str(index) for index, tap in enumerate(taps)}
            return BackboneWithFPN(body, outputs, [shape[1] for shape in shapes], shapes[0][0], norm_layer=norm)

        if "backbone.body.layer1." in names:
            body, title = resnet_like(state, "backbone.body", source)
            taps = [f"layer{stage}" for stage in range(5 - levels, 5)]
            sizes = [(size,) for size in _FPN_SIZES] if levels == 4 else None
            return pyramid(body, taps), f"{title} FPN{' v2' if norm else ''}", sizes
        if "backbone.body.16.0." in names and levels == 2:
            return (
                pyramid(models.mobilenet_v3_large().features, ["13", "16"]),
                "MobileNetV3-Large FPN",
                [_FPN_SIZES] * 3,
            )
    elif "backbone.4.0.conv1.weight" in state:  # a ResNet's children in a Sequential, up to any of its stages
        stages = {rf"^backbone\.{stage + 3}\.": f"backbone.layer{stage}." for stage in (1, 2, 3, 4)}
        resnet, title = resnet_like(renamed(state, stages), "backbone", source)
        body = nn.Sequential(*list(resnet.children())[: count_of(state, "backbone")])
        body.out_channels = shape_of(state, "rpn.head.cls_logits.weight", source)[1]
        return body, title, None
    elif "backbone.18.0.weight" in state:
        body = models.mobilenet_v2().features
        body.out_channels = 1280
        return body, "MobileNetV2", None
    elif "backbone.28.weight" in state and "backbone.26.weight" in state:
        layers = models.vgg.make_layers(models.vgg.cfgs["D"])
        body = layers[:-1] if choices.pick("stride", 16, "backbone_stride") == 16 else layers
        body.out_channels = 512
        return body, "VGG16", None
    raise DetrtError(
        f"{source} is a Faster R-CNN whose backbone detrt cannot tell from its tensors. "
        f"Build the model in a function: detrt export package.module:function --weights {source}"
    )


def _anchors(per_cell: int, levels: int, standard: Any, source: str, choices: Choices) -> AnchorGenerator:
    def by_level(values: Any) -> list[tuple[float, ...]]:
        groups = [tuple(group) for group in values] if isinstance(values[0], list | tuple) else [tuple(values)]
        return groups * levels if len(groups) == 1 else groups

    ratios = by_level(choices.pick("aspect_ratios", (0.5, 1.0, 2.0)))
    example = "--anchor-sizes 128,256,512 --aspect-ratios 0.5,1,2 (with / between pyramid levels)"
    if choices.known("anchor_sizes") is None and (not standard or len(standard[0]) * len(ratios[0]) != per_cell):
        raise DetrtError(
            f"{source} has {per_cell} anchors per cell on {levels} level(s). Their sizes are not in the weights, "
            f"and this model has no standard ones. Give those it was trained with, as in {example}."
        )
    sizes = by_level(choices.pick("anchor_sizes", standard))
    if len(set(sizes)) == 1 and len(sizes[0]) == levels and len(ratios[0]) == per_cell:  # a flat list: one a level
        sizes = [(size,) for size in sizes[0]]
    if {len(sizes), len(ratios)} != {levels} or {len(a) * len(b) for a, b in zip(sizes, ratios, strict=True)} != {
        per_cell
    }:
        raise DetrtError(
            f"Sizes {show(sizes)} and ratios {show(ratios)} do not give the {per_cell} anchors per cell on "
            f"{levels} level(s) that {source} has. Give those it was trained with, as in {example}."
        )
    return AnchorGenerator(tuple(sizes), tuple(ratios))


def _box_head(state: State, channels: int, source: str) -> tuple[nn.Module, int]:
    """The head, and the side of the pooled features that it takes."""
    prefix = "roi_heads.box_head"
    if not count_of(state, prefix):
        width, inputs = shape_of(state, f"{prefix}.fc6.weight", source)
        return TwoMLPHead(inputs, width), math.isqrt(inputs // channels)
    weights = [value.shape for name, value in state.items() if name.startswith(prefix) and value.ndim > 1]
    convolutions = [shape[0] for shape in weights if len(shape) == 4]
    width, inputs = shape_of(state, f"{prefix}.{len(convolutions) + 1}.weight", source)
    side = math.isqrt(inputs // [channels, *convolutions][-1])
    return FastRCNNConvFCHead((channels, side, side), convolutions, [width], norm_layer=nn.BatchNorm2d), side


@torch.no_grad()
def _stride_of(backbone: nn.Module) -> int:
    side = 64
    return side // int(backbone.eval()(torch.zeros(1, 3, side, side)).shape[-1])


def build_faster_rcnn(state: State, source: str, choices: Choices) -> tuple[FasterRCNN, str]:
    """The loaded model, and a description of its architecture."""
    state = renamed(state, OLD_NAMES)
    backbone, title, standard_sizes = _backbone(state, source, choices)
    channels, pooled = backbone.out_channels, max(count_of(state, "backbone.fpn.inner_blocks"), 1)
    per_cell = shape_of(state, "rpn.head.cls_logits.weight", source)[0]
    classes, width = shape_of(state, "roi_heads.box_predictor.cls_score.weight", source)
    head, side = _box_head(state, channels, source)

    has_pyramid = isinstance(backbone, BackboneWithFPN)
    if not has_pyramid and choices.pick("roi_pooling", "align") == "max":
        pooler = RoIMaxPool(side, _stride_of(backbone))
    else:
        pooler = MultiScaleRoIAlign(
            choices.pick("featmap_names", list(map(str, range(pooled)))), side, choices.pick("sampling_ratio", 2)
        )

    # The two MobileNetV3 models have the same tensors; only a name tells them apart.
    small = _SMALL in (choices.saved.get("model"), choices.saved.get("model_name"))
    rule = choices.resize(ResizeRule("torchvision", *((320, 640) if small else (800, 1333))), certain=False)
    mean, std = choices.normalisation()
    count = 150 if small else 1000
    model = FasterRCNN(
        backbone,
        min_size=rule.short_side,
        max_size=rule.long_side,
        fixed_size=rule.stretch,
        image_mean=mean,
        image_std=std,
        rpn_anchor_generator=_anchors(per_cell, pooled + has_pyramid, standard_sizes, source, choices),
        rpn_head=RPNHead(channels, per_cell, conv_depth=max(count_of(state, "rpn.head.conv"), 1)),
        rpn_pre_nms_top_n_test=choices.pick("candidates", count, "rpn_pre_nms_top_n_test"),
        rpn_post_nms_top_n_test=choices.pick("proposals", count, "rpn_post_nms_top_n_test"),
        rpn_nms_thresh=choices.pick("rpn_nms_thresh", 0.7),
        rpn_score_thresh=choices.pick("rpn_score_thresh", 0.05 if "MobileNetV3" in title else 0.0),
        box_roi_pool=pooler,
        box_head=head,
        box_predictor=FastRCNNPredictor(width, classes),
        bbox_reg_weights=choices.pick("bbox_reg_weights", (10.0, 10.0, 5.0, 5.0)),
        box_score_thresh=choices.pick("score_threshold", 0.05, "box_score_thresh"),
        box_nms_thresh=choices.pick("nms_iou", 0.5, "box_nms_thresh"),
        box_detections_per_img=choices.pick("detections", 100, "box_detections_per_img"),
    )
    if any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
        set_epsilon(model, choices.pick("eps", 1e-5, "bn_eps"))
    title = f"Faster R-CNN {title}"
    load_strictly(model, state, source, title)
    return model, title
