"""Panoptic DETR as the export workflow sees it."""

from dataclasses import replace

import torch

from detrt.core.canvas import Size
from detrt.core.detections import Detections, Image, rescale, size_of
from detrt.core.manifest import Manifest
from detrt.core.segments import Segments
from detrt.export.families import DetrFamily
from detrt.export.layers import take_rows
from detrt.export.panoptic import PanopticDetr
from detrt.export.settings import Choices


class PanopticFamily(DetrFamily):
    model: PanopticDetr

    def trim(self, choices: Choices) -> None:
        """The masks belong to the last decoder layer's queries, in their order. So it has nothing to spare."""

    def manifest(self, canvas: Size, batch: int, max_detections: int) -> Manifest:
        return replace(super().manifest(canvas, batch, max_detections), panoptic=self.model.panoptic)

    @torch.no_grad()
    def reference(self, frame: Image, size: Size, canvas: Size) -> Detections:
        model, pixels, sizes = self.model, self.pixels(frame, size, canvas), torch.tensor([size])
        if self.original is None:
            logits, cxcywh, masks = model.segment(pixels, sizes)
        else:
            logits, cxcywh, masks = self.run_original(pixels, size)[:3]
            cxcywh = model.as_cxcywh(cxcywh)
            best = model.rank(logits, sizes)[2][:, : model.panoptic.queries]
            masks = take_rows(masks.flatten(2), best).unflatten(2, masks.shape[2:])
        outputs = model.select(logits, cxcywh, sizes)[:3]
        boxes, scores, classes, winners, areas = (
            tensor[0].numpy() for tensor in (*outputs, *model.compete(masks, outputs[1], sizes))
        )
        segments = Segments.settle(winners, areas, scores, classes, (size, size_of(frame)), model.panoptic)
        return Detections(rescale(boxes, size, size_of(frame)), scores, classes, self.labels, segments)
