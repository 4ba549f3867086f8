"""Reads a model's RoI pooler into our operator."""

import math

import torch
from torch import Tensor, nn
from torchvision.ops import MultiScaleRoIAlign, roi_pool

from detrt.core.canvas import Size
from detrt.core.errors import DetrtError
from detrt.core.operators import MAX_LEVELS, MultiLevelRoIAlign


def pooled_levels(pooler: nn.Module, features: dict[str, Tensor]) -> list[str]:
    """The names of the feature maps that it pools from."""
    return [name for name in features if name in getattr(pooler, "featmap_names", features)]


def pool_on_canvas(pooler: nn.Module, features: dict[str, Tensor], boxes: Tensor, canvas: Size) -> Tensor:
    """Pools `boxes`, and leaves the pooler with the scales of `canvas`.

    torchvision guesses the scales from the first size that it sees, and keeps them. A small frame on a large canvas
    would mislead it.
    """
    if isinstance(pooler, MultiScaleRoIAlign):
        pooler.map_levels = None
    return pooler(features, [boxes], [canvas[::-1]])


def read_pooler(pooler: nn.Module, features: dict[str, Tensor], canvas: Size) -> MultiLevelRoIAlign:
    maps = [features[name] for name in pooled_levels(pooler, features)]
    if not 0 < len(maps) <= MAX_LEVELS:
        raise DetrtError(f"The model pools from {len(maps)} feature maps; detrt takes 1 to {MAX_LEVELS}.")
    levels = [round(math.log2(canvas[1] / each.shape[2])) for each in maps]  # level k has a stride of 2^k
    scales = tuple(2.0**-level for level in levels)

    is_users_own = type(pooler).forward is not MultiScaleRoIAlign.forward
    if is_users_own and (max_pooling := _as_max_pooling(pooler, features, canvas, scales[0])):
        return max_pooling
    if not isinstance(pooler, MultiScaleRoIAlign):
        raise DetrtError(
            f"The model's {type(pooler).__name__} is neither a MultiScaleRoIAlign nor max pooling on one "
            "feature map, which are the poolers that detrt supports."
        )
    height, width = pooler.output_size
    return MultiLevelRoIAlign(height, width, max(pooler.sampling_ratio, 0), 0, scales, _min_areas(pooler, levels))


def _as_max_pooling(
    pooler: nn.Module, features: dict[str, Tensor], canvas: Size, scale: float
) -> MultiLevelRoIAlign | None:
    """The operator, if the pooler does to noise what max pooling on its first map does."""
    generator = torch.Generator().manual_seed(0)
    noise = {name: torch.randn(level.shape, generator=generator) for name, level in features.items()}
    corners = torch.rand(32, 2, 2, generator=generator) * torch.tensor(canvas)
    boxes = corners.sort(1).values.flatten(1)
    pooled = pool_on_canvas(pooler, noise, boxes, canvas)
    first_map = noise[pooled_levels(pooler, features)[0]]
    height, width = pooled.shape[2:]
    if not torch.equal(pooled, roi_pool(first_map, [boxes], (height, width), scale)):
        return None
    return MultiLevelRoIAlign(height, width, 0, 1, (scale,), (0.0,))


def _min_areas(pooler: MultiScaleRoIAlign, levels: list[int]) -> tuple[float, ...]:
    """The least area of a box that each map pools.

    Lin et al., 2017, eq. 1, solved for the area: k = floor(k0 + log2(sqrt(area) / 224) + 1e-6).
    """
    areas = [0.0]
    for level in range(levels[0] + 1, levels[0] + len(levels)):
        side = pooler.canonical_scale * 2 ** (level - pooler.canonical_level - 1e-6)
        areas.append(side**2 if level <= levels[-1] else torch.finfo(torch.float32).max)
    return tuple(areas)
