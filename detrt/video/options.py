"""What a user may ask of a source. Each is a flag of `run`, a keyword of `Detector.stream` and a key in TOML."""

from dataclasses import dataclass
from typing import Annotated

from detrt.core.canvas import Size
from detrt.core.options import Allowed, Option, Options, between, numbers, one_of, parse_size, positive

FLIPS = ("none", "horizontal", "vertical", "90", "180", "270")

_SIDES = numbers(2, between(1, 99_999), "Give width and height, such as 1280x720.")
_TRUE_OR_FALSE = Allowed(lambda value: isinstance(value, bool), "Give true or false, with no quotes.")


@dataclass(frozen=True, kw_only=True)
class SourceOptions(Options):
    resolution: Annotated[
        Size | None, Option("WxH", "Ask cameras for this size, and shrink larger frames to it.", _SIDES, parse_size)
    ] = None
    fps: Annotated[
        float | None, Option("N", "Ask cameras for this rate, and thin faster sources to it.", positive())
    ] = None
    flip: Annotated[
        str, Option("HOW", "horizontal, vertical, or a clockwise turn: 90, 180, 270.", one_of(*FLIPS), str.lower)
    ] = "none"
    timeout: Annotated[float, Option("SECONDS", "Reconnect after this long with no frame.", positive())] = 10.0
    hardware: Annotated[
        bool, Option("", "Decode RTSP and encode recordings on the GPU or the Jetson's units.", _TRUE_OR_FALSE)
    ] = True

    def __post_init__(self) -> None:
        if isinstance(self.flip, int):  # a turn, as TOML and Python write it
            object.__setattr__(self, "flip", str(self.flip))
        super().__post_init__()
        if self.resolution:
            object.__setattr__(self, "resolution", tuple(map(int, self.resolution)))
