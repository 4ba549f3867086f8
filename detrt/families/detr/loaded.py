"""A DETR with its weights and settings."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import batched_nms

from detrt.core.canvas import ResizeRule, Size
from detrt.core.detections import Detections, Image, rescale, size_of
from detrt.core.segments import Segments
from detrt.datasets.labels import Labels
from detrt.export.backbones import swap_red_and_blue
from detrt.export.colours import Colours
from detrt.export.layers import Normalize, take_rows
from detrt.export.loaded import LoadedModel, Prediction
from detrt.export.ops import Operators
from detrt.export.queries import Suppressed, decoder_ladders, kept_layers
from detrt.export.settings import Choices
from detrt.families.detr import FAMILY
from detrt.families.detr.mask_head import PanopticDetr
from detrt.families.detr.network import Detr
from detrt.families.detr.weights import BOX_FORMAT_KEY, is_dilated
from detrt.tuning.levers import Ladders, Levers


class LoadedDetr(LoadedModel):
    family = FAMILY.name
    major_doubts = MappingProxyType({"box_format": ("xywh", "xyxy")})
    minor_doubts = MappingProxyType({"dilation": (True,), "auxiliary_loss": (True,)})
    assumption_phrases = MappingProxyType({"box_format": "boxes as {}"})

    model: Detr
    nms_iou: float | None = None
    original: nn.Module | None = None  # the user's live transformers model: a better reference than ours
    took_bgr = False

    def __init__(self, model: Detr, source: str, resize: ResizeRule) -> None:
        self.model = model.eval()
        self.source = source
        self.resize = resize
        self.labels = [f"class_{i}" for i in range(model.config.classes)]
        self.mean = model.config.mean
        self.std = model.config.std

    def take_colours(self, colours: Colours) -> None:
        """Normalises with `colours`. A network that took BGR has its weights reordered to take RGB."""
        rgb = colours.in_rgb_order()
        self.mean = rgb.mean
        self.std = rgb.std
        self.model.config = replace(self.model.config, mean=rgb.mean, std=rgb.std)
        self.model.normalize = Normalize(rgb.mean, rgb.std)
        self.took_bgr = colours.bgr
        if colours.bgr:
            swap_red_and_blue(self.model.backbone)

    def fixed_shape(self, canvas: Size, ops: Operators) -> nn.Module:
        if self.nms_iou is None:
            return self.model
        config = self.model.config
        return Suppressed(self.model, config.classes, config.detections, float(self.nms_iou), ops)

    def trim(self, choices: Choices) -> None:
        self.nms_iou = choices.given("nms_iou")
        layers = kept_layers(choices, len(self.model.decoder), self.source)
        del self.model.decoder[layers:]
        if self.original is not None:
            del self.original.model.decoder.layers[layers:]

    def ladders(self, given: Levers) -> Ladders:
        return decoder_ladders(len(self.model.decoder), given)

    def own_settings(self, shared: Mapping[str, Any]) -> dict[str, Any]:
        config = self.model.config
        saved: dict[str, Any] = {}
        if config.norm_each_layer:
            saved["auxiliary_loss"] = True
        if config.box_format != "cxcywh":
            saved[BOX_FORMAT_KEY] = config.box_format
        saved["nheads"] = config.encoder.heads
        saved["decoder_attention_heads"] = config.decoder.heads
        saved["dilation"] = is_dilated(self.model.backbone)
        return saved

    def predict(self, pixels: Tensor, size: Size) -> Prediction:
        sizes = torch.tensor([size])
        if self.original is None:
            logits, cxcywh = self.model.predict(pixels, sizes)
        else:
            logits, own_boxes = self.run_original(pixels, size)[:2]
            cxcywh = self.model.as_cxcywh(own_boxes)
        boxes, scores, classes, _ = self.model.select(logits, cxcywh, sizes)
        kept = slice(None) if self.nms_iou is None else batched_nms(boxes[0], scores[0], classes[0], self.nms_iou)
        return Prediction(boxes[0, kept], scores[0, kept], classes[0, kept])

    def run_original(self, pixels: Tensor, size: Size) -> Any:
        assert self.original is not None
        width, height = size
        mask = torch.zeros(1, *pixels.shape[2:], dtype=torch.long)
        mask[:, :height, :width] = 1
        return self.original(pixel_values=pixels.flip(1) if self.took_bgr else pixels, pixel_mask=mask)


class LoadedPanopticDetr(LoadedDetr):
    model: PanopticDetr

    def __init__(self, model: PanopticDetr, source: str, resize: ResizeRule) -> None:
        super().__init__(model, source, resize)
        self.panoptic = model.panoptic

    def trim(self, choices: Choices) -> None:
        """Nothing can be taken out: the masks belong to the last decoder layer's queries, in their order."""

    def padded_labels(self, given: Labels) -> Labels:
        """The published models have 250 slots for ids up to 200."""
        if isinstance(given, Mapping) and len(given) < len(self.labels):
            return {len(self.labels) - 1: self.labels[-1], **given}
        return given

    def _segment(self, pixels: Tensor, size: Size) -> tuple[Tensor, Tensor, Tensor]:
        """The result of `PanopticDetr.segment`, from the user's own model if there is one."""
        sizes = torch.tensor([size])
        if self.original is None:
            return self.model.segment(pixels, sizes)
        logits, own_boxes, masks = self.run_original(pixels, size)[:3]
        best_masks = take_rows(masks.flatten(2), self.model.masked_queries(logits, sizes))
        return logits, self.model.as_cxcywh(own_boxes), best_masks.unflatten(2, masks.shape[2:])

    @torch.no_grad()
    def reference(self, frame: Image, size: Size, canvas: Size) -> Detections:
        sizes = torch.tensor([size])
        logits, cxcywh, masks = self._segment(self.pixels(frame, size, canvas), size)
        boxes, scores, classes, _ = self.model.select(logits, cxcywh, sizes)
        winners, areas = self.model.compete(masks, scores, sizes)
        boxes, scores, classes, winners, areas = (each[0].numpy() for each in (boxes, scores, classes, winners, areas))
        segments = Segments.settle(winners, areas, scores, classes, (size, size_of(frame)), self.model.panoptic)
        return Detections(rescale(boxes, size, size_of(frame)), scores, classes, self.labels, segments)
