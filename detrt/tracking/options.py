"""What a user may ask of tracking. Each is a flag of `run` and a keyword of `Detector.stream`."""

from dataclasses import dataclass
from numbers import Integral
from typing import Annotated, Any, Literal

from detrt.core.options import Allowed, Option, Options

Every = int | Literal["auto"]

MAX_STRIDE = 10_000
_HOW_TO_WRITE = f"Give auto, or a whole number of frames from 1 to {MAX_STRIDE}."


def _parse_every(text: str) -> Every:
    if text.strip().lower() == "auto":
        return "auto"
    try:
        return int(text)
    except ValueError:
        raise ValueError(_HOW_TO_WRITE) from None


def _is_every(value: Any) -> bool:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    return 1 <= value <= MAX_STRIDE if is_whole else value == "auto"


@dataclass(frozen=True, kw_only=True)
class TrackingOptions(Options):
    track: Annotated[bool, Option("", "Give each object an id that it keeps from frame to frame.")] = False
    every: Annotated[
        Every | None,
        Option(
            "N|auto",
            "Track, and detect only on every Nth frame, or on those that need it.",
            Allowed(_is_every, _HOW_TO_WRITE),
            _parse_every,
        ),
    ] = None
    look_ahead: Annotated[bool, Option("", "Correct a file's tracks by its later frames.")] = True

    @property
    def tracks(self) -> bool:
        return self.track or self.every is not None
