"""Reads a model's RoI pooler into our operator."""

import math

import torch
from torch import Tensor, nn
from torchvision.ops import MultiScaleRoIAlign, roi_pool

from detrt.core.canvas import Size
from detrt.core.errors import DetrtError
from detrt.core.operators import MAX_LEVELS, MultiLevelRoIAlign


class RoIMaxPool(MultiScaleRoIAlign):
    """The max pooling of Fast R-CNN (Girshick, 2015) on one feature map, as torchvision's `box_roi_pool`."""

    def __init__(self, output_size: int = 7, stride: int = 16) -> None:
        super().__init__(["0"], output_size, sampling_ratio=0)
        self.stride = stride

    def forward(self, features: dict[str, Tensor], boxes: list[Tensor], image_shapes: object) -> Tensor:
        return roi_pool(features["0"], boxes, self.output_size, 1 / self.stride)


def pooled_levels(pooler: nn.Module, features: dict[str, Tensor]) -> list[str]:
    return [name for name in features if name in getattr(pooler, "featmap_names", features)]


def pool_on_canvas(pooler: nn.Module, features: dict[str, Tensor], boxes: Tensor, canvas: Size) -> Tensor:
    """torchvision guesses the scales from the first valid size that it sees, and keeps them.

    A small frame on a large canvas would mislead it; after this call it has the canvas's.
    """
    if isinstance(pooler, MultiScaleRoIAlign):
        pooler.map_levels = None
    return pooler(features, [boxes], [canvas[::-1]])


def read_pooler(pooler: nn.Module, features: dict[str, Tensor], canvas: Size) -> MultiLevelRoIAlign:
    levels = [features[name] for name in pooled_levels(pooler, features)]
    if not 0 < len(levels) <= MAX_LEVELS:
        raise DetrtError(f"The model pools from {len(levels)} feature maps; detrt takes 1 to {MAX_LEVELS}.")
    strides = [round(math.log2(canvas[1] / level.shape[2])) for level in levels]  # as powers of two
    scales = tuple(2.0**-stride for stride in strides)

    if type(pooler).forward is not MultiScaleRoIAlign.forward:  # the user's own: see what it does
        generator = torch.Generator().manual_seed(0)
        noise = {name: torch.randn(level.shape, generator=generator) for name, level in features.items()}
        boxes = (torch.rand(32, 2, 2, generator=generator) * torch.tensor(canvas)).sort(1).values.flatten(1)
        pooled = pool_on_canvas(pooler, noise, boxes, canvas)
        first = noise[pooled_levels(pooler, features)[0]]
        if torch.equal(pooled, roi_pool(first, [boxes], pooled.shape[2:], scales[0])):
            return MultiLevelRoIAlign(pooled.shape[2], pooled.shape[3], 0, 1, scales[:1], (0.0,))
        if not isinstance(pooler, MultiScaleRoIAlign):
            raise DetrtError(
                f"The model's {type(pooler).__name__} is neither a MultiScaleRoIAlign nor max pooling on one "
                "feature map, which are the poolers that detrt supports."
            )

    # Lin et al., 2017, eq. 1, solved for the area: k = floor(k0 + log2(sqrt(area) / 224) + 1e-6).
    min_areas = [
        (pooler.canonical_scale * 2 ** (level - pooler.canonical_level - 1e-6)) ** 2
        if level <= strides[-1]
        else torch.finfo(torch.float32).max
        for level in range(strides[0] + 1, strides[0] + len(strides))
    ]
    height, width = pooler.output_size
    return MultiLevelRoIAlign(height, width, max(pooler.sampling_ratio, 0), 0, scales, (0.0, *min_areas))
