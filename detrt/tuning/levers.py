"""The ways to make a model cheaper. Each is an option of `detrt export`, and has a ladder of settings to try."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from detrt.core.canvas import STRIDE, Size
from detrt.core.errors import DetrtError

Levers = Mapping[str, float]  # by the name of the export's option
Ladders = dict[str, list[Levers]]  # by title; each setting is cheaper than the one before

FITTED = ("pyramid_channels", "prune", "low_rank", "int8_share")  # these need frames, and apply in this order
SAVED_SHARES = ("prune", "low_rank")

# The titles of the two ladders that the search treats apart.
INT8 = "INT8"
SIZE = "input size"

_PYRAMID_SHARES = (5 / 8, 3 / 8, 2 / 8, 3 / 16)
_SIZE_SHARES = (0.92, 0.84, 0.76, 0.68, 0.6, 0.52, 0.44, 0.36)
_SPLIT_SHARES = (0.05, 0.1, 0.15, 0.22, 0.3)
_PRUNED_SHARES = (0.03, 0.07, 0.12, 0.2, 0.3, 0.45)


class UnusableError(DetrtError):
    """A lever cannot go that far on this model."""


def in_order(levers: Levers) -> dict[str, float]:
    """As they apply: the size, the family's own, the final NMS, and then those that are fitted."""
    own = sorted(levers.keys() - {"short_side", "nms_iou", *FITTED})
    return {name: levers[name] for name in ("short_side", *own, "nms_iou", *FITTED) if name in levers}


def traced_levers(settings: Mapping[str, Any], own: Sequence[str]) -> dict[str, float]:
    """The levers among an export's settings. `own` names those of the model's family."""
    return in_order({name: settings[name] for name in ("short_side", *own, "nms_iou") if name in settings})


def scaled_canvas(canvas: Size, scale: float) -> Size:
    """A side is rounded down if that shrinks a frame by 3% at most."""
    width, height = (max(math.ceil(0.97 * scale * side / STRIDE), 1) * STRIDE for side in canvas)
    return width, height


def head_ladders(own: Ladders, pyramid: int) -> Ladders:
    """For what follows the backbone: the family's `own`, and one for a pyramid of so many channels, or 0."""
    ladders = dict(own)
    widths = dict.fromkeys(8 * round(share * pyramid / 8) for share in _PYRAMID_SHARES)
    ladders["pyramid"] = [{"pyramid_channels": width} for width in widths if 0 < width < pyramid]
    return {title: rungs for title, rungs in ladders.items() if rungs}


def trunk_ladders(short_side: int | None, canvas: Size) -> Ladders:
    """For the whole network, the most rewarding first. With no `short_side`, the size is settled."""
    ladders: Ladders = {INT8: [{"int8_share": 1.0}]}
    if short_side:
        sides = dict.fromkeys(STRIDE * round(share * min(canvas) / STRIDE) for share in _SIZE_SHARES)
        scaled = (round(short_side * side / min(canvas)) for side in sides if side < min(canvas))
        ladders[SIZE] = [{"short_side": side} for side in scaled if side >= 2 * STRIDE]
    ladders["low rank"] = [{"low_rank": share} for share in _SPLIT_SHARES]
    return ladders | {"channels": [{"prune": share} for share in _PRUNED_SHARES]}
