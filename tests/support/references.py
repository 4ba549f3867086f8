"""What torchvision and transformers themselves detect."""

from collections.abc import Callable

import torch
from torchvision.models.detection.image_list import ImageList

from detrt.core.canvas import Size
from detrt.core.detections import Detections, Image, size_of
from detrt.families.faster_rcnn.network import features_of
from detrt.runtime.cpu.backend import resize
from tests.support import peers as common

Reference = Callable[[Image, Size | None], Detections]  # a raw frame, or a scaled one and its canvas


def _padded(pixels: torch.Tensor, canvas: Size) -> torch.Tensor:
    return torch.nn.functional.pad(pixels, (0, canvas[0] - pixels.shape[-1], 0, canvas[1] - pixels.shape[-2]))


def torchvision_reference(model: torch.nn.Module) -> Reference:
    @torch.no_grad()
    def detect(frame: Image, canvas: Size | None) -> Detections:
        pixels = common.rgb_tensor(frame) / 255
        if canvas is None:
            (found,) = model([pixels])
        else:
            images = ImageList(_padded(model.transform.normalize(pixels)[None], canvas), [frame.shape[:2]])
            features = features_of(model.backbone, images.tensors)
            (found,), _ = model.roi_heads(features, model.rpn(images, features)[0], images.image_sizes)
        return common.as_detections(found["boxes"], found["scores"], found["labels"])

    return detect


def transformers_reference(model: torch.nn.Module, processor: Callable[..., dict]) -> Reference:
    @torch.no_grad()
    def detect(frame: Image, canvas: Size | None) -> Detections:
        inputs = processor(common.rgb_tensor(frame), do_resize=canvas is None, return_tensors="pt")
        output = model(**{name: _padded(value, canvas) if canvas else value for name, value in inputs.items()})
        size = size_of(frame)
        return common.detr_detections(output.logits[0], output.pred_boxes[0], size).rescaled(size, size)

    return detect


def scaled_frames_and_references(model, manifest, frames):
    """Frames that are already at the model's scale, and torchvision's detections on the same canvas."""
    for _ in range(2):  # scaling a scaled frame can lose a last pixel
        frames = [resize(frame, manifest.resize.fitted(size_of(frame), manifest.canvas), False) for frame in frames]
    assert all(manifest.resize.fitted(size_of(frame), manifest.canvas) == size_of(frame) for frame in frames)
    return frames, [torchvision_reference(model)(frame, manifest.canvas) for frame in frames]
