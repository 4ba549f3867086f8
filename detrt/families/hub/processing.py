"""Reads from an image processor what it does to a frame, and how it makes detections of the model's output."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL.Image import Resampling

from detrt.core.canvas import ResizeRule, Size
from detrt.core.errors import DetrtError
from detrt.export import hub
from detrt.export.colours import Colours
from detrt.export.loaded import Prediction

_PROBE_SIDE = 8


@dataclass(frozen=True)
class Selection:
    """The post-processing."""

    softmax: bool  # each query gives its best class, and has a slot for no object; else each class is a sigmoid
    detections: int


def _size_settings(processor: Any) -> dict[str, Any]:
    return {"size": dict(processor.size or {}), "do_resize": processor.do_resize}


def resize_rule(processor: Any, source: str) -> ResizeRule | None:
    """None if it leaves frames at their size."""
    rule = hub.resize_rule(_size_settings(processor))
    if rule is None:
        return None
    if processor.resample != Resampling.BILINEAR:
        raise DetrtError(
            f"The image processor of {source} resizes by the {Resampling(processor.resample).name.lower()} filter, "
            "and detrt has only the bilinear one. To accept the difference, set its resample to 2."
        )
    if rule.stretch:
        rule = replace(rule, short_side=min(rule.stretch), long_side=max(rule.stretch))
    return rule if _antialiases(processor) else replace(rule, style="torchvision")


def size_limit(processor: Any) -> Size | None:
    """The size that every frame must fit in, if there is one."""
    return hub.size_limit(_size_settings(processor))


def padded_size(processor: Any) -> Size | None:
    """The size to which it pads every frame, if there is one."""
    size = processor.pad_size if processor.do_pad else None
    return (size["width"], size["height"]) if size else None


def _antialiases(processor: Any) -> bool:
    """No setting says so. Shrunk without it, lines that are far enough apart fall between the samples."""
    lines = np.zeros((4 * _PROBE_SIDE, 4 * _PROBE_SIDE, 3), np.uint8)
    lines[::4] = 255
    size = {"height": _PROBE_SIDE, "width": _PROBE_SIDE}
    result = processor(lines, size=size, do_normalize=False, do_pad=False, return_tensors="pt")
    return bool(result["pixel_values"].max() > 0)


def colours(processor: Any) -> Colours:
    """Its rescaling and its normalisation, as one step."""
    white = 255 * processor.rescale_factor if processor.do_rescale else 255
    mean = np.broadcast_to(processor.image_mean if processor.do_normalize else 0, 3)
    std = np.broadcast_to(processor.image_std if processor.do_normalize else 1, 3)
    return Colours(tuple((mean / white).tolist()), tuple((std / white).tolist()))


def selection(processor: Any, queries: int, slots: int) -> Selection:
    """Found by calling its post-processing on logits that are all 1, of which a softmax and a sigmoid differ."""
    outputs = SimpleNamespace(logits=torch.ones(1, queries, slots), pred_boxes=torch.ones(1, queries, 4))
    try:
        (found,) = processor.post_process_object_detection(outputs, threshold=-1.0)
    except IndexError:  # a softmax over one slot leaves no class
        return Selection(softmax=True, detections=queries)
    is_sigmoid = torch.isclose(found["scores"][0], torch.tensor(1.0).sigmoid())
    return Selection(softmax=not is_sigmoid, detections=len(found["scores"]))


def post_processed(processor: Any, outputs: Any, size: Size, chosen: Selection) -> Prediction:
    """One frame's best boxes, in pixels of `size`, with their scores and classes."""
    (found,) = processor.post_process_object_detection(outputs, threshold=-1.0, target_sizes=[size[::-1]])
    best = found["scores"].argsort(descending=True, stable=True)[: chosen.detections]
    return Prediction(found["boxes"][best], found["scores"][best], found["labels"][best])
