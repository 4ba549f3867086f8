"""transformers' model between our input and our output, with fixed shapes."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from detrt.core.canvas import STRIDE, Size
from detrt.export.layers import Normalize, corners_of, cxcywh_to_xyxy, take_rows, valid_cells
from detrt.export.ops import Outputs
from detrt.export.queries import rank_by_sigmoid, rank_by_softmax
from detrt.families.hub.library import without_checks
from detrt.families.hub.processing import Selection


@dataclass(frozen=True)
class Framing:
    """How a canvas becomes the network's input."""

    size: Size  # the canvas is cut or padded to this
    is_masked: bool  # whether the network is told where the padding is
    boxes_span_padding: bool  # whether its boxes are shares of `size`, and not of the frame within it

    def inputs(self, pixels: Tensor, size: Tensor) -> dict[str, Tensor]:
        """transformers' arguments, from normalised pixels [B, 3, H, W] and each frame's `size` [B, 2] in them."""
        width, height = self.size
        pixels = pixels[:, :, :height, :width]
        if pixels.shape[2:] != (height, width):
            pixels = nn.functional.pad(pixels, (0, width - pixels.shape[3], 0, height - pixels.shape[2]))
        if not self.is_masked:
            return {"pixel_values": pixels}
        size = torch.where(size > 0, size, STRIDE)  # an unused slot of the batch would divide by zero
        columns, rows = valid_cells(size, width, height, stride=1)
        return {"pixel_values": pixels, "pixel_mask": (rows[:, :, None] * columns[:, None]).long()}

    def scale(self, size: Tensor) -> Tensor:
        """[B, 1, 4]: from the network's boxes to canvas pixels."""
        if self.boxes_span_padding:
            return torch.tensor([[self.size * 2]], dtype=torch.float32, device=size.device).expand(len(size), -1, -1)
        return corners_of(size)


class FixedHubModel(nn.Module):
    def __init__(self, model: nn.Module, normalize: Normalize, framing: Framing, selection: Selection) -> None:
        super().__init__()
        self.model = model
        self.normalize = normalize
        self.framing = framing
        self.selection = selection

    def forward(self, image: Tensor, size: Tensor) -> Outputs:
        with without_checks():
            outputs = self.model(**self.framing.inputs(self.normalize(image, size), size), return_dict=True)
        rank = rank_by_softmax if self.selection.softmax else rank_by_sigmoid
        best = rank(outputs.logits, size, self.selection.detections)
        xyxy = cxcywh_to_xyxy(outputs.pred_boxes) * self.framing.scale(size)
        return take_rows(xyxy, best.queries), best.scores, best.classes, best.counts
