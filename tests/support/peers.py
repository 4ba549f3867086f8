"""The peers' own models and preprocessing, and interleaved timing."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision

from detrt.core.detections import Detections, Image
from detrt.evaluation.latency import take_turns

DETR = "facebook/detr-resnet-50"
FASTER_RCNN = "fasterrcnn_resnet50_fpn"


def torchvision_model(weights: Path) -> Any:
    state = torch.load(weights, weights_only=True)
    classes = len(state["roi_heads.box_predictor.cls_score.weight"])
    model = torchvision.models.get_model(FASTER_RCNN, weights=None, weights_backbone=None, num_classes=classes)
    model.load_state_dict(state)
    return model.eval()


def transformers_model() -> tuple[Any, Any]:
    from transformers import DetrForObjectDetection, DetrImageProcessor

    return DetrForObjectDetection.from_pretrained(DETR).eval(), DetrImageProcessor.from_pretrained(DETR)


def rgb_tensor(frame: Image) -> torch.Tensor:
    """uint8 [3, H, W]."""
    return torch.from_numpy(np.require(frame, requirements="W")).permute(2, 0, 1).flip(0)


def as_detections(boxes: Any, scores: Any, classes: Any) -> Detections:
    return Detections(np.asarray(boxes, np.float32), np.asarray(scores, np.float32), np.asarray(classes, np.int32))


def detr_detections(logits: torch.Tensor, cxcywh: torch.Tensor, size: tuple[int, int]) -> Detections:
    """transformers' post-processing for one image, in pixels of `size`."""
    scores, classes = logits.float().softmax(-1)[:, :-1].max(-1)
    boxes = torchvision.ops.box_convert(cxcywh.float(), "cxcywh", "xyxy").cpu() * torch.tensor(size * 2)
    return as_detections(boxes, scores.cpu(), classes.cpu())


def interleave(
    contenders: Mapping[str, Callable[[Image], object]],
    frames: Sequence[Image],
    warm_up: int,
    notes: Mapping[str, str] | None = None,
) -> None:
    """Prints each contender's time per frame. They take turns on every frame, in a rotating order."""
    times = take_turns(contenders, frames, warm_up)
    first_median = statistics.median(next(iter(times.values())))
    for name, samples in times.items():
        median = statistics.median(samples)
        spread = f"({min(samples):.3f} to {max(samples):.3f})"
        note = (notes or {}).get(name, "")
        print(f"  {name:52} {median:9.3f} ms  {spread}  {median / first_median:.2f}x  {note}", flush=True)
