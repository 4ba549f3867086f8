"""One of every supported architecture, with weights that give detections where no trained ones can be had."""

import copy
from typing import Any

import cv2
import torch
import torchvision
from torch import nn
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

from detrt.core.files import SAMPLE_PHOTO
from detrt.video.sources import read_image
from tests.support import peers as common


@torch.no_grad()
def enliven(model: Any) -> Any:
    """Scales an untrained Faster R-CNN, so that activations are tame and a few hundred boxes pass its threshold."""
    pixels = common.rgb_tensor(cv2.resize(read_image(SAMPLE_PHOTO), (256, 256))) / 255
    sizes = model.transform.min_size, model.transform.max_size
    model.transform.min_size, model.transform.max_size = (256,), 256
    model.eval()
    for name, layer in model.named_modules():
        if isinstance(layer, nn.BatchNorm2d):  # takes its statistics from the one pass below
            layer.momentum = 1.0
            layer.train().weight.fill_(0.2 if name.endswith("bn3") else 1.0)
            layer.bias.fill_(1.0)

    def standardise(layer: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        if layer in targets:
            spread, centre = targets.pop(layer)
            gain = spread / output.transpose(0, 1).flatten(1).std(1)
            layer.weight.transpose(0, -1).mul_(gain)
            layer.bias.sub_(output.transpose(0, 1).flatten(1).mean(1)).mul_(gain).add_(centre)
        return layer.forward(*inputs)

    rpn, predictor = model.rpn.head, model.roi_heads.box_predictor
    targets = {
        rpn.cls_logits: (0.5, 0),
        rpn.bbox_pred: (0.1, 0),
        predictor.cls_score: (1.5, 0),
        predictor.bbox_pred: (1, 0),
    }
    hooks = [layer.register_forward_hook(standardise) for layer in targets]
    model([pixels])
    for hook in hooks:
        hook.remove()
    predictor.cls_score.bias[0] += 4.5
    model.transform.min_size, model.transform.max_size = sizes
    return model.eval()


def torchvision_detector(name: str, classes: int = 91, **options: Any) -> Any:
    torch.manual_seed(0)
    return enliven(
        torchvision.models.get_model(name, weights=None, weights_backbone=None, num_classes=classes, **options)
    )


def classic_detector(name: str, head_width: int | None = 128) -> Any:
    """With None, it keeps its own box head, which holds most of its weights."""
    from examples import classic

    torch.manual_seed(0)
    model = getattr(classic, name)()
    if head_width:
        model.roi_heads.box_head = TwoMLPHead(model.roi_heads.box_head.fc6.in_features, head_width)
        model.roi_heads.box_predictor = FastRCNNPredictor(head_width, classic.CLASSES)
    for layer in model.backbone.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return enliven(model)


@torch.no_grad()
def detr_variant(trained: Any, deep: bool = False, dilation: bool = False) -> Any:
    """The trained DETR-R50 dilated, or deepened to R101 with seeded blocks that change it only a little."""
    import transformers

    backbone = transformers.TimmBackboneConfig(
        backbone="resnet101" if deep else "resnet50", out_indices=[1, 2, 3, 4], output_stride=16 if dilation else None
    )
    config = copy.deepcopy(trained.config)
    config.backbone_config, config.dilation = backbone, dilation
    torch.manual_seed(0)
    model = transformers.DetrForObjectDetection(config).eval()
    state = model.state_dict()
    for name in model.load_state_dict(trained.state_dict(), strict=False).missing_keys:
        if name.endswith("bn3.weight"):
            state[name].fill_(0.01)
    return model


def seeded_detr() -> Any:
    """DETR-R50 with no download. Its time does not depend on its weights."""
    import transformers

    torch.manual_seed(0)
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(out_features=["stage4"]), num_labels=91)
    model = transformers.DetrForObjectDetection(config).eval()
    for name, value in model.state_dict().items():
        if name.endswith("layer.2.normalization.weight"):  # or the residual sums would pass FP16's range
            value.fill_(0.2)
    return model
