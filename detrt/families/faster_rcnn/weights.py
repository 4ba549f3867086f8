"""Builds the torchvision Faster R-CNN that a state dict belongs to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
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

from detrt.core.errors import DetrtError
from detrt.core.options import show
from detrt.export.backbones import resnet_like, set_epsilon
from detrt.export.checkpoints import State, count_of, load_strictly, renamed, shape_of
from detrt.export.grey import give_luma
from detrt.export.pooling import RoIMaxPool
from detrt.export.settings import Choices
from detrt.families.faster_rcnn import FAMILY, LOW_RESOLUTION, STANDARD_RULE, mobilenet
from detrt.families.faster_rcnn.instance_heads import box_tensors, title_of

CLASS_WEIGHTS = "roi_heads.box_predictor.cls_score.weight"

# Before torchvision 0.13, and still in its first COCO weights.
OLD_NAMES = {
    r"^(backbone\.fpn\.\w+_blocks\.\d+)\.(weight|bias)$": r"\1.0.\2",
    r"^rpn\.head\.conv\.(weight|bias)$": r"rpn.head.conv.0.0.\1",
}
_LATERALS = "backbone.fpn.inner_blocks"
_OBJECTNESS_WEIGHTS = "rpn.head.cls_logits.weight"
_FPN_SIZES = (32, 64, 128, 256, 512)
_ANCHOR_CURE = (
    "Give those it was trained with, as in "
    "--anchor-sizes 128,256,512 --aspect-ratios 0.5,1,2 (with / between pyramid levels)."
)


@dataclass(frozen=True)
class _Backbone:
    module: nn.Module
    title: str
    standard_sizes: Sequence[tuple[int, ...]] | None = None  # of the anchors that torchvision gives it, by level
    pyramid_levels: int = 0  # that boxes are pooled from

    @property
    def rpn_levels(self) -> int:
        """A pyramid has one more for the RPN alone."""
        return self.pyramid_levels + 1


def _has(state: State, prefix: str) -> bool:
    return any(name.startswith(prefix) for name in state)


def _pyramid_backbone(state: State, source: str) -> _Backbone | None:
    levels = count_of(state, _LATERALS)
    laterals = [shape_of(state, f"{_LATERALS}.{level}.0.weight", source) for level in range(levels)]
    has_norm = _has(state, f"{_LATERALS}.0.1.")
    sizes: Sequence[tuple[int, ...]] | None
    if _has(state, "backbone.body.layer1."):
        body, title = resnet_like(state, "backbone.body", source)
        title += " FPN v2" if has_norm else " FPN"
        stages = [f"layer{stage}" for stage in range(5 - levels, 5)]
        sizes = [(size,) for size in _FPN_SIZES] if levels == 4 else None
    elif strides := mobilenet.strides_in(state, [shape[1] for shape in laterals]):
        body = mobilenet.untrained(strides[-1])
        title = mobilenet.TITLE
        stages = [str(mobilenet.LAST_BLOCKS[stride]) for stride in strides]
        sizes = None
    elif _has(state, "backbone.body.16.0.") and levels == 2:
        body = torchvision.models.mobilenet_v3_large().features
        title = "MobileNetV3-Large FPN"
        stages = ["13", "16"]
        sizes = [_FPN_SIZES] * 3
    else:
        return None
    module = BackboneWithFPN(
        body,
        return_layers={stage: str(index) for index, stage in enumerate(stages)},
        in_channels_list=[shape[1] for shape in laterals],
        out_channels=laterals[0][0],
        norm_layer=nn.BatchNorm2d if has_norm else None,
    )
    return _Backbone(module, title, sizes, levels)


def _single_level_backbone(state: State, source: str, choices: Choices) -> _Backbone | None:
    models = torchvision.models
    if "backbone.4.0.conv1.weight" in state:  # a ResNet's children in a Sequential, up to any of its stages
        stages = {rf"^backbone\.{stage + 3}\.": f"backbone.layer{stage}." for stage in (1, 2, 3, 4)}
        resnet, title = resnet_like(renamed(state, stages), "backbone", source)
        body = nn.Sequential(*list(resnet.children())[: count_of(state, "backbone")])
        body.out_channels = shape_of(state, _OBJECTNESS_WEIGHTS, source)[1]
        return _Backbone(body, title)
    if "backbone.18.0.weight" in state:
        body = models.mobilenet_v2().features
        body.out_channels = 1280
        return _Backbone(body, "MobileNetV2")
    if "backbone.28.weight" in state and "backbone.26.weight" in state:
        layers = models.vgg.make_layers(models.vgg.cfgs["D"])
        body = layers[:-1] if choices.pick("stride", 16, "backbone_stride") == 16 else layers
        body.out_channels = 512
        return _Backbone(body, "VGG16")
    return None


def _backbone(state: State, source: str, choices: Choices) -> _Backbone:
    has_pyramid = _has(state, "backbone.fpn.")
    backbone = _pyramid_backbone(state, source) if has_pyramid else _single_level_backbone(state, source, choices)
    if backbone is None:
        raise DetrtError(
            f"{source} is a Faster R-CNN whose backbone detrt cannot tell from its tensors. "
            f"Build the model in a function: detrt export package.module:function --weights {source}"
        )
    return backbone


def _fit_stem(backbone: nn.Module, state: State, source: str) -> int:
    """Gives the first convolution as many input channels as it was saved with, and returns that number."""
    name, stem = next((name, layer) for name, layer in backbone.named_modules() if isinstance(layer, nn.Conv2d))
    channels = state.get(f"backbone.{name}.weight", stem.weight).shape[1]  # loading names a missing tensor
    if channels not in (1, 3):
        raise DetrtError(f"{source} takes images of {channels} channels. detrt gives a model colour or grey frames.")
    if channels == 1:
        stem.in_channels = 1
        stem.weight = nn.Parameter(stem.weight[:, :1].detach().clone())
        give_luma(stem)
    return channels


def _by_level(values: Any, levels: int) -> list[tuple[float, ...]]:
    """A list of numbers for each level. A single list serves every level."""
    is_nested = isinstance(values[0], list | tuple)
    groups = [tuple(group) for group in values] if is_nested else [tuple(values)]
    return groups * levels if len(groups) == 1 else groups


def _anchors(per_cell: int, backbone: _Backbone, source: str, choices: Choices) -> AnchorGenerator:
    levels = backbone.rpn_levels
    standard = backbone.standard_sizes
    ratios = _by_level(choices.pick("aspect_ratios", (0.5, 1.0, 2.0)), levels)
    standard_fits = standard is not None and len(standard[0]) * len(ratios[0]) == per_cell
    if choices.known("anchor_sizes") is None and not standard_fits:
        raise DetrtError(
            f"{source} has {per_cell} anchors per cell on {levels} level(s). Their sizes are not in the weights, "
            f"and this model has no standard ones. {_ANCHOR_CURE}"
        )

    sizes = _by_level(choices.pick("anchor_sizes", standard), levels)
    is_one_size_a_level = len(set(sizes)) == 1 and len(sizes[0]) == levels and len(ratios[0]) == per_cell
    if is_one_size_a_level:
        sizes = [(size,) for size in sizes[0]]
    counts = [len(its_sizes) * len(its_ratios) for its_sizes, its_ratios in zip(sizes, ratios, strict=False)]
    if len(sizes) != len(ratios) or counts != [per_cell] * levels:
        raise DetrtError(
            f"Sizes {show(sizes)} and ratios {show(ratios)} do not give the {per_cell} anchors per cell on "
            f"{levels} level(s) that {source} has. {_ANCHOR_CURE}"
        )
    return AnchorGenerator(tuple(sizes), tuple(ratios))


def _box_head(state: State, channels: int, source: str) -> tuple[nn.Module, int]:
    """The head, and the side of the pooled features that it takes."""
    prefix = "roi_heads.box_head"
    if not count_of(state, prefix):
        width, inputs = shape_of(state, f"{prefix}.fc6.weight", source)
        return TwoMLPHead(inputs, width), math.isqrt(inputs // channels)
    convolutions = [len(value) for name, value in state.items() if name.startswith(prefix) and value.ndim == 4]
    width, inputs = shape_of(state, f"{prefix}.{len(convolutions) + 1}.weight", source)
    side = math.isqrt(inputs // (convolutions[-1] if convolutions else channels))
    return FastRCNNConvFCHead((channels, side, side), convolutions, [width], norm_layer=nn.BatchNorm2d), side


@torch.no_grad()
def _stride_of(backbone: nn.Module) -> int:
    side = 64
    return side // int(backbone.eval()(torch.zeros(1, 3, side, side)).shape[-1])


def _pooler(backbone: _Backbone, side: int, choices: Choices) -> MultiScaleRoIAlign:
    if not backbone.pyramid_levels and choices.pick("roi_pooling", "align") == "max":
        return RoIMaxPool(side, _stride_of(backbone.module))
    every_map = [str(level) for level in range(max(backbone.pyramid_levels, 1))]
    return MultiScaleRoIAlign(choices.pick("featmap_names", every_map), side, choices.pick("sampling_ratio", 2))


def build_faster_rcnn(state: State, source: str, choices: Choices) -> tuple[FasterRCNN, str]:
    """The loaded model, without any mask or keypoint head; and a description of the tensors' architecture."""
    state = renamed(state, OLD_NAMES)
    backbone = _backbone(state, source, choices)
    frame_channels = _fit_stem(backbone.module, state, source)
    channels = backbone.module.out_channels
    anchors_per_cell = shape_of(state, _OBJECTNESS_WEIGHTS, source)[0]
    classes, width = shape_of(state, CLASS_WEIGHTS, source)
    head, pooled_side = _box_head(state, channels, source)
    pooler = _pooler(backbone, pooled_side, choices)

    # The two MobileNetV3 models have the same tensors; only a name tells them apart.
    is_low_resolution = LOW_RESOLUTION in (choices.saved.get("model"), choices.saved.get("model_name"))
    standard_rule = FAMILY.torchvision_models[LOW_RESOLUTION].resize if is_low_resolution else STANDARD_RULE
    standard_proposals = 150 if is_low_resolution else 1000
    rule = choices.resize(standard_rule, certain=False)
    mean, std = choices.normalisation(frame_channels)
    model = FasterRCNN(
        backbone.module,
        min_size=rule.short_side,
        max_size=rule.long_side,
        fixed_size=rule.stretch,
        image_mean=mean,
        image_std=std,
        rpn_anchor_generator=_anchors(anchors_per_cell, backbone, source, choices),
        rpn_head=RPNHead(channels, anchors_per_cell, conv_depth=max(count_of(state, "rpn.head.conv"), 1)),
        rpn_pre_nms_top_n_test=choices.pick("candidates", standard_proposals, "rpn_pre_nms_top_n_test"),
        rpn_post_nms_top_n_test=choices.pick("proposals", standard_proposals, "rpn_post_nms_top_n_test"),
        rpn_nms_thresh=choices.pick("rpn_nms_thresh", 0.7),
        rpn_score_thresh=choices.pick("rpn_score_thresh", 0.05 if "MobileNetV3" in backbone.title else 0.0),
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
    architecture = f"{title_of(state)} {backbone.title}"
    load_strictly(model, box_tensors(state), source, architecture)
    return model, architecture
