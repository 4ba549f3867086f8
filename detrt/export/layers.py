"""The pieces from which a family builds its fixed-shape model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Normalize(nn.Module):
    """uint8 BGR [B, H, W, 3] to normalised RGB [B, 3, H, W], zero outside the valid `size`."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("gain", 1 / (255 * torch.tensor(std).view(-1, 1, 1)), persistent=False)

    def forward(self, image: Tensor, size: Tensor) -> Tensor:
        blue, green, red = image.float().permute(0, 3, 1, 2).split(1, 1)  # TensorRT transposes no uint8
        columns, rows = valid_cells(size, image.shape[2], image.shape[1], stride=1)
        inside = rows[:, None, :, None] * columns[:, None, None, :]  # [B, 1, H, W]
        rgb = torch.cat([red, green, blue], 1)
        return (rgb - self.mean) * self.gain * inside


def valid_cells(size: Tensor, width: int, height: int, stride: int) -> tuple[Tensor, Tensor]:
    """1.0 for the columns [B, width] and rows [B, height] of a grid that start inside the frame."""
    limit = size.float()  # [B, 2]: width, height
    starts = torch.arange(max(width, height), dtype=torch.float32, device=size.device) * stride
    return (starts[:width] < limit[:, :1]).float(), (starts[:height] < limit[:, 1:]).float()


def corners_of(size: Tensor) -> Tensor:
    """[B, 2] to [B, 1, 4]: width, height, width, height."""
    return torch.cat([size, size], 1).float()[:, None]


def xyxy_to_cxcywh(boxes: Tensor) -> Tensor:
    low, high = boxes.split(2, -1)
    return torch.cat([low + 0.5 * (high - low), high - low], -1)


def cxcywh_to_xyxy(boxes: Tensor) -> Tensor:
    centre, sides = boxes.split(2, -1)
    return torch.cat([centre - 0.5 * sides, centre + 0.5 * sides], -1)


def take_rows(values: Tensor, index: Tensor) -> Tensor:
    """values [B, N, C] at index [B, K]."""
    return values.gather(1, index[..., None].expand(-1, -1, values.shape[2]))
