"""How a frame is scaled onto a model's fixed canvas. Every size is (width, height) in pixels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from detrt.core.errors import DetrtError

Size = tuple[int, int]

STRIDE = 32
MAX_CANVAS_SIDE = 4096


def round_canvas(size: Size) -> Size:
    """Rounds each side up to a multiple of the backbone's stride."""
    width, height = size
    if not 0 < min(size) <= max(size) <= MAX_CANVAS_SIDE:
        raise DetrtError(
            f"A canvas of {width}x{height} is out of range. Keep each side between 1 and {MAX_CANVAS_SIDE}."
        )
    return math.ceil(width / STRIDE) * STRIDE, math.ceil(height / STRIDE) * STRIDE


@dataclass(frozen=True)
class ResizeRule:
    """The resize that a model was trained with. The two libraries round and filter differently."""

    style: Literal["torchvision", "detr"]
    short_side: int = 800
    long_side: int = 1333
    stretch: Size | None = None  # for a model trained on frames stretched to this size

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "ResizeRule":
        """From its JSON, in which a size is a list."""
        stretch = fields["stretch"]
        return replace(cls(**fields), stretch=stretch and tuple(stretch))

    @property
    def antialias(self) -> bool:
        return self.style == "detr"

    def with_short_side(self, short_side: int) -> "ResizeRule":
        """The same rule at another resolution; the limit on the long side keeps its proportion."""
        return replace(self, short_side=short_side, long_side=round(self.long_side * short_side / self.short_side))

    def scaled(self, frame: Size) -> Size:
        """The size that the model's own library would give this frame, to the pixel."""
        if self.stretch:
            return self.stretch
        short, long = sorted(frame)
        if self.style == "torchvision":
            scale = min(self.short_side / short, self.long_side / long)
            short, long = int(short * scale), int(long * scale)
        else:
            too_long = long / short * self.short_side > self.long_side
            target = self.long_side * short / long if too_long else self.short_side
            if round(target) != short:
                short, long = round(target), int(target * long / short)
        short = max(short, 1)
        return (long, short) if frame[0] >= frame[1] else (short, long)

    def fitted(self, frame: Size, canvas: Size) -> Size:
        """The scaled size, shrunk further only if the canvas cannot hold it."""
        width, height = self.scaled(frame)
        shrink = min(canvas[0] / width, canvas[1] / height, 1.0)
        return max(round(width * shrink), 1), max(round(height * shrink), 1)

    def poor_fit(self, frame: Size, canvas: Size) -> str | None:
        """A warning, if the canvas shrinks such frames or is mostly padding for them."""
        width, height = self.fitted(frame, canvas)
        frames = f"{frame[0]}x{frame[1]} frames"
        share = width / self.scaled(frame)[0]
        if share < 0.95:
            problem = f"shrinks {frames} to {share:.0%} of the size it was trained for, which costs accuracy"
        elif 2 * width * height < canvas[0] * canvas[1]:
            problem = f"is mostly padding for {frames}, which wastes time"
        else:
            return None
        return f"The model's {canvas[0]}x{canvas[1]} canvas {problem}. Export it with --like SOURCE."

    def canvas_for(self, frame: Size | None = None) -> Size:
        """The smallest canvas for `frame`; by default, one that holds every landscape frame."""
        if not frame:
            return round_canvas(self.stretch or (self.long_side, self.short_side))
        if min(frame) < 1:
            raise DetrtError(f"{frame} is not a frame size. Give (width, height) in pixels.")
        return round_canvas(self.scaled(frame))
