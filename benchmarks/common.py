"""The peers' own models and preprocessing, and interleaved timing."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision

from detrt.detections import Detections, Image
from detrt.files import SAMPLE_PHOTO
from detrt.runtime.sources import read_image

DETR = "facebook/detr-resnet-50"
FASTER_RCNN = "fasterrcnn_resnet50_fpn"


def torchvision_model(weights: Path) -> Any:
    state = torch.load(weights, weights_only=True)
    classes = len(state["roi_heads.box_predictor.cls_score.weight"])
    model = torchvision.models.get_model(FASTER_RCNN, weights=None, weights_backbone=None, num_classes=classes)
    model.load_state_dict(state)
    return model.eval()


def seeded_faster_rcnn(classes: int = 91) -> Any:
    """Untrained, but scaled so that activations are tame and a few hundred boxes pass the score threshold."""
    torch.manual_seed(0)
    model = torchvision.models.get_model(FASTER_RCNN, weights=None, weights_backbone=None, num_classes=classes)
    pixels = rgb_tensor(read_image(SAMPLE_PHOTO)) / 255
    with torch.no_grad():
        for name, layer in model.backbone.named_modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.fill_(0.2 if name.endswith("bn3") else 1.0)
        model.backbone.train()(model.transform.normalize(pixels)[None])  # sets the batch-norm statistics
        scorer, logits = model.roi_heads.box_predictor.cls_score, []
        with scorer.register_forward_hook(lambda _, __, output: logits.append(output)):
            model.eval()([pixels])
        spread = 1.5 / logits[0].std(0)
        scorer.weight *= spread[:, None]
        scorer.bias.copy_((scorer.bias - logits[0].mean(0)) * spread)
        scorer.bias[0] += 7.5 if classes > 20 else 4.5
    return model


def transformers_model() -> tuple[Any, Any]:
    from transformers import DetrForObjectDetection, DetrImageProcessor

    return DetrForObjectDetection.from_pretrained(DETR).eval(), DetrImageProcessor.from_pretrained(DETR)


def rgb_tensor(frame: Image) -> torch.Tensor:
    """uint8 [3, H, W]."""
    return torch.from_numpy(frame).permute(2, 0, 1).flip(0)


def as_detections(boxes: Any, scores: Any, classes: Any) -> Detections:
    return Detections(np.asarray(boxes, np.float32), np.asarray(scores, np.float32), np.asarray(classes, np.int32))


def detr_detections(logits: torch.Tensor, cxcywh: torch.Tensor, size: tuple[int, int]) -> Detections:
    """transformers' post-processing for one image, in pixels of `size`."""
    scores, classes = logits.float().softmax(-1)[:, :-1].max(-1)
    boxes = torchvision.ops.box_convert(cxcywh.float(), "cxcywh", "xyxy").cpu() * torch.tensor(size * 2)
    return as_detections(boxes, scores.cpu(), classes.cpu())


def interleave(contenders: Mapping[str, Callable[[Image], object]], frames: Sequence[Image], warm_up: int = 2) -> None:
    """Prints each contender's time per frame. They take turns on every frame, in a rotating order."""
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn, frame in enumerate([frames[0]] * warm_up + list(frames)):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            began = time.perf_counter()
            contenders[name](frame)
            if turn >= warm_up:
                times[name].append(1000 * (time.perf_counter() - began))
    for name, samples in times.items():
        median = statistics.median(samples)
        ratio = median / statistics.median(times[names[0]])
        print(f"  {name:44} {median:9.2f} ms  ({min(samples):.2f} to {max(samples):.2f})  {ratio:.2f}x")
